"""The computed prefixes of earlier sequences."""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from ..prompt.boundary import shared_length
from .memory import MemoryCache

Rows = tuple[Hashable, ...]  # each names all that enters a decoder at that row

# At the published sizes a token takes 120 kB (Qwen2.5-VL) to 430 kB (MiniMax H3), as fp32.
_COMMON_BYTES = 64_000_000
_RECENT_BYTES = 256_000_000
_PICTURE_BYTES = 1_400_000_000  # three pictures of 1,024 tokens, for any model
_WRITTEN_FROM_BYTES = 1_000_000_000  # the official enhancers' system prompts take up to 790 MB


@dataclass(frozen=True, eq=False)
class Prefix:
    """The first rows of a sequence, on the CPU, with all that later rows need of them."""

    hidden: Tensor  # [n, taps, width]
    cache: Tensor  # the KV cache, of at least n rows

    @property
    def end(self) -> int:
        return len(self.hidden)

    @property
    def size(self) -> int:
        return self.hidden.nbytes + self.cache.nbytes


Shelf = MemoryCache[tuple[str, Rows], Prefix]


class PrefixCache:
    """A `context` is a key of all but the rows that shaped a prefix."""

    def __init__(self) -> None:
        self.common = Shelf(_COMMON_BYTES)  # such as a system prompt
        self.recent = Shelf(_RECENT_BYTES)  # whole sequences
        self.pictures = Shelf(_PICTURE_BYTES)  # up to the end of the last picture
        self.written_from = Shelf(_WRITTEN_FROM_BYTES)  # the prompts of Generate Text

    def get(self, shelf: Shelf, context: str, rows: Rows) -> Prefix | None:
        return shelf.get((context, rows))

    def put(self, shelf: Shelf, context: str, rows: Rows, prefix: Prefix) -> None:
        shelf.put((context, rows), prefix, prefix.size)

    def longest(self, context: str, rows: Rows, only: Shelf | None = None) -> Prefix | None:
        """As many leading rows as any recent sequence or picture has in common with these."""
        best, shared = None, 0
        for shelf in (only,) if only else (self.recent, self.pictures):
            for key in shelf:
                if key[0] == context and (length := shared_length(key[1], rows)) > shared:
                    best, shared = (shelf, key), length
        found = best[0].get(best[1]) if best else None
        return found and Prefix(found.hidden[:shared], found.cache)

    def clear(self) -> None:
        for shelf in (self.common, self.recent, self.pictures, self.written_from):
            shelf.clear()
