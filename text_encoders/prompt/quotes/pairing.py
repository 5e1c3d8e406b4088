"""Pair the marks so that the prompt as a whole is least unusual.

No mark can be judged alone: in `"Room 101" by a 27" screen` and `"Our 27" screen"`, only the
marks that follow tell an inch mark from a closing one. So the readings that are still plausible
advance together, mark by mark. Their number is bounded, which keeps the time linear.
"""

import functools
import math
from typing import NamedTuple

from .marks import CORNERS, DOUBLES, GUILLEMETS, NEVER, SINGLES, STRAY, Mark

_MAX_DEPTH = 4
_MAX_READINGS = 12

_PROPER_PAIRS = {
    *('""', "“”", "„“", "„”", "‟”", "＂＂", "〝〞", "〝〟", "''", "‘’", "‚‘", "‚’", "‛’", "＇＇"),
    *("«»", "»«", "‹›", "›‹", "「」", "『』", "｢｣", "﹁﹂", "﹃﹄", '\\"\\"', "\\'\\'"),
}
_ONLY_OPENING = "„‚「『｢﹁﹃"

_MISMATCHED = 1.0  # “SALE" and ”出口”
_OTHER_FAMILY = 4.0  # «SALE"
_ESCAPED_CLOSER = 1.5  # "C:\"
_STRAY_INSIDE = 1.5  # a stray is likelier outside a quote than within
_NESTED = 0.3
_NESTED_ALIKE = 2.5  # "She said "run" twice"
_WRAPPED = 0.8
_UNIT_AFTER_NESTED = 3.0  # a stray mark, a quote and an inch mark are no nested quote


class Pair(NamedTuple):
    opener: Mark
    closer: Mark


class _Open(NamedTuple):
    """All that the costs still to come depend on, for one open quote."""

    glyph: str
    starts_prompt: bool
    nesting: float
    """What the quotes inside it will cost, unless it turns out to wrap the prompt."""


_Stack = tuple[_Open, ...]
# A linked list, newest first: a mark, whether it opened or closed, and the steps before it.
_Steps = tuple[Mark, bool, "_Steps"] | None
_Readings = dict[_Stack, tuple[float, _Steps]]


def pair_marks(marks: list[Mark], body: range) -> list[Pair]:
    """The pairs in the order in which they open. `body` is the prompt less its padding."""
    readings: _Readings = {(): (0.0, None)}
    previous_end = 0
    for mark in marks:
        # Of two readings that are otherwise equal, the one that quotes less text wins.
        quoting = 0.05 * math.log2(1 + mark.start - previous_end)
        readings = _advance(readings, mark, quoting, body)
        previous_end = mark.end
    return _pairs_of(readings[()][1])


def _advance(readings: _Readings, mark: Mark, quoting: float, body: range) -> _Readings:
    """Try the mark in each role, and keep the cheapest way to each stack of open quotes."""
    opened = (_Open(mark.glyph, mark.start == body.start, 0.0),)
    skipping_inside = _skipping_inside(mark)
    following: _Readings = {}
    for stack, (cost, steps) in readings.items():
        if stack:
            cost += quoting
        moves = [(stack, cost + (skipping_inside if stack else mark.skipping), steps)]
        if mark.opening < 2 * STRAY and len(stack) < _MAX_DEPTH:
            moves.append((stack + opened, cost + mark.opening, (mark, True, steps)))
        if mark.closing < 2 * STRAY and stack:
            closing = _closing_cost(stack[-1], mark, mark.end >= body.stop)
            moves.append((_closed(stack), cost + closing, (mark, False, steps)))
        for new_stack, new_cost, new_steps in moves:
            if new_stack not in following or new_cost < following[new_stack][0]:
                following[new_stack] = new_cost, new_steps
    if len(following) <= _MAX_READINGS:
        return following
    # An open quote may yet prove a stray. The reading with none open is always kept.
    ranked = sorted(following, key=lambda stack: following[stack][0] + len(stack) * STRAY / 2)
    return {stack: following[stack] for stack in [(), *ranked[:_MAX_READINGS]]}


def _skipping_inside(mark: Mark) -> float:
    if len(mark.glyph) > 1:
        return min(mark.skipping, 1.0)  # it was escaped to stay inside
    return mark.skipping if mark.is_ambiguous else mark.skipping + _STRAY_INSIDE


def _closing_cost(quote: _Open, mark: Mark, ends_prompt: bool) -> float:
    cost = mark.closing + _mismatch(quote.glyph, mark.glyph)
    if not quote.nesting:
        return cost
    if quote.starts_prompt and ends_prompt:
        return cost + _WRAPPED
    return cost + quote.nesting + (_UNIT_AFTER_NESTED if mark.skipping < 1 else 0.0)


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
    pairs, closers = [], []
    while steps:
        mark, opens, steps = steps
        if opens:
            pairs.append(Pair(mark, closers.pop()))
        else:
            closers.append(mark)
    return pairs[::-1]
