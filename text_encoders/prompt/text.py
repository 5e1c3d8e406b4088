"""Small rewrites of typed text."""

import re
from collections.abc import Iterable

from tokenizers import normalizers

# `unicodedata.normalize` takes quadratic time on a long run of accents.
_COMPOSE = normalizers.NFC()
_LINE_END = re.compile(r"\r\n?")
# What a terminal would obey, or break a line at, and the marks that reorder text. Tabs and line
# feeds are not among them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def clean(text: str) -> str:
    """Undo what editors do to text: byte order marks, CRLF and decomposed accents."""
    return compose(_LINE_END.sub("\n", text.replace("\ufeff", "")))


def compose(text: str) -> str:
    """Unicode's normal form C."""
    return text if text.isascii() else str(_COMPOSE.normalize_str(text))


def printable(text: str) -> str:
    """For a terminal. The escapes are JSON's, so JSON stays JSON."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def entries_of(texts: Iterable[str]) -> list[str]:
    """One entry of lettering for each line that is not blank."""
    lines = (line.strip() for text in texts for line in text.splitlines())
    return [line for line in lines if line]


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
