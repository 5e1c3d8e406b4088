"""A prompt's pictures, and the rows and positions that they take in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cache import keys
from ..errors import PromptError
from ..prompt import IMAGE_TOKEN, Tokens
from ..prompt.pictures import check_tokens, grid_of
from ..weights import EncoderWeights, tower_identity


@dataclass(frozen=True, eq=False)
class Picture:
    pixels: Tensor  # [1, height, width, 3], or two frames of a video
    key: str  # covers the pixels and the tower's weights
    grid: tuple[int, int]  # rows and columns of tokens
    start: int  # its first row in the prompt

    @property
    def length(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.length


def place(images: Sequence[Tensor], tokens: Tokens, qwen: EncoderWeights) -> list[Picture]:
    """One for each placeholder that has an image. The limits are checked before a pixel is read."""
    places = [at for at, id_ in enumerate(tokens.qwen_ids) if id_ == IMAGE_TOKEN]
    if not (images := images[: len(places)]):
        return []
    images = [_in_colour(image, number) for number, image in enumerate(images, 1)]
    grids = [grid_of(image.shape[1], image.shape[2], qwen.family.token_pixels) for image in images]
    lengths = [rows * columns for rows, columns in grids]
    check_tokens(lengths, len(tokens.qwen_ids) - len(images), tokens.target)
    tower, pictures = tower_identity(qwen), []
    for number, (image, grid) in enumerate(zip(images, grids, strict=True)):
        if not image.isfinite().all():
            raise PromptError(
                f"Picture {number + 1} has NaN or infinite pixels. Check the node that made it."
            )
        start = places[number] + sum(lengths[:number]) - number
        pictures.append(Picture(image, keys.of_picture(tower, image), grid, start))
    return pictures


def rows_of(ids: Sequence[int], pictures: Sequence[Picture]) -> tuple[int | str, ...]:
    """What each row is: a token's id, or a picture's key."""
    rows: list[int | str] = list(ids)
    for picture in pictures:
        rows[picture.start : picture.start + 1] = [picture.key] * picture.length
    return tuple(rows)


def positions_of(rows: int, pictures: Sequence[Picture]) -> Tensor:
    """[3, rows]. A picture takes up as many positions as its longer side has tokens."""
    return torch.cat(list(_positions(rows, pictures)), dim=1)


def _positions(rows: int, pictures: Sequence[Picture]) -> Iterator[Tensor]:
    done = position = 0
    for picture in pictures:
        yield position + torch.arange(picture.start - done).expand(3, -1)
        position += picture.start - done
        yield position + torch.cartesian_prod(*map(torch.arange, (1, *picture.grid))).t()
        done, position = picture.end, position + max(picture.grid)
    yield position + torch.arange(rows - done).expand(3, -1)


def _in_colour(image: Tensor, number: int) -> Tensor:
    """Without alpha, as ComfyUI's edit nodes have it."""
    if image.ndim != 4 or not image.numel() or image.shape[3] > 4:
        raise PromptError(
            f"Picture {number} has the shape {list(image.shape)}, not [batch, height, width, "
            "channels]. Connect an IMAGE; convert a mask with Convert Mask to Image."
        )
    return image[..., :3] if image.shape[3] >= 3 else image[..., :1].expand(-1, -1, -1, 3)
