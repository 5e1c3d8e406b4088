"""A cache in system memory."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class MemoryCache(Generic[Key, Value]):
    """The least recently used entry goes first."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()

    def __iter__(self) -> Iterator[Key]:
        return iter(self._entries)

    def get(self, key: Key) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def make_room(self, size: int) -> bool:
        """False, with nothing dropped, for more than the limit."""
        if size > self.limit_bytes:
            return False
        while sum(each for _, each in self._entries.values()) + size > self.limit_bytes:
            self._entries.popitem(last=False)
        return True

    def put(self, key: Key, value: Value, size: int) -> None:
        self._entries.pop(key, None)
        if self.make_room(size):
            self._entries[key] = value, size

    def clear(self) -> None:
        self._entries.clear()
