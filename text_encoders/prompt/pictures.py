"""Pictures in a prompt: the text around them, how many tokens they make, and their limits."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import PromptError
from ..families import QWEN25_VL
from .expectations import Pictures, Target
from .limits import MAX_PICTURE_TOKENS
from .notices import Notice
from .qwen import IMAGE_PLACEHOLDER
from .rules import Rules
from .targets import TARGETS
from .text import count_of

# The range into which Qwen's image processors scale a picture.
_FEWEST_PIXELS, _MOST_PIXELS = 3136, 12_845_056


class Reference(NamedTuple):
    """One of the things that a MiniMax H3 prompt refers to."""

    kind: str  # Picture, Audio or Video
    times: Sequence[float] = ()  # of each pair of a video's frames, in seconds


def placeholders(prompt: str, target: Target, rules: Rules, count: int) -> str:
    """For the pictures that have none in the prompt, as the edit pipelines write them."""
    pictures = target.pictures
    assert pictures is not None
    if rules.follows_core and target.family == QWEN25_VL:
        return IMAGE_PLACEHOLDER
    label = pictures.label if count > 1 or pictures.labels_a_single_one else ""
    missing = count if rules.follows_core else count - prompt.count(IMAGE_PLACEHOLDER)
    labelled = (label.format(number + 1) + IMAGE_PLACEHOLDER for number in range(missing))
    return pictures.separator.join(labelled)


def introductions(references: Sequence[Reference]) -> Iterator[str]:
    """The texts that precede the prompt, each to be tokenized alone."""
    for at, (kind, times) in enumerate(references):
        number = sum(each.kind == kind for each in references[: at + 1])
        yield f"<{kind} {number}>: " + IMAGE_PLACEHOLDER * (kind == "Picture")
        yield from (f"<{time:.1f} seconds>{IMAGE_PLACEHOLDER}" for time in times)


def grid_of(height: int, width: int, token_pixels: int) -> tuple[int, int]:
    """The rows and columns of tokens that a picture becomes."""
    sides = height, width
    rows, columns = (round(side / token_pixels) for side in sides)
    if rows * columns * token_pixels**2 > _MOST_PIXELS:
        shrink = math.sqrt(height * width / _MOST_PIXELS)
        rows, columns = (max(1, math.floor(side / shrink / token_pixels)) for side in sides)
    elif rows * columns * token_pixels**2 < _FEWEST_PIXELS:
        grow = math.sqrt(_FEWEST_PIXELS / (height * width))
        rows, columns = (math.ceil(side * grow / token_pixels) for side in sides)
    return rows, columns


def check_tokens(of_pictures: Sequence[int], of_text: int, target: Target) -> None:
    assert target.pictures is not None
    side, limit = target.family.token_pixels, target.pictures.most_tokens
    advice = f"A token is {side} x {side} pixels."
    for number, tokens in enumerate(of_pictures, 1):
        if tokens > MAX_PICTURE_TOKENS:
            raise PromptError(
                f"Picture {number} is too large: it makes {tokens:,} Qwen tokens, and the limit "
                f"for one is {MAX_PICTURE_TOKENS:,}. Scale it down. {advice}"
            )
    if sum(of_pictures) + of_text > limit:
        raise PromptError(
            f"The pictures are too many or too large: {count_of(len(of_pictures), 'picture')} of "
            f"{sum(of_pictures):,} Qwen tokens in all, beside {of_text:,} of text, and the limit "
            f"for {target.title} is {limit:,}. Use fewer or smaller pictures. {advice}"
        )


def about_the_target(target: Target) -> list[str]:
    """For a prompt with pictures."""
    if _edits(target.pictures):
        return []
    notice = Notice(
        "reads_no_pictures",
        "The target {target} is for a model that reads no pictures from Qwen. If this is an edit "
        "workflow, choose its model as the loader's target: {targets}.",
        target=target.name,
        targets=", ".join(each.name for each in TARGETS.values() if _edits(each.pictures)),
    )
    return [notice]


def _edits(pictures: Pictures | None) -> bool:
    return pictures is not None and pictures.is_trained
