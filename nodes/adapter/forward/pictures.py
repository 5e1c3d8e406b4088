"""The pictures among a prompt's tokens, checked before any is read."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....text_encoders.engine.engine import is_finite
from ....text_encoders.errors import PromptError
from ....text_encoders.prompt.limits import MAX_ROWS
from ....text_encoders.prompt.text import count_of

_MOST_PIXELS = 12_845_056  # Qwen's image processors scale a picture down to this


def with_checked_pictures(sequence: Sequence[Any], token_pixels: int) -> list[Any]:
    """A wrapper's tokens with each picture in colour. Too many are refused unread."""
    checked = list(sequence)
    places = [
        at for at, it in enumerate(checked) if isinstance(it, dict) and it.get("type") == "image"
    ]
    for number, at in enumerate(places, 1):
        checked[at] = checked[at] | {"data": _in_colour(checked[at]["data"], number)}
    pictures = [checked[at]["data"] for at in places]
    pixels = sum(min(each.shape[1] * each.shape[2], _MOST_PIXELS) for each in pictures)
    if (tokens := pixels // token_pixels**2) + len(checked) > MAX_ROWS:
        raise PromptError(
            f"The images are too many or too large: {count_of(len(pictures), 'image')} of "
            f"{tokens:,} Qwen tokens in all, and the limit is {MAX_ROWS:,}. Use fewer or smaller "
            f"images. A token is {token_pixels} x {token_pixels} pixels."
        )
    for number, picture in enumerate(pictures, 1):
        if not is_finite(picture[:2]):
            raise PromptError(
                f"Image {number} has NaN or infinite pixels. Check the node that made it."
            )
    return checked


def _in_colour(image: Tensor, number: int) -> Tensor:
    """Without alpha, as ComfyUI's edit nodes have it."""
    if image.ndim != 4 or not image.numel() or image.shape[3] > 4:
        raise PromptError(
            f"Image {number} has the shape {list(image.shape)}, not [batch, height, width, "
            "channels]. Connect an IMAGE; convert a mask with Convert Mask to Image."
        )
    return image[..., :3] if image.shape[3] >= 3 else image[..., :1].expand(-1, -1, -1, 3)
