"""Tell a table's header from the lines above it, and its repeats and footnotes from its rows."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ..errors import SourceError
from .cells import Record
from .columns import Columns, fold, header_score, is_usual_name
from .records import MAX_TITLE_ROWS, SourceOptions

_NAME = re.compile(r"(?=[^\W\d])\S{1,24}( \S{1,24})?")  # a word or two
_FOOTNOTE_MARK = re.compile(r'"?(\*+[^*]*$|[†‡¹※]|(notes?|source|n\.?b\.?) ?:|注[:：])', re.I)


def real_header(header: Record, top: Sequence[Record], file: str, options: SourceOptions) -> Record:
    """`header` names a wanted column best, but it may be a repeat, or a line about the table."""
    header = next(
        row for row in [*top, header] if row is header or _is_repeated_by(row.cells, header.cells)
    )
    cells = _filled(header)
    if len(cells) > 2 or _usual_names(cells[1:]):
        return header
    # It is shaped like `Description,Our spring range`, so look for a header below.
    below = [row for row in top if row.number > header.number][:MAX_TITLE_ROWS]
    rivals = [
        row
        for row in below
        if len(_filled(row)) > 1 and _is_names(row) and not _is_repeated_by(cells, row.cells)
    ]
    has_prose = not _is_names(header)
    for row in rivals:
        names = _filled(row)
        is_named_again = header_score(names, options) is not None
        is_wider = len(cells) == 2 < len(names)
        if _usual_names(names) > 1 and (len(cells) == 2 or row is below[0]):
            return row
        if is_named_again and (has_prose or is_wider):
            return row
        if is_named_again and len(cells) == 2:
            raise SourceError(
                f"{file}: The header could be line {header.number} or line {row.number}. Delete "
                "what stands above the real one, or give it a column named id."
            )
    return header


def likeliest_header(top: Sequence[Record]) -> Record:
    """Where no row names a wanted column, the one whose columns an error should list."""
    widths = [len(_filled(row)) for row in top]
    usual = max(widths, key=lambda width: (widths.count(width), width))

    def likeness(row: Record) -> tuple[bool, ...]:
        names = _filled(row)
        return _usual_names(names) > 1, len(names) >= usual, _is_names(row)

    return max(top[: MAX_TITLE_ROWS + 1], key=likeness)


def is_repeat(columns: Columns, cells: Sequence[str]) -> bool:
    """A joined table's header may have the names in another order, or lack those not in use."""
    old, new = ({fold(name) for name in row if name} for row in (columns.names, cells))
    used = {fold(columns.names[at]) for at in (columns.prompt, *columns.fields.values())}
    return new == old or (len(new) > 1 and used <= new <= old)


def with_notes(rows: Iterable[Record]) -> Iterator[tuple[Record, str]]:
    """Each row, with a notice if it is a marked note that ends a table of several columns."""
    held: list[Record] = []
    follows_full_row = False
    for row in rows:
        cells = _filled(row)
        if follows_full_row and len(cells) == 1 and len(held) < MAX_TITLE_ROWS:
            held.append(row)
            continue
        yield from ((each, "") for each in [*held, row])
        held, follows_full_row = [], len(cells) > 1
    for row in held:
        [text] = _filled(row)
        is_note = _FOOTNOTE_MARK.match(text)
        yield row, f"Left out as a note under the table: {text[:60]!r}." if is_note else ""


def _is_repeated_by(first: Sequence[str], later: Sequence[str]) -> bool:
    """`first` may also be a line about the table, such as `Description,Spring`."""
    names = {fold(name) for name in first if name}
    return len(names) > 1 and names <= set(map(fold, later))


def _filled(row: Record) -> list[str]:
    return [cell.strip() for cell in row.cells if cell.strip() not in ("", '""')]


def _is_names(row: Record) -> bool:
    return all(map(_NAME.fullmatch, _filled(row)))


def _usual_names(names: Sequence[str]) -> int:
    return sum(map(is_usual_name, names))
