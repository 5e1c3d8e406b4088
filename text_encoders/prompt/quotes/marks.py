"""Find the quotation marks, and price each role that a mark could play where it stands.

A mark opens a quote, closes one, or is skipped: as an inch mark, an apostrophe or a stray.
A cost says how unusual a role is. 0 is ordinary, and STRAY is as unusual as a typing error.
"""

import enum
import functools
import re
import unicodedata
from typing import NamedTuple

from . import words

STRAY = 3.5
NEVER = 100.0

DOUBLES = '"“”„‟＂〝〞〟'
SINGLES = "'‘’‚‛＇"
CORNERS = "「」『』｢｣﹁﹂﹃﹄"
GUILLEMETS = "«»‹›"
_ALL = DOUBLES + SINGLES + CORNERS + GUILLEMETS
_INCH_SHAPES = '"”“＂'
_APOSTROPHE_SHAPES = "'’‘＇"

_RUN = re.compile(rf"(?:(?<!\\)\\[\"']|[{_ALL}])+")
_TWO_COMMAS = re.compile(r"(?<!\S),,(?=\w)")  # ,,Offen" from a keyboard that has no „
_MARK = re.compile(r"\\?.")
_LONGEST_RUN = 12  # a longer row of marks is an ornament
_WINDOW = 24  # characters of context on each side

_UNSPACED_SCRIPTS = (
    *("CJK", "HIRAGANA", "KATAKANA", "HALFWIDTH", "IDEOGRAPHIC", "BOPOMOFO"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)

# How a neighbour makes a mark lean when it stands (before, after) it. Above 0 means opening.
_LEAN = {
    "space": (2.0, -2.0),
    "word": (-2.0, 2.0),
    "unspaced": (0.0, 0.0),
    "hangul": (-1.5, 0.5),  # a particle follows a quote without a space
    "opening": (1.5, 1.0),
    "colon": (1.0, -2.0),
    "comma": (0.0, -2.0),
    "closing": (-1.5, -2.0),
    "joining": (0.0, 0.0),
    "symbol": (-1.0, 1.0),
}
_CUE_LEAN = 2.0


class Role(enum.IntEnum):
    """What a mark is when it is no part of a pair."""

    STRAY = enum.auto()
    UNIT = enum.auto()
    PUNCTUATION = enum.auto()


class Mark(NamedTuple):
    start: int
    glyph: str
    """The character, after a backslash if it is escaped."""
    opening: float
    closing: float
    outside: float
    """The cost of skipping it outside any quote."""
    inside: float
    """The cost of skipping it within a quote, whose text it then belongs to."""
    otherwise: Role

    @property
    def end(self) -> int:
        return self.start + len(self.glyph)


class _Doubt(NamedTuple):
    """A reason to think that a mark is no quotation mark. The first two costs are extras."""

    opening: float = 1.0
    closing: float = 0.0
    outside: float = 0.0
    inside: float = 0.0
    role: Role = Role.PUNCTUATION


_NO_DOUBT = _Doubt(opening=0.0, outside=STRAY, inside=STRAY + 1.5, role=Role.STRAY)
_ESCAPED = _NO_DOUBT._replace(inside=1.0)
_NOT_A_QUOTE = _Doubt(opening=NEVER, closing=NEVER)
_ARROW = _Doubt(opening=1.5, outside=1.0, inside=1.0)  # Home » Shop » Cart
_ABBREVIATION = _Doubt(closing=1.0)

_SURE_SIZE = _Doubt(opening=NEVER, closing=STRAY + 1, role=Role.UNIT)  # 5'10" tall
_LIKELY_SIZE = _Doubt(opening=2.0, closing=1.0, role=Role.UNIT)  # 27" monitor
_POSSIBLE_SIZE = _Doubt(outside=0.3, inside=0.8, role=Role.UNIT)  # 27" glossy
_SIZE_IN_A_LIST = _POSSIBLE_SIZE._replace(inside=1.8)  # 27" and
_SIZE_BEFORE_A_CLAUSE = _POSSIBLE_SIZE._replace(inside=3.2)  # 27" on
_OTHER_NUMBER = _Doubt(opening=0.5, outside=2.0, inside=STRAY)  # a year, a price or a code

_DROPPED_ENDING = _Doubt(outside=0.5, inside=0.5)  # singin'
_POSSESSIVE = _Doubt(outside=0.3, inside=0.3)  # dancers' shoes
_POSSESSIVE_IN_A_TITLE = _Doubt(closing=1.0)  # Farmers' Market
_UNLIKELY_POSSESSIVE = _Doubt(outside=1.8, inside=1.8)  # dancers' on, HOURS' sign
_OTHER_WORD_END = _Doubt(outside=3.0, inside=STRAY)
_TOUCHING = _Doubt(opening=NEVER, closing=0.3, inside=1.0)  # 'Eggs'by the gate
_POSSIBLY_TOUCHING = _Doubt(opening=NEVER, closing=2.0)  # 'Eggs'sign, or aujourd'hui
_DROPPED_START = _Doubt(opening=2.0)  # 'til
_DROPPED_START_OR_TITLE = _Doubt(opening=0.6)  # '69 Mustang, or '24 HOURS'
_OTHER_WORD_START = _Doubt(opening=0.0, outside=1.5, inside=1.5)  # ’Frisco, '99'


def find_marks(prompt: str) -> list[Mark]:
    prompt = _TWO_COMMAS.sub(" „", prompt)
    marks = []
    for run in _RUN.finditer(prompt):
        start, end = run.span()
        if end - start > _LONGEST_RUN:
            continue
        before, after = prompt[max(start - _WINDOW, 0) : start], prompt[end : end + _WINDOW]
        # The marks of a run share the neighbours of the whole run.
        lean = _lean(before, after)
        at = start
        for glyph in _MARK.findall(prompt, start, end):
            head, tail = prompt[start:at], prompt[at + len(glyph) : end]
            doubt = _doubt_about(glyph[-1], before + head, tail + after)
            if doubt is not _NOT_A_QUOTE:
                marks.append(Mark(at, glyph, *_prices(glyph, lean, doubt)))
            at += len(glyph)
    return marks


@functools.lru_cache(maxsize=1024)
def _prices(glyph: str, lean: float, doubt: _Doubt) -> tuple[float, float, float, float, Role]:
    if glyph in CORNERS:
        lean /= 2  # their shape says more than their spacing
    if len(glyph) > 1 and doubt is _NO_DOUBT:
        doubt = _ESCAPED
    opening = _cost_of_agreement(lean) + doubt.opening
    closing = _cost_of_agreement(-lean) + doubt.closing
    return opening, closing, doubt.outside, doubt.inside, doubt.role


def _cost_of_agreement(agreement: float) -> float:
    """Nothing at 4, little at 0, and more than two strays at -4."""
    return 0.15 * (4 - agreement) + min(agreement, 0) ** 2 / 2


def _lean(before: str, after: str) -> float:
    """From -4 for a mark spaced like a closing one, to 4 for one spaced like an opening one."""
    left, right = _kind_of(before[-1:]), _kind_of(after[:1])
    lean = _LEAN[left][0] + _LEAN[right][1]
    # Where spacing says little, the words around a quote say more.
    if left in ("unspaced", "space") and abs(lean) < 4 and words.introduces_lettering(before):
        lean += _CUE_LEAN
    if right in ("unspaced", "hangul") and words.FOLLOWS_LETTERING.match(after):
        lean -= _CUE_LEAN
    return max(-4.0, min(lean, 4.0))


@functools.lru_cache(maxsize=4096)
def _kind_of(character: str) -> str:
    if not character or character.isspace():
        return "space"
    category = unicodedata.category(character)
    if category[0] in "LNM":
        name = unicodedata.name(character, "")
        if name.startswith("HANGUL"):
            return "hangul"
        return "unspaced" if name.startswith(_UNSPACED_SCRIPTS) else "word"
    if category == "Ps" or character in "¡¿":
        return "opening"
    if character in ":：=":
        return "colon"
    if character in ",，、;；،。":
        return "comma"
    if category == "Pe" or character in ".!?…！？．؟।":
        return "closing"
    return "joining" if category in ("Pd", "Pc", "Cf") or character in "/|*<>+&" else "symbol"


def _doubt_about(character: str, before: str, after: str) -> _Doubt:
    if character in _APOSTROPHE_SHAPES:
        return _as_apostrophe(character, before, after)
    if character in _INCH_SHAPES:
        if words.ends_in_number(before):
            return _as_unit(before, after)
        if words.is_hebrew_abbreviation(before, after):
            return _ABBREVIATION
    if character in "»›" and before[-1:].isspace() and after[:1].isspace():
        return _ARROW
    return _NO_DOUBT


def _as_unit(before: str, after: str) -> _Doubt:
    """A mark after a number: inches, feet, minutes or seconds."""
    if words.is_surely_a_size(before, after):
        return _SURE_SIZE
    if not words.ENDS_IN_SIZE.search(before):
        return _OTHER_NUMBER
    if words.MEASURED.match(after):
        return _LIKELY_SIZE
    if words.CONTINUES_LIST.match(after):
        return _SIZE_IN_A_LIST
    return _SIZE_BEFORE_A_CLAUSE if words.STARTS_CLAUSE.match(after) else _POSSIBLE_SIZE


def _as_apostrophe(character: str, before: str, after: str) -> _Doubt:
    ends_word, starts_word = _kind_of(before[-1:]) == "word", _kind_of(after[:1]) == "word"
    if words.is_contraction(before, after):
        return _NOT_A_QUOTE
    if ends_word and starts_word:
        if character == "‘" or words.is_one_word(before, after):
            return _NOT_A_QUOTE
        return _TOUCHING if words.GOES_ON_AFTER_QUOTE.match(after) else _POSSIBLY_TOUCHING
    if words.ends_in_number(before.removesuffix("'")):  # two apostrophes also make an inch mark
        return _as_unit(before.removesuffix("'"), after.removeprefix("'"))
    if ends_word and character != "‘":
        return _as_final_apostrophe(before, after)
    if starts_word and not words.introduces_lettering(before):
        return _as_initial_apostrophe(character, after)
    return _NO_DOUBT


def _as_final_apostrophe(before: str, after: str) -> _Doubt:
    if words.ENDS_IN_ELISION.search(before):
        return _DROPPED_ENDING
    if before[-1] not in "sxzSXZ":
        return _OTHER_WORD_END
    if words.ends_phrase(after):
        return _UNLIKELY_POSSESSIVE
    # Lettering tends to keep one style of capitals, and the words after it are in lower case.
    if after[1:2].isupper():
        return _POSSESSIVE_IN_A_TITLE
    return _UNLIKELY_POSSESSIVE if before[-1].isupper() else _POSSESSIVE


def _as_initial_apostrophe(character: str, after: str) -> _Doubt:
    elision = words.STARTS_WITH_ELISION.match(after)
    if not elision:
        return _OTHER_WORD_START if character == "’" else _NO_DOUBT
    rest = after[elision.end() :]
    if rest.startswith(("'", "’")):
        return _OTHER_WORD_START
    may_be_title = elision[0].isdigit() or rest.lstrip()[:1].isupper()
    return _DROPPED_START_OR_TITLE if may_be_title else _DROPPED_START
