"""Excel workbooks and Parquet files, whose cells need no splitting."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import SourceError
from .columns import find_columns, fold, header_score, numbered_columns
from .json_records import Fields, as_text
from .json_values import Value
from .records import MAX_TITLE_ROWS, REPEATED_HEADER, TITLE_ABOVE, Event, Notice, SourceOptions

_PARQUET_BATCH = 64  # rows, which may each hold a picture

Cells = tuple[str, list[str]]  # where a row is, and its cells


def read_parquet(path: Path, options: SourceOptions) -> Iterator[Event]:
    parquet = _require("pyarrow.parquet", path)

    def records() -> Iterator[Value]:
        with _reading(path, "a Parquet file"), path.open("rb") as stream:
            batches = parquet.ParquetFile(stream).iter_batches(_PARQUET_BATCH)
            for number, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield Value(f"{path.name}, row {number}", record)

    yield from map(Fields(records(), options, path.name).read, records())


def read_workbook(path: Path, options: SourceOptions) -> Iterator[Event]:
    """Every visible sheet that has the columns. Each other sheet with something in it is told."""
    openpyxl = _require("openpyxl", path)
    with _reading(path, "an Excel workbook"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        tops = {s: list(islice(_rows(s, path), MAX_TITLE_ROWS + 1)) for s in book.worksheets}
        filled = [sheet for sheet, top in tops.items() if top]
        visible = [sheet for sheet in filled if sheet.sheet_state == "visible"]
        headers = {sheet: _header_place(tops[sheet], options) for sheet in visible}
        # With no header anywhere, the first sheet's columns are listed in the error.
        chosen = [sheet for sheet in visible if headers[sheet] is not None] or visible[:1]
        for sheet in filled:
            if sheet in chosen:
                yield from _read_sheet(_rows(sheet, path), tops[sheet], headers[sheet], options)
            else:
                reason = "it lacks the prompt's columns" if sheet in visible else "it is hidden"
                yield Notice(f"{path.name}, {sheet.title}", f"Left out, since {reason}.")


def _header_place(top: list[Cells], options: SourceOptions) -> int | None:
    scores = {place: header_score(cells, options) for place, (_, cells) in enumerate(top)}
    ranked = [(score, -place) for place, score in scores.items() if score]
    return -max(ranked)[1] if ranked and options.has_header else None


def _read_sheet(
    rows: Iterator[Cells], top: list[Cells], header: int | None, options: SourceOptions
) -> Iterator[Event]:
    where, names = top[header or 0]
    if options.has_header:
        columns = find_columns(names, options, where)
        rows = islice(rows, (header or 0) + 1, None)
    else:
        columns, names = numbered_columns(max(len(row) for _, row in top), options, where), []
    if header:
        yield Notice(where, TITLE_ABOVE)
    folded_names = sorted(map(fold, names))
    for where, cells in rows:
        if sorted(map(fold, cells)) == folded_names:
            # Sheets that were pasted together may order their columns differently.
            columns = find_columns(cells, options, where)
            yield Notice(where, REPEATED_HEADER)
        else:
            yield columns.row(where, dict(enumerate(cells)).get)


def _rows(sheet: Any, path: Path) -> Iterator[Cells]:
    unescape = _require("openpyxl.utils.escape", path).unescape  # Excel writes CR as _x000D_
    sheet.reset_dimensions()  # some programs state too small a size, and rows would be lost
    with _reading(path, "an Excel workbook"):
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = [unescape(as_text(value) or "").replace("\r\n", "\n") for value in values]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield f"{path.name}, {sheet.title}, row {number}", cells


def _require(module: str, path: Path) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise SourceError(
            f"{path.name} needs {package}. Save the table as CSV, or run: "
            f'"{sys.executable}" -m pip install {package}'
        ) from error


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # both libraries pass on whatever their parsers raise
        raise SourceError(
            f"{path.name} is damaged, has a password, or is not {kind} ({error}). "
            "Save it again, or save it as CSV."
        ) from error
