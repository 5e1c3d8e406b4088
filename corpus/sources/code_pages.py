"""Tell which Windows code page a text is in, or that it cannot be told.

Almost any bytes decode under almost any code page, so each reading is judged by whether it looks
like writing in one of that code page's languages.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

# Each language's letters beyond ASCII. Western European is first, and wins where both fit.
_LATIN_ALPHABETS = {
    "cp1252": ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúü", "áàâãçéêíóôõú", "àèéìòù", "åäöæøé"),
    "cp1250": ("ąćęłńóśźż", "áčďéěíňóřšťúůýž", "áéíóöőúüű", "ăâîşţ", "čćđšž", "áäčďéíľĺňóôŕšťúýž"),
    "cp1254": ("âçğıîöşûü",),
}
_SYMBOLS = frozenset("\xa0“”„‘’«»‹›–—…•·€£¥¢©®™°±×÷½¼¾²§¡¿ªºµ№´")
_COMMON_CYRILLIC = frozenset("оеаинтсрвлкі")  # two thirds of Russian or Ukrainian text
# The byte ranges of punctuation and everyday characters, which come before the rare ones.
_EVERYDAY_RANGES = {
    "cp932": ((0x8140, 0x8396), (0x889F, 0x9872)),
    "cp936": ((0xA1A1, 0xA3FE), (0xB0A1, 0xD7F9)),
    "cp949": ((0xA1A1, 0xA3FE), (0xB0A1, 0xC8FE)),
    "cp950": ((0xA140, 0xC67E),),
}
# Hangul's range lies inside those of both Chinese code pages. Half of all Chinese characters
# fall outside it, so this many inside it are no accident.
_SURELY_KOREAN = 10
_WORD = re.compile(r"[^\W\d_]+")


def guess_code_page(sample: bytes) -> str | None:
    texts = readings(sample)
    fitting = [name for name, text in texts.items() if _JUDGES[name](text)]
    if "cp949" in fitting and len(_beyond_ascii(texts["cp949"])) >= _SURELY_KOREAN:
        return "cp949"
    latin = [name for name in fitting if name in _LATIN_ALPHABETS]
    others = [name for name in fitting if name not in _LATIN_ALPHABETS]
    if latin and not others:
        in_one_language = (name for name in latin if _is_one_language(name, texts[name]))
        return next(in_one_language, latin[0])
    return others[0] if len(fitting) == 1 else None


def readings(sample: bytes) -> dict[str, str]:
    """The sample under each known code page that can decode it."""
    texts = {}
    for name in _JUDGES:
        with suppress(UnicodeDecodeError):
            texts[name] = sample.decode(name)
    return texts


def _beyond_ascii(text: str) -> list[str]:
    return [character for character in text if not character.isascii()]


def _accented_letters(text: str) -> set[str]:
    # Turkish İ lowers to i and a combining dot, which is no letter.
    return {letter for letter in _beyond_ascii(text.lower()) if letter.isalpha()} - _SYMBOLS


def _is_one_language(code_page: str, text: str) -> bool:
    letters = _accented_letters(text)
    return any(letters <= set(alphabet) for alphabet in _LATIN_ALPHABETS[code_page])


def _looks_latin(code_page: str, text: str) -> bool:
    if not all(c.isalpha() or c in _SYMBOLS for c in _beyond_ascii(text)):
        return False
    words = [word for word in _WORD.findall(text) if not word.isascii()]
    without_ascii = sum(len(_beyond_ascii(word)) == len(word) > 1 for word in words)
    if 3 * without_ascii > len(words):
        return False
    return _accented_letters(text) <= set("".join(_LATIN_ALPHABETS[code_page]))


def _looks_cyrillic(text: str) -> bool:
    words = [word for word in _WORD.findall(text) if not word.isascii()]
    letters = "".join(words).lower()
    well_formed = sum(
        len(_beyond_ascii(word)) == len(word)
        and (word.islower() or word.isupper() or word.istitle())
        for word in words
    )
    return (
        any(len(word) > 2 for word in words)
        and well_formed >= 0.95 * len(words)
        and sum(letter in _COMMON_CYRILLIC for letter in letters) >= 0.5 * len(letters)
    )


def _looks_east_asian(code_page: str, text: str) -> bool:
    characters = _beyond_ascii(text)
    # An accent and the letter after it also decode as one character, but one that stands alone.
    in_runs = sum(len(run) for run in re.findall(r"[^\x00-\x7f]{2,}", text))
    codes = [int.from_bytes(c.encode(code_page, "replace"), "big") for c in characters]
    if code_page in ("cp936", "cp949"):
        codes = [code for code in codes if code & 0xFF > 0xA0]  # the rest are later extensions
    everyday = sum(
        low <= code <= high for code in codes for low, high in _EVERYDAY_RANGES[code_page]
    )
    return in_runs >= 0.5 * len(characters) and everyday >= 0.9 * len(characters)


_JUDGES: dict[str, Callable[[str], bool]] = {
    **{name: partial(_looks_latin, name) for name in _LATIN_ALPHABETS},
    "cp1251": _looks_cyrillic,
    **{name: partial(_looks_east_asian, name) for name in _EVERYDAY_RANGES},
}
