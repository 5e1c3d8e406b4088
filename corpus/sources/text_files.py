"""Open a text file in whatever encoding it was saved in, and stream its lines."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from ..errors import SourceError
from .encodings import MARKED, UNMARKED, find_encoding, preview
from .records import Notice, at_line

MAX_LINE_CHARACTERS = 1 << 24

_SAMPLE_BYTES = 1 << 24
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
_SAVE_AS = "Save the prompts as CSV or plain text, or as a file named .xlsx or .parquet."
_RULE = re.compile(r"(?=.*(?:---|\|[ :]?-))[ \t|:-]+|\s*(?:\*{3,}|_{3,}|={3,})\s*")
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
    text: str | None = None  # for one that is not on disk

    @classmethod
    def pasted(cls, text: str) -> "TextFile":
        return cls(Path("The pasted text"), "utf-8", text=text)

    @classmethod
    def detect(cls, path: Path, encoding: str | None = None) -> "TextFile":
        """The file is in `encoding`, or else in a guess, which is told unless it is certain."""
        with path.open("rb") as stream:
            sample = stream.read(min(_SAMPLE_BYTES, path.stat().st_size))
        for signature, kind in _BINARY_SIGNATURES.items():
            if sample.startswith(signature):
                raise SourceError(f"{path.name} is {kind}. {_SAVE_AS}")
        if len(sample) == _SAMPLE_BYTES:
            sample = sample[: sample.rfind(b"\n") + 1] or sample  # not in mid-character
        chosen = encoding or find_encoding(sample, path.name)
        try:
            text = codecs.getincrementaldecoder(chosen)(_MARK_DAMAGE).decode(sample)
        except UnicodeError as error:  # UTF-16 and UTF-32 insist on a byte-order mark
            raise SourceError(
                f"{path.name} is not {chosen} ({error}). Name its encoding with --encoding."
            ) from error
        # UTF-8 with a stray NUL can pass for UTF-16, but its line ends cannot.
        if encoding or chosen in ("utf-8", *MARKED) or (chosen in UNMARKED and "\n" in text):
            return cls(path, "utf-8-sig" if chosen == "utf-8" else chosen)
        message = (
            f"Not UTF-8, so it was read as {chosen}: {preview(text)}. "
            "If that looks wrong, name its encoding with --encoding."
        )
        return cls(path, chosen, (Notice(path.name, message),))

    def open(self) -> TextIO:
        if self.text is not None:
            return io.StringIO(self.text, newline=None)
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


def is_rule(line: str) -> bool:
    """Markdown's line across the page, or under a table's header."""
    return _RULE.fullmatch(line) is not None
