"""What a reader is told, and what it yields."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...text_encoders.prompt.filled import PromptTemplate
from ...text_encoders.prompt.text import compose
from ..errors import SourceError
from .regions import Region, named_region, own_region

CAPTION_FIELDS = ("caption", "prompt", "")  # in a template, these stand for the row's prompt
MAX_TITLE_ROWS = 10

TITLE_ABOVE = "The table starts here. The text above it was taken for a title."
REPEATED_HEADER = "The header is repeated here, and is no prompt."

_MEDIA_SUFFIXES = frozenset(
    (
        *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".jxl", ".png", ".ppm"),
        *(".tif", ".tiff", ".webp", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"),
        *(".webm", ".wmv", ".flac", ".m4a", ".mp3", ".ogg", ".wav"),
    )
)
# `17`, `img_017b`, `clips/a` or a hash, but not the tags `1girl`, `8k` and `red_hair`.
_ID = re.compile(r"[^\s,]*\d[a-z]?(?<!\dk)|[^\s,/\\]*[/\\][^\s,]*|[0-9a-f-]{8,}", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class SourceOptions:
    format: str = "auto"
    column: str | None = None  # the prompt's column or JSON field
    id_column: str | None = None
    has_header: bool = True
    encoding: str | None = None  # None: Unicode, or else the region's code page
    quoting: str = "auto"
    template: str | None = None
    lettering_column: str | None = None
    sheet: str | None = None
    region: str | None = None  # None: this PC's

    def __post_init__(self) -> None:
        if self.region and not self.known_region:
            raise SourceError(f"{self.region!r} is no region. Give a code like GB with --region.")
        if self.encoding:
            try:
                "a".encode(self.encoding)  # unlike a look-up, this refuses codecs such as base64
            except (LookupError, ValueError):
                raise SourceError(
                    f"There is no encoding {self.encoding!r}. Name one such as utf-8, cp1252 or "
                    "gbk with --encoding."
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        if self.template and not self.fields:
            raise SourceError(
                f"The template {self.template!r} needs a name in braces: a column's, {{caption}} "
                "for each prompt, or {label} for a folder per class."
            )

    @cached_property
    def known_region(self) -> Region | None:
        return named_region(self.region) if self.region else own_region()

    @cached_property
    def fields(self) -> list[str]:
        return PromptTemplate(self.template).fields if self.template else []

    @cached_property
    def column_fields(self) -> list[str]:
        """Those that only a source with columns can fill."""
        return [name for name in self.fields if name not in CAPTION_FIELDS]

    @property
    def numbers_columns(self) -> bool:
        """Whether a column is asked for by its number, so that no name shows the header."""
        return any(name.isdecimal() for name in [self.column or "", *self.column_fields])

    @property
    def names_columns(self) -> bool:
        """Whether the prompt or its lettering is asked for by a column's name."""
        return bool(self.column or self.lettering_column or self.column_fields)


@dataclass(frozen=True)
class Row:
    where: str  # "prompts.csv:12", or the path of a file in a tree
    prompt: str
    id: str | None = None
    label: str | None = None
    class_id: int | None = None
    media: str | None = None  # as the source names it
    split: str | None = None
    lettering: str | None = None
    values: Mapping[str, str] = field(default_factory=dict)  # for the template, beside the prompt
    template: PromptTemplate | None = None  # in place of the options'


@dataclass(frozen=True)
class BadRow:
    where: str
    message: str


@dataclass(frozen=True)
class Notice:
    where: str
    message: str


class Fault(str):
    """In place of a cell's text, why it has none. It spoils only a row that uses it."""

    @classmethod
    def of_error(cls, shown: str) -> "Fault":
        return cls(f"shows the error {shown}. Correct its formula")


NO_REGION = Fault("has a date or a number that each region writes differently")

Event = Row | BadRow | Notice


def at_line(path: Path, number: int) -> str:
    return f"{path.name}, line {number}"


def compose_accents(text: str) -> str:
    """Join accents that macOS stores apart, but leave alone text that NFC would only respell."""
    composed = text if is_damaged(text) else compose(text)
    return composed if len(composed) < len(text) else text


def is_damaged(text: str) -> bool:
    """Undecodable bytes reach us as lone surrogates, from files and from file names alike."""
    return _SURROGATE.search(text) is not None


def is_media(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _MEDIA_SUFFIXES


def looks_like_id(text: str) -> bool:
    return len(text) <= 260 and (is_media(text) or _ID.fullmatch(text) is not None)


def require_no_columns(options: SourceOptions, where: str) -> None:
    """For a source that has prompts and nothing else."""
    if wanted := next(filter(None, [options.lettering_column, *options.column_fields]), None):
        raise SourceError(
            f"{where} has no header, and so no column {wanted!r}. Give it one, or write "
            "{caption} in the template for the whole prompt."
        )
