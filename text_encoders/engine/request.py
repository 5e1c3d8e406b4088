"""What a decoder is asked for, and which of its rows that takes."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache import keys
from ..cache.prefixes import Rows
from ..models.spans import DeepStack


class Layout(NamedTuple):
    """The rows that are computed: first those that have keys, then each distinct padded one."""

    order: list[int]  # their places in the request
    keyed: Rows  # names those that have keys
    padding: list[int]  # how many keys each of the others sees
    picks: list[int]  # for each row that is read, its place in `order`


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence of n rows, on the CPU."""

    rows: Sequence[int] | Tensor  # token ids where they are known, else fp32 [n, width]
    positions: Tensor | None = None  # int64 [3, n]. Without them, the rows count from 0
    key_mask: Sequence[bool] | None = None  # False for padding, which no row looks at
    deepstack: DeepStack | None = None
    read: Sequence[int] | None = None  # the rows that will be read, if not all
    common_rows: int = 0  # how many of the first rows other requests are likely to start with
    stays_on_device: bool = False  # whether the result is wanted there, and not on the CPU

    @cached_property
    def all_positions(self) -> Tensor:
        counted = torch.arange(len(self.rows)).expand(3, -1)
        return counted if self.positions is None else self.positions

    @cached_property
    def layout(self) -> Layout:
        names, count = self._names, len(self.rows)
        mask = [True] * count if self.key_mask is None else self.key_mask
        read = range(count) if self.read is None else self.read
        seen = list(itertools.accumulate(mask, initial=0))[1:]
        order = [row for row in range(max(read) + 1) if mask[row]]
        keyed, padded = len(order), dict[Hashable, int]()
        places = []
        for row in read:
            if not seen[row]:
                raise ValueError(f"Row {row} is read, but it has no key to look at.")
            # Padded rows are equal if they have the same token, position and keys.
            if not mask[row] and (names[row], seen[row]) not in padded:
                padded[names[row], seen[row]] = len(order)
                order.append(row)
            places.append(seen[row] - 1 if mask[row] else padded[names[row], seen[row]])
        own, padding = tuple(names[r] for r in order[:keyed]), [seen[r] for r in order[keyed:]]
        return Layout(order, own, padding, places)

    @cached_property
    def key(self) -> str:
        order, keyed, padding, picks = self.layout
        padded = [self._names[row] for row in order[len(keyed) :]]
        return keys.digest(keyed, padded, padding, picks, self.common_rows)

    @property
    def length(self) -> int:
        return len(self.layout.order)

    @property
    def tensors(self) -> list[Tensor]:
        held = [self.rows, *(self.deepstack.features if self.deepstack else ())]
        return [each for each in held if isinstance(each, Tensor)]

    @cached_property
    def pictures_end(self) -> int:
        """How many keys there are up to the last picture, in which alone the axes differ."""
        axes = self.all_positions[:, self.layout.order[: len(self.layout.keyed)]]
        in_picture = (axes != axes[0]).any(dim=0).nonzero()
        return int(in_picture[-1]) + 1 if len(in_picture) else 0

    @cached_property
    def _names(self) -> list[Hashable]:
        """All that enters at each row."""
        rows = self.rows
        contents: list[Hashable] = [*(keys.of_rows(rows) if isinstance(rows, Tensor) else rows)]
        if self.deepstack is not None:
            added = zip(*map(keys.of_rows, self.deepstack.features), strict=True)
            for row, features in zip(self.deepstack.rows.tolist(), added, strict=True):
                contents[row] = contents[row], features
        return list(zip(contents, *self.all_positions.tolist(), strict=True))
