"""A workbook cell's value as Excel shows it. xlfmt does that for the United States alone."""

import ctypes
import datetime
import locale
import re
import sys
from functools import lru_cache
from typing import Any

from babel import Locale, UnknownLocaleError, default_locale
from babel.dates import format_date
from babel.numbers import get_decimal_symbol, get_group_symbol
from xlfmt import format_value

from .records import Fault

# Built-in formats, as openpyxl spells them. For the first two, Excel shows the PC's short date.
_SHORT_DATE = {"mm-dd-yy": "", "m/d/yy h:mm": " h:mm"}
_ACCOUNTING = r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)'  # it lacks its semicolons
_LONG_DATE = re.compile(r"\[\$-(F800|x-sysdate)\]", re.IGNORECASE)
_LANGUAGE = re.compile(r"\[\$-(?:([0-9A-F]{3,4})|([a-z]{2,3}-[A-Z]{2}))\]")
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DATE_PART = re.compile(rf"{_LITERAL}|s\.0|(m{{3,}}|d{{3,}}|a{{3,}}|[.,]|[gb]+)", re.IGNORECASE)
_NAME_PATTERNS = {"m": "M", "d": "E", "a": "E"}  # Excel's letter, and Unicode's
_OTHER_DIGITS = re.compile(r"\[(DBNum|NatNum|\$-0*[1-9A-F][0-9A-F]{4,7}\])", re.IGNORECASE)
# While a number's separators are localised, private characters stand for those in its literals.
_HIDE = str.maketrans(".,", "\ue000\ue001")


def own_region() -> Locale:
    """A workbook does not record its separators or its short date: Excel takes the PC's."""
    if sys.platform == "win32":
        return _locale(locale.windows_locale.get(ctypes.windll.kernel32.GetUserDefaultLCID()))
    return _locale(default_locale("LC_NUMERIC"))


def shown(value: Any, code: str, region: Locale, *, date1904: bool = False) -> str:
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    if code in ("General", "@") and isinstance(value, int | float) and 1e11 <= abs(value) < 1e15:
        code = "0"  # a barcode keeps its digits, where Excel would show 5.01235E+12
    if code == _ACCOUNTING:
        code = code.replace(")_(", ");_(")
    try:
        if isinstance(value, str):
            return str(format_value(value, code)) if "@" in code else value
        if _OTHER_DIGITS.search(code):
            raise ValueError(code)
        if isinstance(value, datetime.date) and _LONG_DATE.match(code):
            return format_date(value, "full", region)
        if isinstance(value, datetime.date | datetime.time):
            return str(format_value(value, _date_code(value, code, region), date1904))
        if "aaa" in re.sub(_LITERAL, "", code):  # a weekday, which openpyxl took for a number
            raise ValueError(code)
        hidden = re.sub(_LITERAL, lambda found: found[0].translate(_HIDE), _LANGUAGE.sub("", code))
        return str(format_value(value, hidden, date1904)).translate(_separators(region))
    except (ValueError, ArithmeticError, LookupError):
        return Fault(f"has the number format {code!r}, which cannot be read. Store it as text")


def _date_code(value: datetime.date | datetime.time, code: str, region: Locale) -> str:
    """With names and punctuation as literals, since xlfmt knows only English and drops dots."""
    if code in _SHORT_DATE:
        short = re.sub("y+", "yyyy", region.date_formats["short"].pattern)
        code = short.replace("'", '"') + _SHORT_DATE[code]
    if tag := _LANGUAGE.search(code):
        region = _locale(tag[2] or locale.windows_locale.get(int(tag[1], 16)))

    def literal(found: re.Match[str]) -> str:
        part = (found[1] or "").lower()
        if part in (".", ","):
            return f'"{part}"'
        if part and part[0] not in _NAME_PATTERNS:
            raise ValueError(code)  # a year of the Japanese or the Buddhist calendar
        if not part or isinstance(value, datetime.time):
            return found[0]
        language = _locale("en_US") if region.language == "en" else region  # Sep, not Sept
        return f'"{format_date(value, _NAME_PATTERNS[part[0]] * len(part[:5]), language)}"'

    return _DATE_PART.sub(literal, _LANGUAGE.sub("", code))


@lru_cache(maxsize=4)
def _separators(region: Locale) -> dict[int, str]:
    group = get_group_symbol(region).strip() or " "  # a plain space for the no-break ones
    return str.maketrans(
        {".": get_decimal_symbol(region), ",": group, "\ue000": ".", "\ue001": ","}
    )


@lru_cache(maxsize=64)
def _locale(name: str | None) -> Locale:
    try:
        return Locale.parse((name or "en_US").replace("-", "_").removesuffix("_POSIX"))
    except (ValueError, UnknownLocaleError):
        return Locale("en", "US")
