"""What a decoder is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Beginning:
    """The first rows of a sequence, on the CPU, with all that later rows need of them."""

    hidden: Tensor  # [n, taps * width]
    states: Tensor  # [blocks, keys and values, key heads, n, head size]

    @property
    def end(self) -> int:
        return len(self.hidden)

    @property
    def size(self) -> int:
        return self.hidden.nbytes + self.states.nbytes

    def first(self, rows: int) -> "Beginning":
        return Beginning(self.hidden[:rows], self.states[..., :rows, :])


@dataclass(frozen=True, eq=False)
class Span:
    """Rows to compute."""

    embeddings: Tensor  # [n, width]
    positions: Tensor  # [3, n]: time, height and width, which are equal for text
    continues: "Beginning | Span | None" = None  # a span must come earlier in the same pass
    keep: bool = False  # whether a later pass will continue these rows
    apart: bool = False  # whether it has products of its own, so that no other span moves its bits
    padding: int = 0  # how many of the last rows no row may look at
    deepstack: Sequence[tuple[int, Tensor]] = ()  # a row, and [blocks, m, width] to add from there

    @property
    def start(self) -> int:
        return self.continues.end if self.continues else 0

    @property
    def end(self) -> int:
        """Of the rows that can be looked at."""
        return self.start + len(self.embeddings) - self.padding


class Decoded(NamedTuple):
    hidden: Tensor  # [all rows, taps * width] on the CPU, those of the beginning included
    kept: Beginning | None
