"""Split delimited text into cells without eating lettering.

The `csv` module drops the marks from `"OPEN" on a door`, and lets one unclosed mark swallow the
rows below. Here a cell is first cut out with all its marks, and loses them only if they are CSV's.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .text_files import Line, is_blank, is_rule

_MAX_LINES_IN_A_CELL = 1000
# Each is followed to the end of its row, so this keeps the time linear.
_MAX_UNCLOSED_MARKS = 8
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_UNCLOSED = re.compile(r'"[^"]*(?:""[^"]*)*')
_BACKSLASH_QUOTED = re.compile(r'"[^"]*(?:(?<=\\)"[^"]*)+(?<!\\)"')
# A mark that opens a quotation, as opposed to one that closes it or stands for inches.
_OPENING_MARK = re.compile(r'(?<![^\s(\[])"(?=[^\s"])')


@dataclass(frozen=True)
class Record:
    number: int  # of its first line
    cells: list[str]  # as typed, with their marks and spaces


def split_records(lines: Iterable[Line], delimiter: str, quoting: str) -> Iterator[Record]:
    """Every record with something in it."""
    reader = _Lookahead(lines)
    while line := reader.take():
        number, text = line
        if is_blank(text) or is_rule(text):
            continue
        if quoting == "none" or '"' not in text:
            cells = text.split(delimiter)
        else:
            cells = _split_quoted(text, delimiter, reader)
        if any(cell.strip() not in ("", '""') for cell in cells):
            yield Record(number, cells)


def is_quoted(cell: str) -> bool:
    """Whether a CSV writer could have put the marks around this stripped cell."""
    return _QUOTED.fullmatch(cell) is not None


def needs_quotes(cell: str, delimiter: str) -> bool:
    """Whether a quoted cell holds something that would explain its marks."""
    return cell == '""' or any(special in cell[1:-1] for special in ('"', delimiter, "\n"))


def cell_text(cell: str, delimiter: str, quoting: str) -> str:
    """`quoting` is `csv` or `none`, or `auto` to remove only the marks that have a reason."""
    cell = cell.strip()
    if quoting == "none" or len(cell) < 2 or cell[0] != '"' or cell[-1] != '"':
        return cell
    inside = cell[1:-1]
    if is_quoted(cell):
        is_syntax = quoting == "csv" or needs_quotes(cell, delimiter)
        return inside.replace('""', '"').strip() if is_syntax else cell
    if _BACKSLASH_QUOTED.fullmatch(cell):
        return inside.replace('\\"', '"').strip()
    # "A sign that says "OPEN"" was wrapped by hand; "OPEN" and "SHUT" was not.
    is_wrapped = _OPENING_MARK.match(inside, inside.find('"')) and inside.count('"') % 2 == 0
    return inside.strip() if is_wrapped and delimiter in ",;" else cell


class _Lookahead:
    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines = iter(lines)
        self._returned: deque[Line] = deque()

    def take(self) -> Line | None:
        return self._returned.popleft() if self._returned else next(self._lines, None)

    def give_back(self, lines: list[Line]) -> None:
        self._returned.extendleft(reversed(lines))


def _split_quoted(text: str, delimiter: str, reader: _Lookahead) -> list[str]:
    cells = []
    start = unclosed = 0
    while start <= len(text):
        end: int | None = _find(text, delimiter, start)
        cell = text[start:end]
        if '"' in cell:
            end = None
        if cell.lstrip(" ").startswith('"'):
            mark = text.index('"', start)
            text += _continuation(text, mark, delimiter, reader)
            end = _quoted_end(text, mark, delimiter)
        if end is None and delimiter in ",;" and unclosed < _MAX_UNCLOSED_MARKS:
            end = _prose_end(text, start, delimiter)
            unclosed += end is None
        if end is None:
            end = _find(text, delimiter, start)
        cells.append(text[start:end])
        start = end + 1
    return cells


def _find(text: str, delimiter: str, start: int) -> int:
    place = text.find(delimiter, start)
    return len(text) if place < 0 else place


def _quoted_end(text: str, mark: int, delimiter: str) -> int | None:
    """Where the cell ends, if it is quoted from `mark` to its very end."""
    for pattern in (_QUOTED, _BACKSLASH_QUOTED):
        if quoted := pattern.match(text, mark):
            end = _find(text, delimiter, quoted.end())
            if not text[quoted.end() : end].strip():
                return end
    return None


def _continuation(text: str, mark: int, delimiter: str, reader: _Lookahead) -> str:
    """The following lines, if the cell at `mark` is a properly quoted one that runs into them."""
    opened = _UNCLOSED.match(text, mark)
    if opened is None or opened.end() < len(text):
        return ""
    taken: list[Line] = []
    while len(taken) < _MAX_LINES_IN_A_CELL and (line := reader.take()):
        taken.append(line)
        if '"' in line[1].replace('""', ""):
            more = "".join(f"\n{line_text}" for _, line_text in taken)
            end = _quoted_end(text + more, mark, delimiter)
            # Prose holds commas, but a tab or a pipe on a later line means another row.
            if end and (delimiter in ",;" or delimiter not in (text + more)[len(text) : end]):
                return more
            break
    reader.give_back(taken)
    return ""


def _prose_end(text: str, start: int, delimiter: str) -> int | None:
    """Where a cell ends whose marks are lettering, or None if one of them never closes.

    A comma inside a quotation belongs to it.
    """
    depth = 0
    for found in re.compile(f'["{delimiter}]').finditer(text, start):
        place = found.start()
        if found[0] == delimiter:
            if depth == 0:
                return place
        elif place == start or _OPENING_MARK.match(text, place):
            depth += 1
        else:
            depth = max(depth - 1, 0)
    return None if depth else len(text)
