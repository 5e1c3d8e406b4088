"""Read a prompt collection as a stream of rows, bad rows and notices."""

import re
import sys
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from ..errors import SourceError
from ..formats import FORMAT_BY_SUFFIX
from .columns import header_score
from .finishing import finish
from .folders import Tree, read_folder
from .json_records import read_json
from .json_values import looks_like_json
from .records import (
    MAX_TITLE_ROWS,
    BadRow,
    Event,
    Notice,
    Row,
    SourceOptions,
    at_line,
    require_no_columns,
)
from .tables import read_table
from .text_files import TextFile, is_blank, is_rule
from .workbooks import read_parquet, read_workbook

__all__ = [
    "BadRow",
    "Event",
    "Notice",
    "Row",
    "SourceOptions",
    "read_pasted",
    "read_source",
]

_FOLDER_FORMATS = ("captions", "classes")
_BINARY_READERS = {"workbook": read_workbook, "parquet": read_parquet}


def read_source(
    path: Path, options: SourceOptions, excluded: Collection[Path] = ()
) -> Iterator[Event]:
    """`excluded` are resolved paths that a tree's reader passes over, such as the output's."""
    if options.sheet and FORMAT_BY_SUFFIX.get(path.suffix.lower()) != "workbook":
        yield Notice(path.name, f"It is no workbook, so the sheet {options.sheet!r} was ignored.")
    try:
        yield from finish(_read(path, options, excluded), options)
    except OSError as error:
        raise SourceError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except ImportError as error:  # each reader imports its library when it needs it
        package = str(error.name).partition(".")[0]
        raise SourceError(
            f'Reading {path.name} needs {package}. Run: "{sys.executable}" -m pip install {package}'
        ) from error


def read_pasted(text: str, options: SourceOptions) -> Iterator[Event]:
    return finish(_read_text(TextFile.pasted(text), options), options)


def _read(path: Path, options: SourceOptions, excluded: Collection[Path]) -> Iterator[Event]:
    if not path.exists():
        raise SourceError(f"{path} does not exist. Name a file of prompts or a folder.")
    if not path.is_dir() and not path.is_file():
        raise SourceError(f"{path} can be read only once. Save the prompts to a file first.")
    if options.format != "auto" and path.is_dir() != (options.format in _FOLDER_FORMATS):
        kind = "folder" if path.is_dir() else "file"
        raise SourceError(f"{path} is a {kind}, which --format {options.format} cannot read.")
    if path.is_dir():
        return read_folder(Tree(path, excluded), options)
    if reader := _BINARY_READERS.get(FORMAT_BY_SUFFIX.get(path.suffix.lower(), "")):
        return reader(path, options)
    return _read_text(TextFile.saved(path, options), options)


def _read_text(file: TextFile, options: SourceOptions) -> Iterator[Event]:
    yield from file.notices
    file_format = _guess_format(file, options) if options.format == "auto" else options.format
    if file_format == "json":
        yield from read_json(file, options)
    elif file_format == "text":
        require_no_columns(options, file.path.name)
        for number, text in file.lines():
            if not is_blank(text) and not is_rule(text):
                yield Row(at_line(file.path, number), text.strip())
    else:
        yield from read_table(file, options)


def _guess_format(file: TextFile, options: SourceOptions) -> str:
    if known := FORMAT_BY_SUFFIX.get(file.path.suffix.lower()):
        return known
    if looks_like_json(file):
        return "json"
    if options.names_columns:
        return "table"
    top = list(
        islice((text.strip() for _, text in file.lines() if not is_blank(text)), MAX_TITLE_ROWS)
    )
    if any("|" in text and is_rule(text) for text in top):  # a Markdown table
        return "table"
    first = next(iter(top), "")
    # Excel saves a sheet as "Unicode Text" with tabs and the suffix .txt.
    if "\t" in first:
        return "table" if header_score(first.split("\t"), options) else "text"
    # Pasted text has no suffix to go by. In `a sign, text, 8k`, "text" is a tag.
    score = file.text is not None and header_score(re.split("[,;|]", first), options)
    return "table" if score and (score[0] or ", " not in first or "prompt" in first) else "text"
