"""What the words beside a mark say about it.

`before` and `after` are the few characters on each side. These are hints for close calls: the
marks' shapes and spacing decide an ordinary prompt, in any language.
"""

import re

_NUMBER = r"(?:(?:0|[1-9]\d{0,2})(?:[.,]\d+)?|\.\d+|\d?\d?[¼½¾⅛⅜⅝⅞]|\d\d?/\d\d?)"
_UNIT = r"""(?:["”“＂″'’′]|'')"""
_TIMES = r"\s?(?:[x×*]|by|-|–|to)\s?"

ENDS_IN_SIZE = re.compile(rf"(?:(?<![A-Za-z\d$€£¥#:.,/])|(?<=[\d\W][xX])|(?<=\D[:,])){_NUMBER}$")
_FEET_AND_INCHES = re.compile(rf"\d['’′][ -]?0?{_NUMBER}$")
_AFTER_ARTICLE = re.compile(
    rf"(?:\b(?:an?|(?<!\w )An?|eine?[mnrs]?|[Uu]n[ae]?|[Uu]ma?) |一[台个块张部把])"
    rf"(?:\d+ )?{_NUMBER}$"
)
_SECOND_DIMENSION = re.compile(rf"\d{_UNIT}{_TIMES}{_NUMBER}$")
_ANOTHER_DIMENSION = re.compile(rf"{_TIMES}{_NUMBER}{_UNIT}")

MEASURED = re.compile(
    r"[ -]?(?:(?:tall|wide|long|high|thick|deep|(?:in )?diameter|diagonal|square|monitor|screen"
    r"|display|tv|television|laptop|tablet|pizza|sub|vinyl|record|single|wheel|rim|tire|frame"
    r"|print|canvas|heel|blade|pipe|nail|ruler|speaker|floppy)s?\b|显示|屏|电视|モニタ|모니터)",
    re.IGNORECASE,
)

# Neither a unit nor a possessive is often followed by one of these.
CONTINUES_LIST = re.compile(r"\s*(?:[,;)，、]|(?:and|or|to|und|et|y)\b)")
STARTS_CLAUSE = re.compile(
    r"\s*(?:$|[.:!?\]\n。]|(?:in|on|at|with|above|below|beside|under|over|near|next|across|behind"
    r"|written|printed|painted|is|the|an?|auf|sur|en)\b(?!-))|と[書いの]|的?字样|이?라[고는]"
)

_INTRODUCES_LETTERING = re.compile(
    r"(?:\b(?:says?|saying|reads?|reading|titled|labell?ed|captioned|marked|text|words?|letter)"
    r"|[写寫印刻标標绣題题][着著有]|[写寫]上|[题題名容字][为為是]|文字|显示着?)[ :：]{0,2}$",
    re.IGNORECASE,
)
FOLLOWS_LETTERING = re.compile(
    r"的|字样|字樣|[一二两三四五六七八几][个個]?大?字|と[書いの]|の文字|이?라[고는]"
)

ENDS_IN_ELISION = re.compile(r"(?:(?<!a)in|\b(?:o|ol|an|n|po|lil|th|d|l))$", re.IGNORECASE)
STARTS_WITH_ELISION = re.compile(
    r"(?:\d\d(?:s|er)?|em|er|till?|tis|twas|cause|cos|bout|round|neath|cross|tween|nuff|n|s|t)\b"
    r"(?![%:/]|\.\d)",
    re.IGNORECASE,
)

GOES_ON_AFTER_QUOTE = re.compile(
    r"(?:at|on|in|by|is|are|and|or|with|across|above|below|over|under|near|written|[a-z]{3,}ed"
    r"|[a-z]{3,}ing)\b"
)
_ELIDED = re.compile(r"\b(?:(?-i:[a-z]|O|D|L)|\w*qu|\w{0,3}ll|ma|un)$", re.IGNORECASE)
_ENDING = re.compile(r"(?:\w\w?|all|est|\d\w*)\b")  # of we're, Xi'an, y'all and 5'10

_AND_BEGINS = re.compile(r"[nN]['’] ?\w")
_AND_ENDS = re.compile(r"(?<=\w ['’‘])[nN]$")
_NAMES_A_LETTER = re.compile(r"\b(?:an?|the|and|or|lowercase|capital) $", re.IGNORECASE)
_POSSESSIVE_S = re.compile(r"s\b(?!['’])")
_HEBREW = re.compile(r"[א-ת]{2}")


def introduces_lettering(before: str) -> bool:
    return _INTRODUCES_LETTERING.search(before[-12:]) is not None


def ends_in_number(before: str) -> bool:
    return before[-1:].isdecimal() or before.endswith(tuple("¼½¾⅛⅜⅝⅞"))


def ends_phrase(after: str) -> bool:
    return bool(CONTINUES_LIST.match(after) or STARTS_CLAUSE.match(after))


def is_surely_a_size(before: str, after: str) -> bool:
    """5'10", 8" by 10", or a 27" monitor."""
    if _SECOND_DIMENSION.search(before) or _ANOTHER_DIMENSION.match(after):
        return True
    if _FEET_AND_INCHES.search(before):
        return after.strip() != ""
    return _AFTER_ARTICLE.search(before) is not None and not ends_phrase(after)


def is_one_word(before: str, after: str) -> bool:
    """Whether a mark between two letters is surely an apostrophe."""
    if GOES_ON_AFTER_QUOTE.match(after):
        return re.search(r"\b(?:[a-z]|[Qq]u|[DL])$", before) is not None  # l'or, qu'on
    return bool(_ENDING.match(after) or _ELIDED.search(before))


def is_contraction(before: str, after: str) -> bool:
    """Either mark of rock 'n' roll, or a possessive after something other than a letter."""
    if _POSSESSIVE_S.match(after) and before[-1:].strip():
        return True
    if _AND_ENDS.search(before[-4:]):
        before, after = before[:-2], f"n'{after}"
    return (
        _AND_BEGINS.match(after) is not None
        and before[-2:-1].isalnum()
        and not (introduces_lettering(before) or _NAMES_A_LETTER.search(before))
    )


def is_hebrew_abbreviation(before: str, after: str) -> bool:
    """Hebrew writes a double mark before an abbreviation's last letter: ת"א."""
    return _HEBREW.fullmatch(before[-1:] + after[:1]) is not None and not after[1:2].isalpha()
