"""Small rewrites of typed text."""

import re
from collections.abc import Iterable

from tokenizers import normalizers

# `unicodedata.normalize` takes quadratic time on a long run of accents.
_COMPOSE = normalizers.NFC()
_LINE_END = re.compile(r"\r\n?")


def clean(text: str) -> str:
    """Undo what editors do to text: byte order marks, CRLF and decomposed accents."""
    return compose(_LINE_END.sub("\n", text.replace("\ufeff", "")))


def compose(text: str) -> str:
    """Unicode's normal form C."""
    return text if text.isascii() else str(_COMPOSE.normalize_str(text))


def entries_of(texts: Iterable[str]) -> list[str]:
    """One entry of lettering for each line that is not blank."""
    lines = (line.strip() for text in texts for line in text.splitlines())
    return [line for line in lines if line]


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
