"""Ask chardet for a file's encoding, and refuse an answer that may garble a prompt."""

import codecs
import ctypes
import re
import sys
from itertools import islice

from ..errors import SourceError

UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
MARKED = ("utf-8-sig", "utf-16", "utf-32")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Windows' code pages. chardet knows the Chinese ones by their supersets.
_SUPERSETS = {"cp936": "gb18030", "cp950": "big5hkscs"}
_DOUBLE_BYTE = ("cp932", "cp949", *_SUPERSETS.values())
_LATIN = ("cp1250", "cp1252", "cp1254", "cp1257")
_ALPHABETS = ("cp874", "cp1251", "cp1253", "cp1255", "cp1256")

# English around a word drowns it out, and a lone sign such as £ is a letter in some other page.
_FOREIGN_WORD = re.compile(rb"(?<![@-~])(?=[@-~]*[\x80-\xff])[@-~\x80-\xff]{2,}")
_MAX_WORDS = 10_000
# On 1,000 files of English prompts with a few foreign words, no wrong guess was above 0.13.
_CONFIDENT = 0.15
_NEAR, _TIED = 0.7, 0.95  # shares of the best score


def own_code_page() -> str:
    """That of Excel's plain CSV on this PC."""
    if sys.platform == "win32" and (number := ctypes.windll.kernel32.GetACP()) != 65001:  # UTF-8
        return f"cp{number}"
    return "cp1252"


def find_encoding(sample: bytes, name: str) -> str:
    if sample.isascii() and b"\0" not in sample:
        return "utf-8"
    import chardet  # here, so that the other commands run without it

    is_unicode = sample.startswith(_MARKS) or b"\0" in sample
    words = [found[0] for found in islice(_FOREIGN_WORD.finditer(sample), _MAX_WORDS)]
    utf8_share = sum(_reads(word, "utf-8") for word in words) / max(len(words), 1)
    if utf8_share > 0.5 and not is_unicode:
        return "utf-8"  # and a row with a stray byte is a bad row

    own = own_code_page()
    own_superset = _SUPERSETS.get(own, own)
    evidence = sample if is_unicode else b" ".join([*words, b""])
    if is_unicode:
        candidates = [*MARKED, *UNMARKED]
    elif utf8_share > 0.1:  # chance in these pages, and in any other a file of two encodings
        candidates = [*_DOUBLE_BYTE]
    else:
        has_runs = re.search(rb"[\x80-\xff]{2}", evidence)
        candidates = [own_superset, *_DOUBLE_BYTE, *_LATIN, *(_ALPHABETS if has_runs else ())]
    guesses = chardet.detect_all(
        evidence,
        ignore_threshold=True,
        include_encodings=["utf-8", *candidates],
        no_match_encoding="utf-8",
        empty_input_encoding="utf-8",
        compat_names=False,
    )
    scores = {str(g["encoding"]): g["confidence"] for g in guesses if g["encoding"] in candidates}
    if is_unicode:
        return next(iter(scores), "utf-8")

    best = max(scores.values(), default=0)
    share = _TIED if best > _CONFIDENT else _NEAR
    likely = [page for page, score in scores.items() if score >= share * best]
    if (own_superset in likely or not words) and _reads(sample, own):
        return own
    if best > _CONFIDENT and len({sample.decode(page, "replace") for page in likely}) == 1:
        return likely[0]
    readings = [f"{preview(sample.decode(page, 'replace'))} in {page}" for page in scores][:3]
    raise SourceError(
        f"{name} is not UTF-8, and its encoding is in doubt"
        + (f": it reads {', or '.join(readings)}" if readings else "")
        + ". Name the right one with --encoding, or save the file as UTF-8."
    )


def preview(text: str) -> str:
    """The first stretch beyond ASCII, where a wrong guess shows."""
    first = found.start() if (found := re.search(r"[^\x00-\x7f]", text)) else 0
    start = max(first - 15, text.rfind("\n", 0, first) + 1)
    return repr(text[start : first + 25].splitlines()[0])


def _reads(content: bytes, encoding: str) -> bool:
    return "\ufffd" not in content.decode(encoding, "replace")
