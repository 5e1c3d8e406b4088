"""Read a prompt's lettering as a person means it."""

import bisect
import re
from collections.abc import Iterator

from ..text import compose, entries_of
from . import meaning, words
from .marks import Mark, Role, find_marks
from .pairing import Pair, pair_marks
from .quote import Quote, Reading, Reason
from .structure import Value, find_structure, masked

_PADDING_BEFORE = re.compile(r"\s*(?:prompt\s?:\s*)?", re.IGNORECASE)
_PADDING_AFTER = " \t\n\u3000.,;。，"
_ESCAPED_MARK = re.compile(r"""(?<!\\)\\(?=["'])""")
_COMMA = re.compile(r"(?<=[^\s,，])[,，]$")
# More words on the same line, or on a line that was wrapped.
_SENTENCE_GOES_ON = re.compile(r"[*_]{0,3}(?:[ \t]*[^\s.,;:!?)\]。，；、*_]|[ \t]*\n[a-z])")


def read_quotes(prompt: str, is_video: bool = False) -> Reading:
    """Every quote in reading order, one for each line. `prompt` has been cleaned."""
    stretches = find_structure(prompt)
    prose = masked(prompt, stretches)
    pairs, unpaired = _find_pairs(prose)
    if len(pairs) == 1 and _wraps(pairs[0], _body_of(prose)):
        if stretches:
            pairs = []
        elif meaning.is_sentence(text := _text_of(pairs[0], prompt)):
            return _reading([(range(len(prompt)), _lines(text, Reason.PASTED))], unpaired)

    found = list(_judged(pairs, prompt, is_video))
    # JSON or HTML between quotation marks is text to draw, like anything else there.
    found += [
        (
            range(stretch.start, stretch.end),
            [quote for value in stretch.values for quote in _in_value(value, is_video)],
        )
        for stretch in stretches
        if not _overlaps(pairs, stretch.start, stretch.end)
    ]
    return _reading(sorted(found, key=lambda each: each[0].start), unpaired)


def _reading(found: list[tuple[range, list[Quote]]], unpaired: list[int]) -> Reading:
    spans = [span for span, quotes in found for _ in quotes]
    return Reading([quote for _, quotes in found for quote in quotes], unpaired, spans)


def _find_pairs(prose: str) -> tuple[list[Pair], list[int]]:
    """The quotes that lie in no other, and the positions of marks that have no partner."""
    body, marks = _body_of(prose), find_marks(prose)
    pairs = pair_marks(marks, body)
    quotes = _unwrapped([pair for pair in pairs if _text_of(pair, prose).strip()], body)
    others = _outermost([pair for pair in quotes if not _is_single(pair.opener)])
    singles = [
        pair
        for pair in quotes
        if _is_single(pair.opener) and not _overlaps(others, pair.opener.start, pair.closer.end)
    ]
    quotes = sorted([*others, *_outermost(singles)])

    paired = {mark.start for pair in pairs for mark in pair}
    return quotes, [
        mark.end - 1
        for mark in marks
        if mark.otherwise is Role.STRAY
        and mark.start not in paired
        and not (others and mark.glyph == "'")
        and not _overlaps(quotes, mark.start, mark.end)
    ]


def _judged(pairs: list[Pair], text: str, is_video: bool) -> Iterator[tuple[range, list[Quote]]]:
    """Where each pair lies, and its lines."""
    spans = [range(pair.opener.start, pair.closer.end) for pair in pairs]
    reasons = list(zip(pairs, meaning.judge(text, spans, is_video), strict=True))
    # People also write ASCII single quotes for emphasis and irony.
    has_others = any(not reason and not _is_single(pair.opener) for pair, reason in reasons)
    for span, (pair, reason) in zip(spans, reasons, strict=True):
        quoted = _text_of(pair, text)
        if _SENTENCE_GOES_ON.match(text, pair.closer.end):
            quoted = _COMMA.sub("", quoted)
        is_emphasis = has_others and _is_single(pair.opener)
        yield span, _lines(quoted, reason or (Reason.EMPHASIS if is_emphasis else None))


def _in_value(value: Value, is_video: bool) -> list[Quote]:
    text, keys = compose(value.text), value.keys
    if not keys:
        return _lines(text, Reason.HTML)
    pairs, _ = _find_pairs(text)
    is_described = any(words.introduces_lettering(text[: pair.opener.start]) for pair in pairs[:1])
    is_whole = len(pairs) == 1 and _wraps(pairs[0], _body_of(text))
    if meaning.names_text(value) and not (is_described or is_whole):
        quotes = _lines(text, None)
    else:
        quotes = [quote for _, lines in _judged(pairs, text, is_video) for quote in lines]
    reason = meaning.judge_keys(keys, is_video)
    quotes = [Quote(quote.text, reason or quote.left_out) for quote in quotes]
    return quotes or _lines(text, reason or Reason.JSON)


def _lines(text: str, left_out: Reason | None) -> list[Quote]:
    return [Quote(line, left_out) for line in entries_of([text])]


def _body_of(prompt: str) -> range:
    padding = _PADDING_BEFORE.match(prompt)
    return range(padding.end() if padding else 0, len(prompt.rstrip(_PADDING_AFTER)))


def _wraps(pair: Pair, body: range) -> bool:
    return pair.opener.start == body.start and pair.closer.end >= body.stop


def _is_single(mark: Mark) -> bool:
    return mark.glyph[-1] == "'"


def _overlaps(pairs: list[Pair], start: int, end: int) -> bool:
    """The pairs are in order, and none lies in another."""
    starting_before = bisect.bisect_left(pairs, end, key=lambda pair: pair.opener.start)
    return starting_before > 0 and pairs[starting_before - 1].closer.end > start


def _unwrapped(pairs: list[Pair], body: range) -> list[Pair]:
    """Marks round a whole prompt that has quotes inside came with it when it was pasted."""
    while len(pairs) > 1 and _wraps(pairs[0], body):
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
