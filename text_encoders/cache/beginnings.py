"""Recently computed beginnings of sequences, in memory."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

from ..prompt.boundary import shared_length

Kept = TypeVar("Kept")
Rows = Sequence[int | str]  # each is a token's id, or the key of the picture that it is part of


class Beginnings(Generic[Kept]):
    """Least recently used first. A `context` is a key of all but the ids that shaped one."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._entries: OrderedDict[tuple[str, tuple[int | str, ...]], tuple[Kept, int]] = (
            OrderedDict()
        )

    def get(self, context: str, ids: Rows) -> Kept | None:
        if (key := (context, tuple(ids))) not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def longest_shared(self, context: str, ids: Rows) -> tuple[Kept | None, int]:
        """The entry that has the most leading rows of `ids`, and how many."""
        known = (each for its_context, each in self._entries if its_context == context)
        best = max(known, key=lambda each: shared_length(each, ids), default=())
        shared = shared_length(best, ids)
        return self.get(context, best) if shared else None, shared

    def knows(self, ids: Rows) -> bool:
        """In any context."""
        return any(known == tuple(ids) for _, known in self._entries)

    def make_room(self, size: int) -> bool:
        """False, with nothing dropped, for more than the limit."""
        if size > self.limit_bytes:
            return False
        while sum(each for _, each in self._entries.values()) + size > self.limit_bytes:
            self._entries.popitem(last=False)
        return True

    def put(self, context: str, ids: Rows, rows: Kept, size: int) -> None:
        self._entries.pop((context, tuple(ids)), None)
        if self.make_room(size):
            self._entries[context, tuple(ids)] = rows, size

    def clear(self) -> None:
        self._entries.clear()
