"""One encoder's share of a call: which results the cache has, and passes for the rest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from .keys import digest
from .store import DiskStore

# Products reach their full rate well below this, and activations stay near 200 MB.
_PASS_ROWS = 1024

Input = TypeVar("Input")


@dataclass
class Slot(Generic[Input]):
    input: Input
    rows: int
    key: str | None  # None bypasses the cache
    result: Tensor | None = None
    cached: bool = False


class Results(Generic[Input]):
    """A result computed beside others is rounded differently, so it is kept under another key,
    which a call with a single prompt never reads."""

    def __init__(self, store: DiskStore | None, device: str, batch: bool) -> None:
        self._store, self._device, self._batch = store, device, batch
        self._slots: dict[Hashable, Slot[Input]] = {}

    def want(self, name: Hashable, slot: Slot[Input]) -> Slot[Input]:
        """Look `slot` up. Inputs of the same `name` share one slot and are computed once."""
        if name in self._slots:
            return self._slots[name]
        self._slots[name] = slot
        if self._store is not None and slot.key is not None:
            for packed in (True, False) if self._batch else (False,):
                if (entry := self._store.get(digest(slot.key, self._device, packed))) is not None:
                    slot.result, slot.cached = entry["result"], True
                    break
        return slot

    def passes(self) -> list[list[Slot[Input]]]:
        """The slots that still lack a result, packed in order."""
        passes: list[list[Slot[Input]]] = []
        rows = 0
        for slot in self._slots.values():
            if slot.result is None:
                if not passes or rows + slot.rows > _PASS_ROWS:
                    passes.append([])
                    rows = 0
                passes[-1].append(slot)
                rows += slot.rows
        return passes

    def most_rows(self) -> int:
        return max((sum(slot.rows for slot in slots) for slots in self.passes()), default=0)

    def fill(self, slots: Sequence[Slot[Input]], results: Sequence[Tensor], device: str) -> None:
        for slot, result in zip(slots, results, strict=True):
            slot.result = result[None].contiguous()
            if self._store is not None and slot.key is not None:
                self._store.put(digest(slot.key, device, len(slots) > 1), {"result": slot.result})
