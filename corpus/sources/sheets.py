"""The rows of a workbook's sheet, as the sheet shows them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, iterparse

from babel import Locale
from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH
from openpyxl.utils.escape import unescape

from .cell_formats import shown
from .cells import Record
from .records import Fault

_UNSAVED = Fault("has a formula with no saved result. Open the workbook in Excel and save it")


class Sheet:
    def __init__(self, worksheet: Any, is_uncalculated: bool, region: Locale | None) -> None:
        """`is_uncalculated` is for a workbook whose writer saved 0 as each formula's result."""
        self.title: str = worksheet.title
        self._worksheet = worksheet
        self._region = region
        self.hidden_rows: set[int] = set()  # of those with something in them
        self._unsaved: dict[int, list[int]] = defaultdict(list)  # columns, by row
        self._merges: dict[int, list[tuple[int, int]]] = defaultdict(list)  # column and last row
        worksheet.reset_dimensions()  # some programs state too small a size, and rows would be lost
        self._scan(("", "0") if is_uncalculated else ("",))

    def records(self) -> Iterator[Record]:
        """Every visible row with something in it."""
        merged: dict[int, tuple[str, int]] = {}  # by column, the text and its last row
        for number, row in enumerate(self._worksheet.iter_rows(), 1):
            cells = {at: text for at, cell in enumerate(row) if (text := self._text(cell))}
            cells |= dict.fromkeys(self._unsaved.get(number, ()), _UNSAVED)
            merged = {at: merge for at, merge in merged.items() if merge[1] >= number}
            if not cells:
                continue
            cells |= {at: text for at, (text, _) in merged.items()}
            for at, last in self._merges.get(number, ()):
                merged[at] = cells.get(at, ""), last
            if number not in self.hidden_rows:
                yield Record(number, [cells.get(at, "") for at in range(max(cells) + 1)])

    def _text(self, cell: Any) -> str:
        value = cell.value
        if value is None:
            return ""
        if cell.data_type == "e":
            return Fault.of_error(value)
        if isinstance(value, str):
            value = unescape(value).replace("\r\n", "\n")  # Excel writes CR as _x000D_
        date1904 = self._worksheet.parent.epoch == MAC_EPOCH
        text = shown(value, cell.number_format, self._region, date1904=date1904)
        return text if isinstance(text, Fault) else text.strip()

    def _scan(self, no_results: tuple[str, ...]) -> None:
        """Find what openpyxl tells only by holding the whole workbook in memory, twice."""
        number = 0
        with self._worksheet._get_source() as stream:
            for _, element in iterparse(stream):
                if element.tag.endswith("}row"):
                    number = int(float(element.get("r", number + 1)))
                    self._scan_row(number, element, no_results)
                    element.clear()
                elif element.tag.endswith("}mergeCell"):
                    column, first, _, last = range_boundaries(element.get("ref"))
                    if column and first and last > first:
                        self._merges[first].append((column - 1, last))

    def _scan_row(self, number: int, row: Element, no_results: tuple[str, ...]) -> None:
        if row.get("hidden") in ("1", "true") and any(len(cell) for cell in row):
            self.hidden_rows.add(number)
        for column, cell in enumerate(row, 1):
            # A formula whose result is a blank text has the type "str".
            is_number_formula = cell.find("{*}f") is not None and cell.get("t") != "str"
            if is_number_formula and cell.findtext("{*}v", "") in no_results:
                name = cell.get("r")
                self._unsaved[number].append((coordinate_to_tuple(name)[1] if name else column) - 1)
