"""What a reader is told, and what it yields."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

FORMATS = ("auto", "text", "table", "pipe", "json", "captions", "classes")
QUOTINGS = ("auto", "csv", "none")

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class SourceOptions:
    format: str = "auto"
    column: str | None = None  # the prompt's column or JSON field
    id_column: str | None = None
    has_header: bool = True
    encoding: str | None = None  # for files that are not Unicode
    quoting: str = "auto"
    template: str | None = None  # for a folder per class


@dataclass(frozen=True)
class Row:
    where: str  # "prompts.csv:12", or the path of a file in a tree
    prompt: str
    id: str | None = None
    label: str | None = None
    class_id: int | None = None
    media: str | None = None  # as the source names it
    split: str | None = None


@dataclass(frozen=True)
class BadRow:
    where: str
    message: str


@dataclass(frozen=True)
class Notice:
    where: str
    message: str


Event = Row | BadRow | Notice


def at_line(path: Path, number: int) -> str:
    return f"{path.name}, line {number}"


def compose_accents(text: str) -> str:
    """Join accents that macOS stores apart, but leave alone text that NFC would only respell."""
    composed = unicodedata.normalize("NFC", text)
    return composed if len(composed) < len(text) else text


def is_damaged(text: str) -> bool:
    """Undecodable bytes reach us as lone surrogates, from files and from file names alike."""
    return _SURROGATE.search(text) is not None
