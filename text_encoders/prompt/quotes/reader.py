"""Read a prompt's lettering as a person means it."""

import re
from typing import NamedTuple

from ..text import entries_of
from .marks import Role, find_marks
from .pairing import Pair, pair_marks

_PADDING_BEFORE = re.compile(r"\s*(?:prompt\s?:\s*)?", re.IGNORECASE)
_PADDING_AFTER = " \t\n\u3000.,;。，"
_ESCAPED_MARK = re.compile(r"""(?<!\\)\\(?=["'])""")


class Reading(NamedTuple):
    lettering: list[str]
    unpaired: list[int]
    """The positions of quotation marks that have no partner."""


def read_quotes(prompt: str) -> Reading:
    """The lettering in reading order. `prompt` has been cleaned."""
    padding = _PADDING_BEFORE.match(prompt)
    body = range(padding.end() if padding else 0, len(prompt.rstrip(_PADDING_AFTER)))
    marks = find_marks(prompt)
    pairs = pair_marks(marks, body)

    quotes = _unwrapped([pair for pair in pairs if _text_of(pair, prompt).strip()], body)
    # People also write ASCII single quotes for emphasis and irony.
    others = [pair for pair in quotes if pair.opener.glyph[-1] != "'"]
    quotes = _outermost(others or quotes)

    accounted = {mark.start for pair in pairs for mark in pair}
    accounted.update(at for pair in quotes for at in range(pair.opener.start, pair.closer.end))
    unpaired = [
        mark.end - 1
        for mark in marks
        if mark.otherwise is Role.STRAY
        and mark.start not in accounted
        and not (others and mark.glyph == "'")
    ]
    return Reading(entries_of(_text_of(pair, prompt) for pair in quotes), unpaired)


def _unwrapped(pairs: list[Pair], body: range) -> list[Pair]:
    """Marks round a whole prompt that has quotes inside came with it when it was pasted."""
    while (
        len(pairs) > 1 and pairs[0].opener.start == body.start and pairs[0].closer.end >= body.stop
    ):
        body = range(pairs[0].opener.end, pairs[0].closer.start)
        pairs = pairs[1:]
    return pairs


def _outermost(pairs: list[Pair]) -> list[Pair]:
    """The outer quote wins, but doubled marks, as a spreadsheet writes them, count once."""
    kept: list[Pair] = []
    for pair in pairs:
        if not kept or pair.opener.start > kept[-1].closer.start:
            kept.append(pair)
        elif _doubles(kept[-1], pair):
            kept[-1] = pair
    return kept


def _doubles(outer: Pair, inner: Pair) -> bool:
    return (
        outer.opener.glyph == inner.opener.glyph
        and outer.opener.end == inner.opener.start
        and inner.closer.end == outer.closer.start
    )


def _text_of(pair: Pair, prompt: str) -> str:
    opener, closer = pair
    # In "C:\" the backslash escapes nothing, and belongs to the text.
    end = closer.start if len(closer.glyph) <= len(opener.glyph) else closer.end - 1
    return _ESCAPED_MARK.sub("", prompt[opener.end : end])
