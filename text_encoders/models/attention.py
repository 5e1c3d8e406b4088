"""A span on its way through a decoder's blocks: its positions, its keys and its masks."""

import math

import torch
from torch import Tensor

from .. import buffers
from ..families import Rope
from ..kernels import compiled
from .layers import Backend
from .spans import Beginning, Decoded, Span

QUERY_ROWS = 128  # at a time, which bounds the masks and the scores
# The most that crosses to or from a GPU in one copy, and so the most that waits there for it.
COPY_BYTES = 128_000_000
_MOST_KEPT_MASKS = 4


class Run:
    """`earlier` is the run of the span that this one continues, if that is in the same pass."""

    def __init__(
        self,
        span: Span,
        earlier: "Run | None",
        rope: Rope,
        blocks: int,
        key_heads: int,
        backend: Backend,
    ) -> None:
        self.span, self._earlier, self._backend = span, earlier, backend
        self._start, self._blocks = span.start, blocks
        angles = _angles(span.positions, rope)[:, None]
        cos, sin = backend.bring(torch.stack([angles.cos(), angles.sin()]))
        self._cos, self._sin = cos.repeat(1, 1, 2), sin
        self._masks: dict[tuple[int, int], Tensor] = {}

        shape, device = (2, key_heads, span.end, rope.head_size), backend.device
        self._kept = torch.empty(blocks, *shape, device=buffers.CPU) if span.keep else None
        # Blocks a copy. On the CPU it is one, so that a replay finds the keys in the same place.
        fitting = 1 if device == buffers.CPU else COPY_BYTES // (4 * math.prod(shape))
        self._step = min(blocks, max(1, fitting))
        self._room = torch.empty(self._step if span.keep else 1, *shape, device=device)
        self._states, self._brought = self._room[0], self._room[:0]

    def begin_block(self, block: int) -> None:
        """Put the keys and values of a kept beginning in place."""
        self._states, continued = self._room[block % len(self._room)], self.span.continues
        if isinstance(continued, Beginning):
            if block % self._step == 0:
                self._brought = self._backend.bring(continued.states[block : block + self._step])
            self._states[:, :, : self._start].copy_(self._brought[block % self._step])

    def take_earlier(self) -> None:
        """The same for the span that this one continues, once that has been through the block."""
        if self._earlier is not None:
            into = self._states.flatten(0, 1)[:, : self._start]
            compiled.copy(into, self._earlier._states.flatten(0, 1))

    def end_block(self, block: int) -> None:
        waiting = block % len(self._room) + 1
        is_due = waiting == len(self._room) or block + 1 == self._blocks
        if is_due and self._kept is not None:
            self._kept[block + 1 - waiting : block + 1].copy_(self._room[:waiting].cpu())

    def add(self, first: int, keys: Tensor, values: Tensor) -> None:
        """Those of the span's rows from `first` on, each [rows, key heads, head size]."""
        at = self._start + first
        into_keys, into_values = self._states[:, :, at : at + len(keys)].transpose(1, 2)
        self._rotate(first, keys, into_keys)
        compiled.copy(into_values, values)

    def attend(self, first: int, queries: Tensor) -> Tensor:
        """[rows, heads, head size], for rows that are all padding or none."""
        rows, heads, size = queries.shape
        seen = min(self._start + first + rows, self.span.end)
        keys, values = self._states[:, None, :, :seen]
        # Heads that share keys become more rows of one head, so that no key is copied.
        grouped = buffers.empty(heads, rows, size, device=queries.device)
        self._rotate(first, queries, grouped.transpose(0, 1))
        mask = self._mask(rows, seen, self._start + first, heads // keys.shape[1])
        mixed = self._backend.attend(grouped.view(1, keys.shape[1], -1, size), keys, values, mask)
        return mixed.reshape(heads, rows, size).transpose(0, 1)

    def finish(self, hidden: Tensor, before: Tensor | None) -> Decoded:
        hidden = hidden.clone() if before is None else torch.cat([before, hidden])
        if self._kept is None:
            return Decoded(hidden, None)
        # A copy, unless it is all rows: a view would keep the padding alive, uncounted.
        looked_at = hidden[: self.span.end].clone() if self.span.padding else hidden
        return Decoded(hidden, Beginning(looked_at, self._kept))

    def _rotate(self, first: int, heads: Tensor, out: Tensor) -> None:
        rows = slice(first, first + len(heads))
        compiled.rope(heads, self._cos[rows], self._sin[rows], out)

    def _mask(self, rows: int, seen: int, first: int, copies: int) -> Tensor:
        """Causal. A short span keeps its masks for all blocks; a long one's would fill memory."""
        if (mask := self._masks.get((rows, first))) is None:
            mask = self._states.new_full((copies, rows, seen), -math.inf).triu_(first + 1)
            if len(self._masks) < _MOST_KEPT_MASKS and mask.nbytes <= COPY_BYTES // 8:
                self._masks[rows, first] = mask
        return mask.view(1, 1, -1, seen)


def _angles(positions: Tensor, rope: Rope) -> Tensor:
    """[3, n] -> [n, head size / 2]"""
    numbers, lengths = torch.arange(rope.head_size // 2), torch.tensor(rope.sections)
    if rope.interleaved:  # once height and width have had their share, time has the rest
        axis = torch.where(numbers // 3 < lengths[numbers % 3], numbers % 3, 0)
    else:
        axis = torch.bucketize(numbers, lengths.cumsum(0), right=True)
    return positions[axis].t() * (1.0 / rope.base ** (2 * numbers / rope.head_size))
