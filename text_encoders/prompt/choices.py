"""The user's clicks in the preview, which overrule the quote reader. web/choices.js writes them."""

import re
from collections import Counter
from collections.abc import Sequence

from ..errors import PromptError
from .limits import check_text
from .notices import Notice
from .quotes import Quote, Reason
from .text import clean

# `+TEXT` is about every entry with that text, and `2+TEXT` about the second alone.
_CHOICE = re.compile(r"([1-9][0-9]{0,5})?([+-])(.*)")


def with_choices(quotes: Sequence[Quote], choices: str) -> list[Quote]:
    """Of two choices for one entry, the later wins. One for a text that is gone does nothing."""
    chosen: dict[tuple[str, int | None], tuple[int, str]] = {}
    # Not `splitlines`: under the makers' rules an entry may hold U+2028 and its like.
    lines = filter(None, map(str.strip, clean(check_text(choices, "choices")).split("\n")))
    for order, line in enumerate(lines):
        if not (found := _CHOICE.fullmatch(line)):
            text = (
                "The choice {line} has no sign. Write +TEXT to send an entry to ByT5, or -TEXT to "
                "leave it out."
            )
            raise PromptError(Notice("unsigned_choice", text, line=repr(line[:40])))
        number, sign, entry = found.groups()
        chosen[entry.strip(), int(number) if number else None] = order, sign

    seen: Counter[str] = Counter()
    result = []
    for text, reason in quotes:
        seen[name := name_of(text)] += 1
        _, sign = max(chosen.get((name, number), (-1, "")) for number in (None, seen[name]))
        result.append(Quote(text, {"+": None, "-": Reason.CHOICE}.get(sign, reason)))
    return result


def name_of(text: str) -> str:
    """What a choice calls an entry. It is one line, even if the entry holds a carriage return."""
    return clean(text).strip().replace("\n", " ")
