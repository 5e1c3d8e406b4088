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
from .records import Notice, at_line

MAX_LINE_CHARACTERS = 1 << 24

_SAMPLE_BYTES = 1 << 24
_CERTAIN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three by their marks
_UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# Windows' code pages. chardet knows the Chinese ones by their supersets.
_ASIAN_PAGES = ("cp874", "cp932", "gb18030", "cp949", "big5hkscs")
_OTHER_PAGES = tuple(f"cp{number}" for number in range(1250, 1259))
# On 300 short files, right guesses were above 0.03, and UTF-8 with a stray byte 0.021 or less.
_LEAST_CONFIDENCE = 0.025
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
        chosen = encoding or _guess(sample)
        try:
            text = codecs.getincrementaldecoder(chosen)(_MARK_DAMAGE).decode(sample)
        except UnicodeError as error:  # UTF-16 and UTF-32 insist on a byte-order mark
            raise SourceError(f"{path.name} is not {chosen} ({error}). See --encoding.") from error
        # UTF-8 with a stray NUL can pass for UTF-16, but its line ends cannot.
        if encoding or chosen in _CERTAIN or (chosen in _UNMARKED and "\n" in text):
            return cls(path, "utf-8-sig" if chosen == "utf-8" else chosen)
        message = (
            f"Not UTF-8, so it was read as {chosen}: {_preview(text)}. "
            "If that looks wrong, pass --encoding."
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


def _guess(sample: bytes) -> str:
    import chardet  # here, so that the other commands run without it

    guess = chardet.detect(
        sample,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=(*_CERTAIN, *_UNMARKED, *_ASIAN_PAGES, *_OTHER_PAGES),
        no_match_encoding="utf-8",
        compat_names=False,
    )
    name = guess["encoding"] if guess["confidence"] > _LEAST_CONFIDENCE else None
    return "utf-8" if name is None or name == "ascii" else name


def _preview(text: str) -> str:
    """The first stretch beyond ASCII, where a wrong guess shows."""
    first = found.start() if (found := re.search(r"[^\x00-\x7f]", text)) else 0
    start = max(first - 15, text.rfind("\n", 0, first) + 1)
    return repr(text[start : first + 25].splitlines()[0])
