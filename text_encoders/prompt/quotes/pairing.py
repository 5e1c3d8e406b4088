"""Pair the marks so that the prompt as a whole is least unusual.

No mark can be judged alone: in `"Room 101" by a 27" screen` and `"Our 27" screen"`, only the
marks that follow tell an inch mark from a closing one. So the readings that are still plausible
advance together, mark by mark. Their number is bounded, which keeps the time linear.
"""

import functools
import math
from typing import NamedTuple

from .marks import CORNERS, DOUBLES, GUILLEMETS, NEVER, SINGLES, STRAY, Mark, Role


class _Search(NamedTuple):
    depth: int
    """How many quotes may be open at once."""
    width: int
    """How many readings advance."""


_THOROUGH = _Search(depth=4, width=12)
_HASTY = _Search(depth=1, width=1)
_MANY_MARKS = 2_000  # the ByT5 limit is reached with about 800

_PROPER_PAIRS = {
    *('""', "“”", "„“", "„”", "‟”", "＂＂", "〝〞", "〝〟", "''", "‘’", "‚‘", "‚’", "‛’", "＇＇"),
    *("«»", "»«", "‹›", "›‹", "「」", "『』", "｢｣", "﹁﹂", "﹃﹄", '\\"\\"', "\\'\\'"),
}
_ONLY_OPENING = "„‚「『｢﹁﹃"

_MISMATCHED = 1.0  # “SALE" and ”出口”
_OTHER_FAMILY = 4.0  # «SALE"
_ESCAPED_CLOSER = 1.5  # "C:\"
_NESTED = 0.3
_NESTED_ALIKE = 2.5  # "She said "run" twice"
_WRAPPED = 0.8
_STRAY_AT_AN_EDGE = 2.0
# A stray mark, a quote and an unrelated mark are likelier than a quote with a doubtful end.
_MISMATCHED_AROUND_NESTED = 2.5
_UNIT_AFTER_NESTED = 4.0


class Pair(NamedTuple):
    opener: Mark
    closer: Mark


class _Open(NamedTuple):
    """All that the costs still to come depend on, for one open quote."""

    glyph: str
    starts_prompt: bool
    nesting: float
    """What the quotes inside it will cost, unless it turns out to wrap the prompt."""
    is_doubtful: bool
    """It opened at what may be an apostrophe, or went on past a mark that could have closed it."""


_Stack = tuple[_Open, ...]
# A linked list, newest first: a mark, whether it opened or closed, and the steps before it.
_Steps = tuple[Mark, bool, "_Steps"] | None
_Readings = dict[_Stack, tuple[float, _Steps]]


def pair_marks(marks: list[Mark], body: range) -> list[Pair]:
    """The pairs in the order in which they open. `body` is the prompt less its padding."""
    readings: _Readings = {(): (0.0, None)}
    search = _THOROUGH if len(marks) <= _MANY_MARKS else _HASTY
    previous_end = 0
    for mark in _with_cheap_edge(marks, body):
        readings = _advance(readings, mark, mark.start - previous_end, body, search)
        previous_end = mark.end
    return _pairs_of(readings[()][1])


def _with_cheap_edge(marks: list[Mark], body: range) -> list[Mark]:
    """A straight mark at one end of the prompt is often what is left of a pasted pair."""
    if marks and marks[0].start == body.start:
        edge = marks[0]
    elif marks and marks[-1].end >= body.stop:
        edge = marks[-1]
    else:
        return marks
    if edge.glyph != '"':
        return marks
    cheaper = edge._replace(outside=min(edge.outside, _STRAY_AT_AN_EDGE))
    return [cheaper if mark is edge else mark for mark in marks]


def _advance(readings: _Readings, mark: Mark, gap: int, body: range, search: _Search) -> _Readings:
    """Try the mark in each role, and keep the cheapest way to each stack of open quotes."""
    opened = (_Open(mark.glyph, mark.start == body.start, 0.0, mark.otherwise is not Role.STRAY),)
    # Quoting the text since the last mark breaks ties, and counts against a doubtful quote.
    quoting = 0.05 * math.log2(1 + gap)
    quoting_in_doubt = quoting + min(0.05 * gap, 2.4)
    following: _Readings = {}
    for stack, (cost, steps) in readings.items():
        if stack:
            quote = stack[-1]
            cost += quoting_in_doubt if quote.is_doubtful and not quote.starts_prompt else quoting
            moves = [(_passed(stack, mark), cost + mark.inside, steps)]
        else:
            moves = [(stack, cost + mark.outside, steps)]
        if mark.opening < 2 * STRAY and len(stack) < search.depth:
            moves.append((stack + opened, cost + mark.opening, (mark, True, steps)))
        if mark.closing < 2 * STRAY and stack:
            closing = _closing_cost(stack[-1], mark, mark.end >= body.stop)
            moves.append((_closed(stack), cost + closing, (mark, False, steps)))
        for new_stack, new_cost, new_steps in moves:
            if new_stack not in following or new_cost < following[new_stack][0]:
                following[new_stack] = new_cost, new_steps
    if len(following) <= search.width + 1:
        return following
    # An open quote may yet prove a stray. The reading with none open is always kept.
    none_open = following.pop(())
    ranked = sorted(following.items(), key=lambda item: item[1][0] + len(item[0]) * STRAY / 2)
    return dict([((), none_open), *ranked[: search.width]])


def _closing_cost(quote: _Open, mark: Mark, ends_prompt: bool) -> float:
    mismatch = _mismatch(quote.glyph, mark.glyph)
    cost = mark.closing + mismatch
    if not quote.nesting:
        return cost
    if quote.starts_prompt and ends_prompt:
        return cost + _WRAPPED
    if mark.otherwise is Role.UNIT:
        cost += _UNIT_AFTER_NESTED
    return cost + quote.nesting + (_MISMATCHED_AROUND_NESTED if mismatch else 0.0)


def _passed(stack: _Stack, mark: Mark) -> _Stack:
    quote = stack[-1]
    if mark.otherwise is Role.STRAY or mark.closing + _mismatch(quote.glyph, mark.glyph) >= STRAY:
        return stack
    return (*stack[:-1], quote._replace(is_doubtful=True))


@functools.lru_cache(maxsize=1024)
def _closed(stack: _Stack) -> _Stack:
    if len(stack) == 1:
        return ()
    outer, inner = stack[-2:]
    is_alike = outer.glyph == inner.glyph and inner.glyph * 2 in _PROPER_PAIRS
    nesting = max(outer.nesting, _NESTED_ALIKE if is_alike else _NESTED)
    return (*stack[:-2], outer._replace(nesting=nesting))


@functools.cache
def _mismatch(opener: str, closer: str) -> float:
    if opener + closer in _PROPER_PAIRS:
        return 0.0
    if len(opener) > 1 or len(closer) > 1:
        return _ESCAPED_CLOSER if opener[-1] == closer[-1] else NEVER
    if any(
        opener in family and closer in family for family in (DOUBLES, SINGLES, GUILLEMETS, CORNERS)
    ):
        return _MISMATCHED * (3 if closer in _ONLY_OPENING else 1)
    return NEVER if closer in _ONLY_OPENING else _OTHER_FAMILY


def _pairs_of(steps: _Steps) -> list[Pair]:
    pairs: list[Pair] = []
    closers: list[Mark] = []
    while steps:
        mark, opens, steps = steps
        if opens:
            pairs.append(Pair(mark, closers.pop()))
        else:
            closers.append(mark)
    return pairs[::-1]
