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
from .records import Notice, SourceOptions, at_line
from .regions import NoRegionError

MAX_LINE_CHARACTERS = 1 << 24

_SAMPLE_BYTES = 1 << 24
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}
_UNICODE = {"utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", *_MARKS.values()}
_FOREIGN_WORD = re.compile(r"[\w.]{0,20}[^\x00-\x7f](?:[\w.]|[^\x00-\x7f]){0,20}")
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
    def saved(cls, path: Path, options: SourceOptions) -> "TextFile":
        with path.open("rb") as stream:
            sample = stream.read(min(_SAMPLE_BYTES + 1, path.stat().st_size))
        for signature, kind in _BINARY_SIGNATURES.items():
            if sample.startswith(signature):
                raise SourceError(f"{path.name} is {kind}. {_SAVE_AS}")
        marked = next((name for mark, name in _MARKS.items() if sample.startswith(mark)), None)
        encoding = marked or options.encoding or _encoding_of(sample, path.name, options)
        try:
            text = codecs.getincrementaldecoder(encoding)(_MARK_DAMAGE).decode(sample)
        except UnicodeError as error:  # UTF-16 and UTF-32 insist on a byte-order mark
            raise SourceError(
                f"{path.name} is not {encoding} ({error}). Name its encoding with --encoding."
            ) from error
        if encoding in _UNICODE or not (words := _foreign_words(text)):
            return cls(path, encoding)
        message = (
            f"The file is not Unicode, so it was read as {encoding}, which gives: {words}. "
            "If that is wrong, give the file's country with --region, or its code page with "
            "--encoding."
        )
        return cls(path, encoding, (Notice(path.name, message),))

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


def _encoding_of(sample: bytes, name: str, options: SourceOptions) -> str:
    """No other region's page is offered: each one makes chardet misread some of the own files."""
    import chardet  # here, so that the other commands run without it

    region = options.known_region
    page = region.code_page if region else "cp1252"
    found = chardet.detect(
        sample,
        max_bytes=_SAMPLE_BYTES,
        include_encodings=["ascii", *_UNICODE, page],
        no_match_encoding=page,
        compat_names=False,
    )["encoding"]
    if found in (None, "ascii"):  # None is for text with control characters
        return "utf-8"
    if found not in _UNICODE and not region:
        raise NoRegionError(f"{name} is not Unicode, so its letters depend on the region.")
    return found if found in _UNICODE else page


def _foreign_words(text: str) -> str:
    """The first ones beyond ASCII, where a wrong code page shows."""
    start = max(first.start() - 20, 0) if (first := re.search(r"[^\x00-\x7f]", text)) else 0
    words = dict.fromkeys(_FOREIGN_WORD.findall(text[start : start + 2000]))
    return ", ".join(map(repr, list(words)[:5]))


def is_blank(line: str) -> bool:
    """Empty, or the code fence around a list that was copied from a chat."""
    return not line.strip() or _CODE_FENCE.fullmatch(line) is not None


def is_rule(line: str) -> bool:
    """Markdown's line across the page, or under a table's header."""
    return _RULE.fullmatch(line) is not None
