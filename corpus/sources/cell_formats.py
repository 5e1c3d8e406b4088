"""A workbook cell's value as Excel shows it. xlfmt does that for the United States alone."""

import datetime
import locale
import re
from functools import lru_cache
from typing import Any

from babel import Locale
from babel.dates import format_date, format_time
from babel.numbers import get_decimal_symbol, get_group_symbol
from xlfmt import format_value

from .records import NO_REGION, Fault
from .regions import named_region

# Built-in formats, as openpyxl spells them. For the first two, Excel shows the PC's short date.
_SHORT_DATE = {"mm-dd-yy": "", "m/d/yy h:mm": " h:mm"}
_ACCOUNTING = r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)'  # it lacks its semicolons
_LONG_DATE = re.compile(r"\[\$-(F800|x-sysdate)\]", re.IGNORECASE)
_LONG_TIME = re.compile(r"\[\$-(F400|x-systime)\]", re.IGNORECASE)
# Before a language's number may stand 00 or 01 for Western digits, and 00 to 02 for their calendar.
_LANGUAGE = re.compile(
    r"\[\$-(?:(?:(?:0?[01]0|0?)[0-2](?=\w{4}\]))?([0-9A-F]{1,4})|([a-z]{2,3}-[a-z-]{2,7})(?:,[12])?)\]",
    re.IGNORECASE,
)
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_DATE_PART = re.compile(rf"{_LITERAL}|s\.0|(m{{3,}}|d{{3,}}|a{{3,}}|[.,]|[geb])", re.IGNORECASE)
_OTHER_DIGITS_OR_CALENDAR = re.compile(r"\[(DBNum|NatNum|\$-)", re.IGNORECASE)
# xlfmt drops a point that no digit follows, and all after it, as in `Fr. 4.-`.
_BARE_POINT = re.compile(rf"{_LITERAL}|((?<=[0#?])\.(?![0#?]))")
# While a number's separators are localised, private characters stand for those in its literals.
_HIDE = str.maketrans(".,", "\ue000\ue001")


def shown(value: Any, code: str, region: Locale | None, *, date1904: bool = False) -> str:
    """A `Fault` if the format cannot be shown, or depends on a region and there is none."""
    try:
        if isinstance(value, str):
            return str(format_value(value, code)) if "@" in code else value
        if isinstance(value, datetime.date | datetime.time):
            return _date(value, code, region, date1904)
        return _number(value, code, region, date1904)
    except (ValueError, ArithmeticError, LookupError):
        return Fault(f"has the number format {code!r}, which cannot be read. Store it as text")


def _number(value: Any, code: str, region: Locale | None, date1904: bool) -> str:
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    if code in ("General", "@") and 1e11 <= abs(value) < 1e15:
        code = "0"  # a barcode keeps its digits, where Excel would show 5.01235E+12
    if code == _ACCOUNTING:
        code = code.replace(")_(", ");_(")
    # openpyxl takes a weekday for a number, and xlfmt drops a second point.
    if re.search(r"aaa|\.[^;]*\.", re.sub(_LITERAL, "", code)):
        raise ValueError(code)
    code = re.sub(_LITERAL, lambda found: found[0].translate(_HIDE), _without_language(code))
    code = _BARE_POINT.sub(lambda found: '"."' if found[1] else found[0], code)
    text = str(format_value(value, code, date1904))
    if not region and ("." in text or "," in text):
        return NO_REGION
    return text.translate(_separators(region or "en"))


def _date(value: Any, code: str, region: Locale | None, date1904: bool) -> str:
    if _LONG_DATE.match(code) and isinstance(value, datetime.date):
        return format_date(value, "full", region) if region else NO_REGION
    if _LONG_TIME.match(code):
        return " ".join(format_time(value, locale=region).split()) if region else NO_REGION
    if code in _SHORT_DATE:
        if not region:
            return NO_REGION
        short = re.sub("y+", "yyyy", region.date_formats["short"].pattern)
        code = short.replace("'", '"') + _SHORT_DATE[code]
    tag, code = _LANGUAGE.search(code), _without_language(code)
    has_names = any(len(part) > 2 for part in _DATE_PART.findall(code))
    language = _language(*tag.groups()) if tag and has_names else region
    if has_names and not language:
        return NO_REGION

    def literal(found: re.Match[str]) -> str:
        """xlfmt knows only English names, and drops dots."""
        part = (found[1] or "").lower()
        if part in (".", ","):
            return f'"{part}"'
        if part and part[0] not in "mda":
            raise ValueError(code)  # a year of another calendar
        if not part or not language or isinstance(value, datetime.time):
            return found[0]
        names = "en_US" if language.language == "en" else language  # Sep, not Sept
        letter = "E" if part[0] != "m" else "M" if re.search(r"\bdd?\b", code) else "L"
        return f'"{format_date(value, letter * len(part[:5]), names)}"'  # L: with no day beside it

    return str(format_value(value, _DATE_PART.sub(literal, code), date1904))


def _without_language(code: str) -> str:
    if _OTHER_DIGITS_OR_CALENDAR.search(code := _LANGUAGE.sub("", code)):
        raise ValueError(code)
    return code


@lru_cache(maxsize=64)
def _language(number: str, name: str | None) -> Locale:
    if not (region := named_region(name or locale.windows_locale[int(number, 16)])):
        raise LookupError(name)
    return region.locale


@lru_cache(maxsize=4)
def _separators(region: Locale | str) -> dict[int, int]:
    group = get_group_symbol(region).strip() or " "  # a plain space for the no-break ones
    return str.maketrans(".,\ue000\ue001", f"{get_decimal_symbol(region)}{group}.,")
