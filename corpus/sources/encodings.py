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
_FOREIGN_WORD = re.compile(rb"(?<![@-~])(?=[@-~]*[\x80-\xff])[@-~\x80-\xff]{2,}|[\xe1-\xff]")
# Nor is there a clue in the signs that English has: quotes, dashes, €, ½, ®, or £ before a price.
_ENGLISH = re.compile(
    rb"(?!.*[\xa1-\xff]{2})(?:[@-~\x80\x85\x91-\x97\x99\xa0\xa9\xae\xb0\xb5\xbd\xd7]|\xa3(?![a-z]))+"
)
# In cp1252, Turkish and Romanian letters pass for these Icelandic ones.
_ICELANDIC = re.compile("[ðþýÐÞÝ]")
_MAX_WORDS = 10_000
# On 1,000 files of English prompts with a few foreign words, no wrong guess was above 0.13.
_CONFIDENT, _CLUELESS = 0.15, 0.005
_NEAR, _TIED = 0.7, 0.95  # shares of the best score


def own_code_page() -> str:
    """That of Excel's plain CSV on this PC."""
    if sys.platform == "win32" and (number := ctypes.windll.kernel32.GetACP()) != 65001:  # UTF-8
        return f"cp{number}"
    return "cp1252"


def find_encoding(sample: bytes, name: str) -> str:
    if sample.startswith(_MARKS) or b"\0" in sample:
        return next(iter(_scores(sample, [*MARKED, *UNMARKED])), "utf-8")
    if sample.isascii():
        return "utf-8"
    words = [found[0] for found in islice(_FOREIGN_WORD.finditer(sample), _MAX_WORDS)]
    utf8_share = sum(_reads(word, "utf-8") for word in words) / max(len(words), 1)
    if utf8_share > 0.5:
        return "utf-8"  # and a row with a stray byte is a bad row

    own = own_code_page()
    evidence = b"".join(word + b" " for word in words if not _ENGLISH.fullmatch(word))
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", evidence)]
    has_runs = sum(runs) >= 2 * len(runs) > 0  # an accent stands alone among plain letters
    pages = [*_DOUBLE_BYTE]
    if utf8_share <= 0.1:  # more is chance in those pages, or else a file of two encodings
        pages += [_SUPERSETS.get(own, own), *_LATIN, *(_ALPHABETS if has_runs else ())]
    scores = _scores(evidence, pages)

    best = max(scores.values(), default=0)
    share = _TIED if best > _CONFIDENT else _NEAR
    likely = [page for page, score in scores.items() if score >= share * best]
    if has_runs and best < _CLUELESS:  # as for hiragana, which chardet rules out of cp932
        likely = [*_DOUBLE_BYTE]
    spelling = evidence.decode(own, "replace")
    is_own = any(
        page == _SUPERSETS.get(own) or evidence.decode(page, "replace") == spelling
        for page in likely
    )
    is_doubtful = own == "cp1252" and best <= _CONFIDENT and _ICELANDIC.search(spelling)
    if (not evidence or (is_own and not is_doubtful)) and _reads(sample, own):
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


def _scores(evidence: bytes, encodings: list[str]) -> dict[str, float]:
    """The best comes first."""
    import chardet  # here, so that the other commands run without it

    guesses = chardet.detect_all(
        evidence,
        ignore_threshold=True,
        include_encodings=["utf-8", *encodings],
        no_match_encoding="utf-8",
        compat_names=False,
    )
    return {str(g["encoding"]): g["confidence"] for g in guesses if g["encoding"] in encodings}


def _reads(content: bytes, encoding: str) -> bool:
    return "\ufffd" not in content.decode(encoding, "replace")
