"""CSV, TSV and pipe-separated files."""

import re
from collections.abc import Iterator
from dataclasses import replace

from .cells import Record, cell_text, is_quoted, needs_quotes
from .columns import find_columns
from .headers import is_repeat, with_notes
from .records import (
    REPEATED_HEADER,
    TITLE_ABOVE,
    BadRow,
    Event,
    Notice,
    Row,
    SourceOptions,
    at_line,
)
from .table_layout import Layout, data_records, find_layout, find_quoting, names_of
from .text_files import TextFile

# What pandas makes of a column of whole numbers once one is missing.
_WHOLE_NUMBER_WITH_POINT = re.compile(r"\d+\.0")


def read_table(file: TextFile, options: SourceOptions) -> Iterator[Event]:
    layout = find_layout(file, options)
    if layout.title_lines:
        where = at_line(file.path, layout.header.number if layout.header else layout.first_line)
        yield Notice(where, TITLE_ABOVE)
    quoting, is_sure = options.quoting, True
    if quoting == "auto":
        quoting, is_sure = find_quoting(file, layout)
    has_float_ids = _has_float_ids(file, layout, quoting)

    for record, note in with_notes(data_records(file, layout, quoting)):
        where = at_line(file.path, record.number)
        if layout.header and is_repeat(layout.columns, names := names_of(record, layout.delimiter)):
            width = len(names) if len(names) != len(layout.columns.names) else layout.width
            layout = replace(layout, columns=find_columns(names, options, where), width=width)
            yield Notice(where, REPEATED_HEADER)
            continue
        if layout.header and note:
            yield Notice(where, note)
            continue
        cells = _fit(record, layout)
        if isinstance(cells, str):
            yield BadRow(where, cells)
            continue
        if len(cells) > 1 and len(cells) < len(record.cells) and record.cells[-1].strip():
            yield Notice(where, "More cells than columns: the extra ones were kept in the prompt.")
        prompt_cell = cells[layout.columns.prompt].strip()
        if (
            not is_sure
            and is_quoted(prompt_cell)
            and not needs_quotes(prompt_cell, layout.delimiter)
        ):
            yield Notice(where, _explain_quoting(quoting))
            is_sure = True

        texts = {
            place: cell_text(cell, layout.delimiter, quoting) for place, cell in enumerate(cells)
        }
        texts[layout.columns.prompt] = cell_text(prompt_cell, layout.delimiter, quoting)
        row = layout.columns.row(where, texts.get)
        if has_float_ids and isinstance(row, Row) and row.id:
            row = replace(row, id=row.id.removesuffix(".0"))
        yield row


def _fit(record: Record, layout: Layout) -> list[str] | str:
    """The record's cells, one for each column, or why that cannot be."""
    cells, width = record.cells, layout.width
    if width is None:
        if len(cells) == 1:
            return "There is no | between an id and a text."
        lacks_last_pipe = layout.columns.prompt == -2 and (cells[-1].strip() or len(cells) == 2)
        return [*cells, ""] if lacks_last_pipe else cells
    if len(cells) <= layout.columns.prompt:
        return f"The row ends before the prompt's column, with {len(cells)} of {width} cells."
    if len(cells) <= width:
        return cells
    if layout.columns.prompt != width - 1:
        return (
            f"The row has {len(cells)} cells for {width} columns. Put a prompt that holds "
            f'{layout.delimiter!r} between quotation marks, and write each " inside it twice.'
        )
    if not "".join(cells[width:]).strip():
        return cells[:width]
    return [*cells[: width - 1], layout.delimiter.join(cells[width - 1 :])]


def _has_float_ids(file: TextFile, layout: Layout, quoting: str) -> bool:
    place = layout.columns.id
    return place is not None and all(
        _WHOLE_NUMBER_WITH_POINT.fullmatch(record.cells[place].strip())
        for record in data_records(file, layout, quoting)
        if place < len(record.cells) and record.cells[place].strip()
    )


def _explain_quoting(quoting: str) -> str:
    reading, other = ("removed as CSV's", "none") if quoting == "csv" else ("kept", "csv")
    return (
        f"The quotation marks around this prompt, and others like it, were {reading}. "
        f"If that is wrong, pass --quoting {other}."
    )
