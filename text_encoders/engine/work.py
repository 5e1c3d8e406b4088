"""The work of one call: each model's distinct inputs, and the passes that they are packed into."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..cache import keys
from ..cache.keys import Route
from ..errors import WeightFileError
from ..families import Taps
from ..models.layers import Model
from ..prompt import Tokens
from ..weights import EncoderWeights
from .pictures import Picture, place, rows_of

Item = TypeVar("Item")


class Request(NamedTuple):
    tokens: Tokens
    images: Sequence[Tensor] = ()  # one for each placeholder: [1 or 2 frames, height, width, n]
    keeps_pictures: bool = False  # even where the target would have their rows removed


class Layout(NamedTuple):
    """Which rows a job wants, beside those of its ids."""

    crop: int = 0
    template_length: int = 0
    padding: int = 0
    padding_position: int | None = None
    removes_pictures: bool = False

    @classmethod
    def of(cls, request: Request) -> "Layout":
        tokens, target, position = request.tokens, request.tokens.target, None
        if padding := target.padding:
            position = padding.position_after_picture if request.images else padding.position
        removes = target.extra == "image_slots" and not request.keeps_pictures
        return cls(tokens.crop, tokens.template_length, tokens.ending.padding, position, removes)

    @property
    def computed_padding(self) -> int:
        """At one position all padded rows are equal, and one stands for them all."""
        return self.padding if self.padding_position is None else min(self.padding, 1)


@dataclass(eq=False)
class Job:
    """One input of one model. Equal inputs in a call share a job."""

    ids: tuple[int, ...]  # without padding
    layout: Layout
    pictures: Sequence[Picture]
    key: str | None
    result: Tensor | None = None  # [1, its wanted rows, width]
    cached: bool = False

    @cached_property
    def sequence(self) -> tuple[int | str, ...]:
        return rows_of(self.ids, self.pictures)

    @property
    def pictures_end(self) -> int:
        return self.pictures[-1].end if self.pictures else 0

    @property
    def rows(self) -> int:
        """How many rows a pass computes for it, at most, after the template."""
        return len(self.sequence) - self.layout.template_length + self.layout.computed_padding

    def wanted_rows(self, whole: Tensor) -> Tensor:
        """[all rows, width] -> those that the diffusion model gets."""
        if not (self.layout.removes_pictures and self.pictures):
            return whole[self.layout.crop :]
        is_text = torch.tensor([isinstance(row, int) for row in self.sequence])
        return whole[self.layout.crop :][is_text[self.layout.crop :]]


@dataclass(eq=False)
class Share:
    """One model's share of a call."""

    model: Model
    precision: str
    taps: Taps
    patches: str | None
    jobs: dict[Hashable, Job] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.weights: EncoderWeights = self.model.weights
        self.key = keys.of_model(self.weights, self.patches, self.precision, self.taps)

    def add(self, ids: Sequence[int], layout: Layout, pictures: Sequence[Picture] = ()) -> Job:
        picture_keys = [picture.key for picture in pictures]
        name = tuple(ids), layout, *picture_keys
        if name not in self.jobs:
            _check_vocabulary(ids, self.weights)
            key = keys.of_input(self.key, ids, picture_keys, layout)
            self.jobs[name] = Job(tuple(ids), layout, pictures, key)
        return self.jobs[name]

    def along(self, route: Route) -> Route:
        """This model's part in the call's route."""
        return route._replace(int8=route.int8 and self.precision == "fast")

    def missing(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.result is None]


class Work:
    def __init__(
        self, requests: Sequence[Request], text: Share, glyphs: Share | None, batch_tokens: int
    ) -> None:
        self.text, self.shares = text, [text, glyphs] if glyphs else [text]
        self.is_batch = len(requests) > 1
        self._batch_tokens = batch_tokens
        self.answers: list[tuple[Tokens, Job, Job | None]] = []
        self.needs_tower = False
        for request in requests:
            tokens = request.tokens
            ids = tokens.qwen_ids[: len(tokens.qwen_ids) - sum(tokens.ending)]
            job = text.add(ids, Layout.of(request), place(request.images, tokens, text.weights))
            glyph_job = (
                glyphs.add(tokens.byt5_ids, Layout()) if glyphs and tokens.byt5_ids else None
            )
            self.answers.append((tokens, job, glyph_job))

    def passes(self) -> list[tuple[Share, list[Job]]]:
        """The jobs that still lack a result."""
        return [
            (share, jobs)
            for share in self.shares
            for jobs in pack(share.missing(), lambda job: job.rows, self._batch_tokens)
        ]


def pack(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """In order, as many at a time as stay within the limit. One that exceeds it goes alone."""
    packed: list[Item] = []
    size = 0
    for item in items:
        if packed and size + size_of(item) > limit:
            yield packed
            packed, size = [], 0
        packed.append(item)
        size += size_of(item)
    if packed:
        yield packed


def _check_vocabulary(ids: Sequence[int], weights: EncoderWeights) -> None:
    known = weights.size["vocabulary"]
    if not 0 <= min(ids) <= max(ids) < known:
        raise WeightFileError(
            f"The prompt has token ids from {min(ids)} to {max(ids)}, but {weights.name} has only "
            f"0 to {known - 1}. Use the published encoder, with tokens from this pack."
        )
