"""What a decoder is given, and how that is cut into chunks that share their matmuls."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class DeepStack(NamedTuple):
    """What is added to some rows after each of the first blocks."""

    rows: Tensor  # int64 [m]
    features: Sequence[Tensor] | Tensor  # for each of those blocks, [m, width]


@dataclass(frozen=True, eq=False)
class Span:
    """Rows of one sequence. A KV cache is [blocks, keys and values, key heads, rows, head size].

    The cache of a span that nothing continues later has room for just one block at a time.
    """

    embeddings: Tensor  # [n, width]
    positions: Tensor  # [3, n]: time, height and width, which are equal for text
    cache: Tensor  # on the runner's device. It gets the keys and values of these rows
    start: int = 0  # how many keys precede them
    prefix: Tensor | None = None  # the cache that has those, unless `cache` does
    padding: Sequence[int] = ()  # for each of the last rows, which have no key, how many it sees
    deepstack: DeepStack | None = None
    apart: bool = False  # whether it has matmuls of its own, so that no other span moves its bits

    @functools.cached_property
    def end(self) -> int:
        """How many keys there are after it."""
        return self.start + len(self.embeddings) - len(self.padding)


class Segment(NamedTuple):
    """Rows of one span in one chunk. They all have keys, or are all padding that sees the same."""

    span: Span
    rows: slice  # in the chunk
    seen: int  # how many keys its last row sees
    is_padding: bool
    is_first: bool  # of its span


class Chunk(NamedTuple):
    x: Tensor  # a view of the residual stream
    rotations: Tensor  # [kinds of block, rows, ...]
    segments: list[Segment]

    def keyed(self, x: Tensor) -> Tensor:
        """The rows of `x` that are no padding."""
        keyed = [each.rows for each in self.segments if not each.is_padding]
        return x if len(keyed) == len(self.segments) else torch.cat([x[:0], *(x[r] for r in keyed)])


def chunks_of(spans: Sequence[Span], x: Tensor, rotations: Tensor, most: int) -> Iterator[Chunk]:
    """As few as hold at most so many rows, and of equal size. `x` has the rows of all spans."""
    done = 0
    for _, group in itertools.groupby(spans, lambda span: span if span.apart else None):
        rows = [(span, row) for span in group for row in range(len(span.embeddings))]
        count = math.ceil(len(rows) / most)
        for first, last in itertools.pairwise(len(rows) * n // count for n in range(count + 1)):
            own = slice(done + first, done + last)
            yield Chunk(x[own], rotations[:, own], list(_segments(rows[first:last])))
        done += len(rows)


def _segments(rows: Sequence[tuple[Span, int]]) -> Iterator[Segment]:
    def kind(at: int) -> tuple[Span, int | None]:
        span, row = rows[at]
        padded = span.start + row - span.end
        return span, span.padding[padded] if padded >= 0 else None

    for (span, seen), group in itertools.groupby(range(len(rows)), kind):
        places = list(group)
        own, first, is_padding = slice(places[0], places[-1] + 1), rows[places[0]][1], bool(seen)
        yield Segment(span, own, seen or span.start + first + len(places), is_padding, first == 0)
