"""CSV, TSV and pipe-separated files."""

import re
from collections.abc import Iterator

from .cells import Record, cell_text, is_quoted, needs_quotes
from .records import BadRow, Event, Notice, Row, SourceOptions, at_line
from .table_layout import Layout, data_records, find_layout, find_quoting
from .text_files import TextFile

# What pandas makes of a column of whole numbers once one is missing.
_WHOLE_NUMBER_WITH_POINT = re.compile(r"\d+\.0")


def read_table(file: TextFile, options: SourceOptions) -> Iterator[Event]:
    layout = find_layout(file, options)
    if layout.title_lines:
        where = at_line(file.path, layout.header.number if layout.header else layout.first_line)
        yield Notice(where, "The table starts here. The text above it was taken for a title.")
    quoting, is_sure = options.quoting, True
    if quoting == "auto":
        quoting, is_sure = find_quoting(file, layout)
    has_float_ids = _has_float_ids(file, layout, quoting)

    for record in data_records(file, layout, quoting):
        where = at_line(file.path, record.number)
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

        given: dict[int | None, str | None] = {
            place: cell_text(cell, layout.delimiter, quoting) or None
            for place, cell in enumerate(cells)
        }
        row_id = given.get(layout.columns.id)
        yield Row(
            where,
            cell_text(prompt_cell, layout.delimiter, quoting),
            id=row_id.removesuffix(".0") if row_id and has_float_ids else row_id,
            label=given.get(layout.columns.label),
            media=given.get(layout.columns.media),
            split=given.get(layout.columns.split),
        )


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
