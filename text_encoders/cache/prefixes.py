"""Recently computed prefixes, in memory."""

from collections import OrderedDict
from collections.abc import Sequence

from ..models.qwen import Prefix


class PrefixStore:
    """Least recently used first. A `context` is a key of all but the ids that shaped a prefix."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._entries: OrderedDict[tuple[str, tuple[int, ...]], Prefix] = OrderedDict()

    def get(self, context: str, ids: Sequence[int]) -> Prefix | None:
        key = context, tuple(ids)
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def longest_shared(self, context: str, ids: Sequence[int]) -> Prefix | None:
        """The most leading rows of `ids` that any entry has."""
        best, shared = None, 0
        for entry_context, entry_ids in self._entries:
            if entry_context == context:
                length = _shared_length(entry_ids, ids)
                if length > shared:
                    best, shared = entry_ids, length
        prefix = self.get(context, best) if best else None
        return prefix.first(shared) if prefix is not None else None

    def put(self, context: str, ids: Sequence[int], prefix: Prefix) -> None:
        if prefix.size <= self.limit_bytes:
            self._entries[context, tuple(ids)] = prefix
            while sum(entry.size for entry in self._entries.values()) > self.limit_bytes:
                self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
