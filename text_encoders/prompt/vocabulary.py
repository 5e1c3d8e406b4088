"""Qwen's byte-pair vocabulary: plain text to ids, and back.

`tokenizers` splits the text into words. The merging is done here, because that library takes
several times as long to build its model as this module takes to load, and a cached prompt in a
fresh process waits for little else.
"""

import functools
import hashlib
import heapq
import itertools
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, decoders, pre_tokenizers

from ..errors import GlyphEncoderError
from .text import compose

DATA_FOLDER = Path(__file__).resolve().parents[2] / "tokenizer_data"

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Words come out with one printable letter for each byte.
_WORDS = pre_tokenizers.Sequence(
    [
        pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
)
_BYTE_IDS = dict(zip(sorted(pre_tokenizers.ByteLevel.alphabet()), itertools.count()))

# Together these keep the remembered words under 10 MB.
_REMEMBERED_WORDS = 16_384
_LONGEST_REMEMBERED = 24


def encode_text(text: str) -> list[int]:
    ids: list[int] = []
    for word, _ in _WORDS.pre_tokenize_str(compose(text)):
        ids += _merge_short(word) if len(word) <= _LONGEST_REMEMBERED else _merge(word)
    return ids


def decode_text(ids: Iterable[int]) -> str:
    """Ids outside the vocabulary are left out."""
    tokens = _tokens()
    return str(decoders.ByteLevel().decode([tokens[id_] for id_ in ids if 0 <= id_ < len(tokens)]))


def read_merges(folder: Path) -> list[str]:
    """The lines of merges.txt, each two tokens with a space between them."""
    path = folder / "merges.txt"
    try:
        # A copy that passed through a Windows tool may have gained carriage returns.
        data = path.read_bytes().replace(b"\r", b"")
        checksums = (folder / "SHA256SUMS").read_bytes()
    except OSError as error:
        raise GlyphEncoderError(
            f"Qwen's vocabulary cannot be read: {error}. Reinstall Glyph Encoder."
        ) from error
    if hashlib.sha256(data).hexdigest().encode() not in checksums:
        raise GlyphEncoderError(f"{path} does not match its checksum. Reinstall Glyph Encoder.")
    return data.decode().splitlines()


@functools.cache
def _merged_ids() -> dict[str, int]:
    """The id that each pair merges into, which is also the rank of the merge."""
    return dict(zip(read_merges(DATA_FOLDER), itertools.count(len(_BYTE_IDS))))


@functools.cache
def _tokens() -> list[str]:
    return [*_BYTE_IDS, *(pair.replace(" ", "") for pair in _merged_ids())]


def _merge(word: str) -> tuple[int, ...]:
    """Join neighbouring tokens, lowest rank first, then leftmost. The heap keeps it n log n."""
    rank_of = _merged_ids().get
    # A token is stored at its first letter. The places of its other letters are emptied.
    tokens, ids = [*word, ""], [_BYTE_IDS[letter] for letter in word]
    previous = list(range(-1, len(word)))
    queue = [
        (rank, at, at + 1, at + 2)
        for at, rank in enumerate(map(rank_of, map(" ".join, itertools.pairwise(word))))
        if rank
    ]
    heapq.heapify(queue)
    while queue:
        rank, start, middle, end = heapq.heappop(queue)
        if not tokens[start] or len(tokens[middle]) != end - middle:
            continue  # one of the two has been merged since
        tokens[start], tokens[middle] = word[start:end], ""
        ids[start], previous[end] = rank, start
        if start and (left := rank_of(f"{tokens[previous[start]]} {tokens[start]}")):
            heapq.heappush(queue, (left, previous[start], start, end))
        if right := rank_of(f"{tokens[start]} {tokens[end]}"):
            heapq.heappush(queue, (right, start, end, end + len(tokens[end])))
    return tuple(itertools.compress(ids, tokens))


_merge_short = functools.lru_cache(maxsize=_REMEMBERED_WORDS)(_merge)
