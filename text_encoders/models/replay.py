"""A model's blocks differ only in their weights, so one block's kernels can serve the rest."""

from collections.abc import Callable

from ..kernels import compiled
from .layers import Backend, Branch

# With more rows Python's share is small, and a block is too long to wait for a cancel.
_MOST_ROWS = 256
_MOST_RECORDINGS = 3  # each keeps a block's buffers, and a GGUF file may mix formats freely


class Replaying:
    """Calls `compute` for each block, or replays the kernels that it launched for a block alike.

    `compute` must leave its results in the same tensors for every block.
    """

    def __init__(self, compute: Callable[[Branch], None], rows: int, backend: Backend) -> None:
        self._compute, self._backend = compute, backend
        self._is_short, self._has_begun = rows <= _MOST_ROWS, False
        self._recordings: dict[tuple[str, ...], compiled.Recording | None] = {}

    def __call__(self, block: Branch) -> None:
        # The first block is never recorded, because it makes the masks with torch.
        found = block.operands(self._backend) if self._is_short and self._has_begun else None
        self._has_begun = True
        if found is None:
            self._compute(block)
            return
        kind = tuple([each.kind for each in found])
        addresses = [address for each in found for address in each.addresses]
        if recording := self._recordings.get(kind):
            recording.replay(addresses)
        elif kind in self._recordings or len(self._recordings) == _MOST_RECORDINGS:
            self._compute(block)
        else:
            self._recordings[kind] = compiled.Recording.of(lambda: self._compute(block), addresses)
