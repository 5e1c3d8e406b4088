"""Qwen's byte-pair vocabulary: plain text to ids, and back."""

import functools
import hashlib
import itertools
import threading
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
_building = threading.Lock()


def encode_text(text: str) -> list[int]:
    # Only the batch calls start the threads that `tokenizers` warns of after a fork.
    return list(_tokenizer().encode(compose(text)).ids)


def decode_text(ids: Iterable[int]) -> str:
    """Ids outside the vocabulary are left out."""
    known = range(_tokenizer().get_vocab_size(with_added_tokens=False))
    return str(_tokenizer().decode([id_ for id_ in ids if id_ in known]))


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


def _tokenizer() -> Tokenizer:
    # Building holds the interpreter for half a second, so threads must not each do it.
    with _building:
        return _build()


@functools.cache
def _build() -> Tokenizer:
    """The 256 bytes come first, and each merge makes the next id."""
    merges = "\n".join(read_merges(DATA_FOLDER))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *merges.replace(" ", "").split()]
    halves = iter(merges.split())
    pairs = list(zip(halves, halves, strict=True))
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, itertools.count())), pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
