"""Recently computed beginnings of sequences, in memory."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from ..prompt.boundary import shared_length

Kept = TypeVar("Kept", bound="_Rows")


class _Rows(Protocol):
    @property
    def size(self) -> int: ...

    def first(self: Kept, rows: int) -> Kept: ...


class Beginnings(Generic[Kept]):
    """Least recently used first. A `context` is a key of all but the ids that shaped one."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._entries: OrderedDict[tuple[str, tuple[int, ...]], Kept] = OrderedDict()

    def get(self, context: str, ids: Sequence[int]) -> Kept | None:
        key = context, tuple(ids)
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def longest_shared(self, context: str, ids: Sequence[int]) -> Kept | None:
        """The most leading rows of `ids` that any entry has."""
        best, shared = None, 0
        for entry_context, entry_ids in self._entries:
            if entry_context == context:
                length = shared_length(entry_ids, ids)
                if length > shared:
                    best, shared = entry_ids, length
        rows = self.get(context, best) if best else None
        return rows.first(shared) if rows is not None else None

    def put(self, context: str, ids: Sequence[int], rows: Kept) -> None:
        if rows.size <= self.limit_bytes:
            self._entries[context, tuple(ids)] = rows
            while sum(entry.size for entry in self._entries.values()) > self.limit_bytes:
                self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()
