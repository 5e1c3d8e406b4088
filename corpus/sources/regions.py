"""What Excel takes from the PC and leaves out of its files: the code page, dates and separators."""

import ctypes
import os
import re
import sys
from typing import TYPE_CHECKING, NamedTuple

from ..errors import SourceError

if TYPE_CHECKING:
    from babel import Locale

_NAME = re.compile(r"(?:([a-z]{2,3}(?:_[a-z]{4})?)_)?([a-z]{2}|419)", re.IGNORECASE)
# Windows' code pages, by the language or else its script. All others have cp1252.
_CODE_PAGES = {
    **dict.fromkeys(("bs", "cs", "hr", "hu", "pl", "ro", "sk", "sl", "sq", "sr", "tk"), "cp1250"),
    **dict.fromkeys(("az", "tr", "uz"), "cp1254"),
    **dict.fromkeys(("et", "lt", "lv"), "cp1257"),
    **{"vi": "cp1258", "Cyrl": "cp1251", "Grek": "cp1253", "Hebr": "cp1255", "Arab": "cp1256"},
    **{"Thai": "cp874", "Jpan": "cp932", "Kore": "cp949", "Hans": "gb18030", "Hant": "cp950"},
}
_UTF8_PAGE = 65001


class Region(NamedTuple):
    locale: "Locale"
    code_page: str


def named_region(name: str) -> Region | None:
    """`GB`, or with a language for a country that has several: `fr-CA`."""
    from babel import Locale, UnknownLocaleError  # here, so that other commands run without it
    from babel.core import get_global

    if not (found := _NAME.fullmatch(name.replace("-", "_"))):
        return None
    for language in (found[1] or "und", "und"):  # "und" stands for the country's main language
        try:
            locale = Locale.parse(f"{language}_{found[2]}")
        except (ValueError, UnknownLocaleError):
            continue
        likely = get_global("likely_subtags").get(locale.language, "und_Latn")
        script = locale.script or likely.split("_")[1]
        return Region(locale, _CODE_PAGES.get(script, _CODE_PAGES.get(locale.language, "cp1252")))
    return None


def own_region() -> Region | None:
    """None on a server that has none, where the locale is C or POSIX."""
    if sys.platform == "win32":
        kernel, name = ctypes.windll.kernel32, ctypes.create_unicode_buffer(85)
        kernel.GetUserDefaultLocaleName(name, len(name))
        region, page = named_region(name.value.partition("_")[0]), kernel.GetACP()
        # Windows sets the code page apart from the formats, and Excel obeys both.
        return region._replace(code_page=f"cp{page}") if region and page != _UTF8_PAGE else region
    setting = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_NUMERIC", "LANG"))), "")
    return named_region(re.split("[.@]", setting)[0]) if "_" in setting else None


class NoRegionError(SourceError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause} This computer has no region set. Give the country where the file was "
            "saved, such as GB, with --region."
        )
