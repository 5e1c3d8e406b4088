"""Qwen's byte-pair vocabulary: plain text to ids, and back."""

import functools
import hashlib
import itertools
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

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
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())

# The whole model takes half a second to build, which is most of a cache hit after a restart.
# So a process's first short texts get a model of only the merges that can occur in them.
_EARLY_TEXTS = 200
_SHORT_CHARACTERS = 2000
_LONGEST_TOKEN = 128
_texts_seen = itertools.count()


def encode_text(text: str) -> list[int]:
    text = compose(text)
    is_early = next(_texts_seen) < _EARLY_TEXTS and len(text) <= _SHORT_CHARACTERS
    # Only the batch calls start the threads that `tokenizers` warns of after a fork.
    return list((tokenizer_for(text) if is_early else whole_tokenizer()).encode(text).ids)


def decode_text(ids: Iterable[int]) -> str:
    """Ids outside the vocabulary are left out."""
    known = range(len(_ids()))
    return str(whole_tokenizer().decode([id_ for id_ in ids if id_ in known]))


@functools.cache
def whole_tokenizer() -> Tokenizer:
    return _tokenizer(_ids())


def tokenizer_for(text: str) -> Tokenizer:
    """Gives the whole model's ids for this text, since every merge makes a part of a word."""
    ids = _ids()
    parts = (
        word[start:end]
        for word in {word for word, _ in _WORDS.pre_tokenize_str(text)}
        for start in range(len(word))
        for end in range(start + 1, min(start + _LONGEST_TOKEN, len(word)) + 1)
    )
    return _tokenizer({part: ids[part] for part in parts if part in ids})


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
def _merges() -> list[str]:
    return read_merges(DATA_FOLDER)


@functools.cache
def _ids() -> dict[str, int]:
    """The 256 bytes come first, and each merge makes the next id."""
    merged = "\n".join(_merges()).replace(" ", "").split("\n")
    return dict(zip([*_BYTES, *merged], itertools.count()))


def _tokenizer(ids: dict[str, int]) -> Tokenizer:
    lines = (_merges()[id_ - len(_BYTES)] for id_ in sorted(ids.values()) if id_ >= len(_BYTES))
    halves = iter(" ".join(lines).split())
    tokenizer = Tokenizer(models.BPE(ids, list(zip(halves, halves, strict=True))))
    tokenizer.pre_tokenizer = _WORDS
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
