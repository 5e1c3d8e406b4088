"""Read a prompt collection as a stream of rows, bad rows and notices."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import SourceError
from .columns import header_score
from .folders import Tree, read_folder
from .json_records import read_json
from .records import BadRow, Event, Notice, Row, SourceOptions, at_line, compose_accents, is_damaged
from .tables import read_table
from .text_files import TextFile, is_blank

__all__ = ["BadRow", "Event", "Notice", "Row", "SourceOptions", "read_source"]

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\xa0]")
_FOLDER_FORMATS = ("captions", "classes")
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "table"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}


def read_source(
    path: Path, options: SourceOptions, excluded: Collection[Path] = ()
) -> Iterator[Event]:
    """`excluded` are resolved paths that a tree's reader passes over, such as the output's."""
    try:
        for event in _read(path, options, excluded):
            yield from _checked(event) if isinstance(event, Row) else [event]
    except OSError as error:
        raise SourceError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _read(path: Path, options: SourceOptions, excluded: Collection[Path]) -> Iterator[Event]:
    if not path.exists():
        raise SourceError(f"{path} does not exist. Name a file of prompts or a folder.")
    if not path.is_dir() and not path.is_file():
        raise SourceError(f"{path} can be read only once. Save the prompts to a file first.")
    if options.format != "auto" and path.is_dir() != (options.format in _FOLDER_FORMATS):
        kind = "folder" if path.is_dir() else "file"
        raise SourceError(f"{path} is a {kind}, which --format {options.format} cannot read.")
    if path.is_dir():
        yield from read_folder(Tree(path, excluded), options)
        return
    if options.template:
        raise SourceError(f"--template is for a folder per class, and {path} is a file.")

    file = TextFile.detect(path, options.encoding)
    yield from file.notices
    file_format = _guess_format(file, options) if options.format == "auto" else options.format
    if file_format == "json":
        yield from read_json(file, options)
    elif file_format == "text":
        lines = (line for line in file.lines() if not is_blank(line[1]))
        yield from (Row(at_line(path, number), text.strip()) for number, text in lines)
    else:
        yield from read_table(file, options)


def _guess_format(file: TextFile, options: SourceOptions) -> str:
    if known := _FORMAT_BY_SUFFIX.get(file.path.suffix.lower()):
        return known
    first = next((text for _, text in file.lines() if not is_blank(text)), "")
    if first.lstrip().startswith('{"'):
        return "json"
    # Excel saves a sheet as "Unicode Text" with tabs and the suffix .txt.
    has_header = "\t" in first.strip() and header_score(first.split("\t"), None)
    return "table" if has_header or options.column else "text"


def _checked(row: Row) -> Iterator[Event]:
    # Exports of fixed width pad with NULs.
    row = replace(row, prompt=row.prompt.strip().rstrip("\0").rstrip())
    if not row.prompt:
        yield BadRow(row.where, "The prompt is empty.")
    elif any(
        is_damaged(text or "") for text in (row.prompt, row.id, row.label, row.media, row.split)
    ):
        message = "Some bytes are not text in the file's encoding. Retype them, or see --encoding."
        yield BadRow(row.where, message)
    else:
        if found := _INVISIBLE.search(row.prompt):
            kind = "no-break spaces" if found[0] == "\xa0" else "control characters"
            yield Notice(row.where, f"The prompt has {kind}, which were kept as they are.")
        yield replace(
            row,
            prompt=compose_accents(row.prompt),
            id=row.id and compose_accents(row.id),
            label=row.label and compose_accents(row.label),
        )
