"""The user's clicks in the preview, which overrule the quote reader. web/choices.js writes them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..errors import PromptError
from .limits import check_text
from .quotes import Quote, Reason
from .text import clean

# `+TEXT` is about every entry with that text, and `2+TEXT` about the second alone. A click writes
# `2/3[on the|in red]+TEXT`: the second of three, with words before and after it that the others
# lack. So the choice stays with its entry when an equal one is added or deleted.
_NUMBER = "([1-9][0-9]{0,5})"
_CHOICE = re.compile(rf"(?:{_NUMBER}(?:/{_NUMBER}\[([^|\]]*)\|([^|\]]*)\])?)?([+-])(.*)")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_WINDOW = 60  # characters on each side of an entry
_MOST_EQUALS = 100  # that are told apart by their neighbours, which keeps the time linear


class Neighbours(NamedTuple):
    """The words on each side of an entry, with a space between any two."""

    before: str = ""
    after: str = ""


def neighbours_of(quotes: Sequence[Quote], spans: Sequence[range], prompt: str) -> list[Neighbours]:
    """Entries that were given, and so have no `spans`, have none."""
    if not spans:
        return [Neighbours()] * len(quotes)
    return [
        Neighbours(
            " ".join(_WORD.findall(prompt, max(span.start - _WINDOW, 0), span.start)),
            " ".join(_WORD.findall(prompt, span.stop, span.stop + _WINDOW)),
        )
        for span in spans
    ]


def with_choices(
    quotes: Sequence[Quote], neighbours: Sequence[Neighbours], choices: str
) -> list[Quote]:
    """Of two choices for one entry, the later wins. One for a text that is gone does nothing."""
    names = [name_of(quote.text) for quote in quotes]
    equals: dict[str, list[Neighbours]] = defaultdict(list)
    for name, near in zip(names, neighbours, strict=True):
        equals[name].append(near)

    chosen: dict[tuple[str, int | None], tuple[int, str]] = {}
    for order, found in enumerate(_parsed(choices)):
        number, count, before, after, sign, entry = found.groups()
        name, place = entry.strip(), int(number) if number else None
        if place and count:
            place = _number_now(equals[name], place, int(count), Neighbours(before, after))
        chosen[name, place] = order, sign

    seen: Counter[str] = Counter()
    result = []
    for name, (text, reason) in zip(names, quotes, strict=True):
        seen[name] += 1
        _, sign = max(chosen.get((name, number), (-1, "")) for number in (None, seen[name]))
        result.append(Quote(text, {"+": None, "-": Reason.CHOICE}.get(sign, reason)))
    return result


def _parsed(choices: str) -> Iterator[re.Match[str]]:
    # Not `splitlines`: under the makers' rules an entry may hold U+2028 and its like.
    for line in filter(None, map(str.strip, clean(check_text(choices, "choices")).split("\n"))):
        if not (found := _CHOICE.fullmatch(line)):
            raise PromptError(
                f"The choice {line[:40]!r} has no sign. Write +TEXT to send an entry to ByT5, or "
                "-TEXT to leave it out."
            )
        yield found


def _number_now(equals: Sequence[Neighbours], number: int, count: int, then: Neighbours) -> int:
    """Which of `equals` was number `number` of `count`, or 0 if that one is gone."""
    ranks = [
        (
            bool(then.before and f" {near.before}".endswith(f" {then.before}"))
            + bool(then.after and f"{near.after} ".startswith(f"{then.after} ")),
            place == number,
            place == number + len(equals) - count,
            place,
        )
        for place, near in enumerate(equals[:_MOST_EQUALS], 1)
    ]
    sides, *_, place = max(ranks, default=(0, False, False, 0))
    if sides:
        return place
    return number if len(equals) == count or not any(then) else 0


def name_of(text: str) -> str:
    """What a choice calls an entry. It is one line, even if the entry holds a carriage return."""
    return clean(text).strip().replace("\n", " ")
