"""The work of one call: each model's distinct inputs, and the passes that they are packed into."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..cache import keys
from ..cache.keys import Route
from ..errors import WeightFileError
from ..families import Taps
from ..models.layers import Model
from ..prompt import Tokens
from ..prompt.boundary import Boundary
from ..weights import EncoderWeights, tower_identity

Item = TypeVar("Item")

_NO_TEMPLATE = Boundary(0, 0)
_PIXELS_A_TOKEN = 28 * 28


class Request(NamedTuple):
    tokens: Tokens
    images: Sequence[Tensor] = ()  # one for each image placeholder in the ids


@dataclass(eq=False)
class Job:
    """One input of one model. Equal inputs in a call share a job."""

    ids: tuple[int, ...]
    boundary: Boundary
    images: Sequence[Tensor]
    key: str | None
    result: Tensor | None = None  # [1, rows after the crop, width]
    cached: bool = False

    @property
    def rows(self) -> int:
        """About how many a pass computes for it."""
        pixels = sum(image[0, ..., 0].numel() for image in self.images)
        return len(self.ids) - self.boundary.template_length + pixels // _PIXELS_A_TOKEN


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

    def add(
        self, ids: Sequence[int], boundary: Boundary = _NO_TEMPLATE, images: Sequence[Tensor] = ()
    ) -> Job:
        name = tuple(ids), boundary, *map(id, images)
        if name not in self.jobs:
            _check_vocabulary(ids, self.weights)
            tower = tower_identity(self.weights) if images else None
            key = keys.of_input(self.key, ids, boundary, images, tower)
            self.jobs[name] = Job(tuple(ids), boundary, images, key)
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
        for tokens, images in requests:
            job = text.add(tokens.qwen_ids, Boundary(tokens.crop, tokens.template_length), images)
            glyph_job = glyphs.add(tokens.byt5_ids) if glyphs and tokens.byt5_ids else None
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
