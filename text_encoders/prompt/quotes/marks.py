"""Find the quotation marks, and price each role that a mark could play where it stands.

A mark opens a quote, closes one, or is skipped: as an inch mark, an apostrophe or a stray.
A cost says how unusual a role is. 0 is ordinary, and STRAY is as unusual as a typing error.
"""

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


class Mark(NamedTuple):
    start: int
    glyph: str
    """The character, after a backslash if it is escaped."""
    opening: float
    closing: float
    skipping: float
    is_ambiguous: bool
    """It could well be a unit or an apostrophe, so skipping it is no mistake."""

    @property
    def end(self) -> int:
        return self.start + len(self.glyph)


class _Costs(NamedTuple):
    """What a reading as a unit or an apostrophe adds to the other roles, and costs itself."""

    opening: float
    closing: float
    skipping: float


_NOT_A_QUOTE = _Costs(NEVER, NEVER, 0.0)


def find_marks(prompt: str) -> list[Mark]:
    marks = []
    for run in _RUN.finditer(prompt):
        start, end = run.span()
        if end - start > _LONGEST_RUN:
            continue
        before, after = prompt[max(start - _WINDOW, 0) : start], prompt[end : end + _WINDOW]
        # The marks of a run share the neighbours of the whole run.
        lean = _lean(before, after)
        for match in _MARK.finditer(prompt, start, end):
            glyph = match[0]
            head, tail = prompt[start : match.start()], prompt[match.end() : end]
            other = _other_reading(glyph[-1], before + head, tail + after)
            if other is not _NOT_A_QUOTE:
                marks.append(_priced(match.start(), glyph, lean, other))
    return marks


def _priced(start: int, glyph: str, lean: float, other: _Costs | None) -> Mark:
    if glyph in CORNERS:
        lean /= 2  # their shape says more than their spacing
    opening, closing = _cost_of_agreement(lean), _cost_of_agreement(-lean)
    if other is None:
        return Mark(start, glyph, opening, closing, STRAY, False)
    return Mark(
        start, glyph, opening + other.opening, closing + other.closing, other.skipping, True
    )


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


def _other_reading(character: str, before: str, after: str) -> _Costs | None:
    """The costs of a mark that may be no quotation mark at all."""
    if character in _APOSTROPHE_SHAPES:
        return _as_apostrophe(character, before, after)
    if character in _INCH_SHAPES:
        if before[-1:].isnumeric() and _kind_of(before[-1]) == "word":
            return _as_unit(before, after)
        if words.is_hebrew_abbreviation(before, after):
            return _Costs(1.0, 1.0, 0.0)
    if character in "»›" and before[-1:].isspace() and after[:1].isspace():
        return _Costs(NEVER, 0.0, STRAY - 1)  # Home » Shop » Cart
    return None


def _as_unit(before: str, after: str) -> _Costs:
    """A mark after a number: inches, feet, minutes or seconds."""
    if not words.ENDS_IN_SIZE.search(before):
        return _Costs(0.5, 0.0, 2.0)  # a year, a price, a time or a code
    if words.is_surely_a_size(before, after):
        return _Costs(NEVER, STRAY + 1, 0.0)
    if words.MEASURED.match(after):
        return _Costs(2.0, 1.0, 0.0)
    return _Costs(1.0, 0.0, 1.5 if words.ends_phrase(after) else 0.5)


def _as_apostrophe(character: str, before: str, after: str) -> _Costs | None:
    ends_word, starts_word = _kind_of(before[-1:]) == "word", _kind_of(after[:1]) == "word"
    if (ends_word and starts_word) or words.is_contraction(before, after):
        return _NOT_A_QUOTE
    if words.ENDS_IN_NUMBER.search(before):  # two apostrophes also make an inch mark
        return _as_unit(before.rstrip("'"), after.lstrip("'"))
    if ends_word and character != "‘":
        if not words.ENDS_IN_ELISION.search(before) or words.ends_phrase(after):
            return _Costs(1.0, 0.0, 2.0)
        return _Costs(1.0, *_closing_or_possessive(before, after))
    if starts_word and not words.introduces_lettering(before):
        if words.STARTS_WITH_ELISION.match(after):
            return _Costs(1.2, 0.0, 0.0)
        if character == "’":
            return _Costs(0.0, 0.0, 1.0)
    return None


def _closing_or_possessive(before: str, after: str) -> tuple[float, float]:
    """The costs of closing and skipping. Lettering tends to keep one style of capitals."""
    if after[1:2].isupper():
        return 1.0, 0.0  # 'Farmers' Market'
    last_word = before.split()[-1].lstrip(_ALL)
    return 0.0, 0.3 if last_word.islower() else 1.0
