"""Excel workbooks and Parquet files, whose cells need no splitting."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, combinations, islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SourceError
from .cells import Record
from .columns import Columns, find_columns, fold, header_score, numbered_columns
from .headers import is_repeat, likeliest_header, real_header, with_notes
from .json_records import Fields
from .json_values import Value
from .records import MAX_TITLE_ROWS, REPEATED_HEADER, TITLE_ABOVE, Event, Notice, SourceOptions

if TYPE_CHECKING:
    from .sheets import Sheet

_PARQUET_BATCH = 64  # rows, which may each hold a picture
_WORKBOOK = "an Excel workbook"
_UNCALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')


@dataclass(frozen=True)
class _Table:
    sheet: "Sheet"
    header: Record | None
    columns: Columns
    has_title: bool = False

    @property
    def names(self) -> set[str]:
        return {fold(name) for name in self.columns.names if name}


def read_parquet(path: Path, options: SourceOptions) -> Iterator[Event]:
    import pyarrow.parquet as parquet

    def records() -> Iterator[Value]:
        with _reading(path, "a Parquet file"), path.open("rb") as stream:
            batches = parquet.ParquetFile(stream).iter_batches(_PARQUET_BATCH)
            for number, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield Value(f"{path.name}, row {number}", record)

    yield from map(Fields(records(), options, path.name).read, records())


def read_workbook(path: Path, options: SourceOptions) -> Iterator[Event]:
    """The chosen sheet, or every visible one that has the columns."""
    import openpyxl

    from .sheets import Sheet

    region = options.known_region and options.known_region.locale
    with _reading(path, _WORKBOOK), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        with zipfile.ZipFile(path) as archive:
            parts = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            is_uncalculated = any(_UNCALCULATED.search(archive.read(name)) for name in parts)
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        titles = [each.title for each in book.worksheets]
        visible = [each.title for each in book.worksheets if each.sheet_state == "visible"]
        wanted = [_named(options.sheet, titles, path)] if options.sheet else visible
        with _reading(path, _WORKBOOK):
            sheets = [Sheet(book[title], is_uncalculated, region) for title in wanted]
        tables, unfit = _find_tables(sheets, path, options)
        _require_one_kind(tables, path)
        yield Notice(path.name, f"Sheets read: {_listed(tables)}.")
        for table in tables:
            if hidden := len(table.sheet.hidden_rows):
                message = f"Rows left out, since they are hidden or filtered out: {hidden:,}."
                yield Notice(f"{path.name}, {table.sheet.title}", message)
        for title in [] if options.sheet else titles:
            if title in unfit or title not in visible:
                reason = "it lacks the prompt's columns" if title in unfit else "it is hidden"
                yield Notice(f"{path.name}, {title}", f"Left out, since {reason}.")
        for table in tables:
            yield from _read_table(table, path, options)


def _named(wanted: str, titles: list[str], path: Path) -> str:
    for title in titles:
        if title.strip().casefold() == wanted.strip().casefold():
            return title
    raise SourceError(
        f"{path.name} has no sheet {wanted!r}. Choose one with --sheet. The sheets are: "
        f"{', '.join(map(repr, titles))}."
    )


def _find_tables(
    sheets: list["Sheet"], path: Path, options: SourceOptions
) -> tuple[list[_Table], list[str]]:
    """Also the titles of the sheets that lack a column."""
    tables: list[_Table] = []
    unfit, errors = [], {}
    for sheet in sheets:
        top = list(islice(_records(sheet, path), 2 * MAX_TITLE_ROWS + 1))
        if not top:
            continue
        if tables and (options.numbers_columns or not options.has_header):
            unfit.append(sheet.title)  # numbers would fit any sheet
            continue
        if not options.has_header:
            width = max(len(row.cells) for row in top)
            columns = numbered_columns(width, options, _where(path, sheet, top[0]))
            tables.append(_Table(sheet, None, columns))
            continue
        header, score = _header_of(top, f"{path.name}, {sheet.title}", options)
        try:
            columns = find_columns(header.cells, options, _where(path, sheet, header))
            tables.append(_Table(sheet, header, columns, has_title=header is not top[0]))
        except SourceError as error:
            # A sheet with two columns for the prompt is in doubt, and not unfit.
            if score and not options.column_fields and not options.lettering_column:
                raise
            errors[sheet.title] = score, error
    if errors and not tables:
        raise max(errors.values(), key=lambda each: each[0])[1]
    if not tables:
        raise SourceError(f"{path.name} has no visible rows to read.")
    return tables, [*unfit, *errors]


def _header_of(
    top: list[Record], where: str, options: SourceOptions
) -> tuple[Record, tuple[int, ...]]:
    """With its score, which is empty if it names no wanted column."""
    scores = [header_score(row.cells, options) or () for row in top[: MAX_TITLE_ROWS + 1]]
    if best := max(scores):
        return real_header(top[scores.index(best)], top, where, options), best
    if options.numbers_columns:
        return next((row for row in top if sum(map(bool, row.cells)) > 1), top[0]), ()
    return likeliest_header(top), ()


def _require_one_kind(tables: list[_Table], path: Path) -> None:
    """Labels (name, price) and Suppliers (name, phone) both fill {name}, but one is meant."""
    prompts = (fold(table.columns.names[table.columns.prompt]) for table in tables)
    if len(tables) == 1 or all("prompt" in name or "caption" in name for name in prompts):
        return
    for one, other in combinations((table.names for table in tables), 2):
        is_extension = len(one & other) == min(len(one), len(other)) > 1
        if one != other and not is_extension:
            raise SourceError(
                f"{path.name}: The sheets {_listed(tables)} all have the columns for a prompt, "
                "but are different tables. Choose one with --sheet."
            )


def _read_table(table: _Table, path: Path, options: SourceOptions) -> Iterator[Event]:
    sheet, header, columns = table.sheet, table.header, table.columns
    if header and table.has_title:
        yield Notice(_where(path, sheet, header), TITLE_ABOVE)
    rows = (row for row in _records(sheet, path) if not header or row.number > header.number)
    for row, note in with_notes(rows):
        where = _where(path, sheet, row)
        if header and is_repeat(columns, row.cells):
            columns = find_columns(row.cells, options, where)
            yield Notice(where, REPEATED_HEADER)
        elif header and note:
            yield Notice(where, note)
        else:
            yield columns.row(where, dict(enumerate(row.cells)).get)


def _records(sheet: "Sheet", path: Path) -> Iterator[Record]:
    with _reading(path, _WORKBOOK):
        yield from sheet.records()


def _where(path: Path, sheet: "Sheet", row: Record) -> str:
    return f"{path.name}, {sheet.title}, row {row.number}"


def _listed(tables: list[_Table]) -> str:
    return ", ".join(repr(table.sheet.title) for table in tables)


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
