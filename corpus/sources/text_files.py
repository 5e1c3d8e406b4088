"""Open a text file in whatever encoding it was saved in, and stream its lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from ..errors import SourceError
from .code_pages import guess_code_page, readings
from .records import Notice, at_line

MAX_LINE_CHARACTERS = 1 << 24

_SAMPLE_BYTES = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_CODE_FENCE = re.compile(r"```\w*\s*")
_MARK_DAMAGE = "glyph_encoder.mark_damage"

# A lone surrogate, which `is_damaged` finds, so that bad bytes cost one row and not the file.
codecs.register_error(_MARK_DAMAGE, lambda error: ("\udcff", error.end))

Line = tuple[int, str]  # its number, and its text without the line end


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    notices: tuple[Notice, ...] = ()

    @classmethod
    def detect(cls, path: Path, code_page: str | None = None) -> "TextFile":
        """Unicode is recognised. Anything else is in `code_page`, or in a guess that is told."""
        with path.open("rb") as stream:
            start = stream.read(4096)
        for signature, kind in _BINARY_SIGNATURES.items():
            if start.startswith(signature):
                raise SourceError(f"{path.name} is {kind}. Save the prompts as CSV or plain text.")
        if encoding := _wide_or_marked_encoding(start):
            return cls(path, encoding)

        valid_lines, invalid_lines, sample = _survey_utf8(path)
        if not invalid_lines:
            return cls(path, "utf-8")
        if code_page:
            return cls(path, code_page)
        if valid_lines >= invalid_lines:
            return cls(path, "utf-8")
        guess = guess_code_page(sample)
        if guess is None:
            previews = (f"\n  {name}: {_preview(text)}" for name, text in readings(sample).items())
            raise SourceError(
                f"{path.name} is not UTF-8, and its code page is not certain. Save it as UTF-8, "
                f"or pass the one that reads right as --encoding.{''.join(previews)}"
            )
        message = (
            f"Not UTF-8, so it was read as {guess}: {_preview(sample.decode(guess))}. "
            "If that looks wrong, pass --encoding."
        )
        return cls(path, guess, (Notice(path.name, message),))

    def open(self) -> TextIO:
        return self.path.open(encoding=self.encoding, errors=_MARK_DAMAGE)

    def lines(self) -> Iterator[Line]:
        with self.open() as stream:
            read_line = partial(stream.readline, MAX_LINE_CHARACTERS)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise SourceError(
                        f"{at_line(self.path, number)} is longer than {MAX_LINE_CHARACTERS:,} "
                        "characters. Check that the file is a list of prompts."
                    )
                # Files that were joined keep their byte-order marks.
                yield number, line.removesuffix("\n").removeprefix("\ufeff")


def is_blank(line: str) -> bool:
    """Empty, or the code fence around a list that was copied from a chat."""
    return not line.strip() or _CODE_FENCE.fullmatch(line) is not None


def _wide_or_marked_encoding(start: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of every ASCII character.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(start) / 16):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _survey_utf8(path: Path) -> tuple[int, int, bytes]:
    """Count the lines beyond ASCII that are valid UTF-8 and that are not; sample the latter."""
    valid = invalid = 0
    sample = bytearray()
    with path.open(encoding="utf-8", errors="surrogateescape") as stream:
        for line in iter(partial(stream.readline, _SAMPLE_BYTES), ""):
            if line.isascii():
                continue
            try:
                line.encode("utf-8")
                valid += 1
            except UnicodeEncodeError:
                invalid += 1
                if len(sample) < _SAMPLE_BYTES:
                    sample += line.encode("utf-8", "surrogateescape")
    return valid, invalid, bytes(sample)


def _preview(text: str) -> str:
    first = next((place for place, character in enumerate(text) if not character.isascii()), 0)
    return repr(text[max(first - 15, 0) : first + 25].split("\n")[0])
