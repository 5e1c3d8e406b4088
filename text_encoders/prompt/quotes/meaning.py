"""Judge by the table in `cues` whether a quote is meant to be drawn."""

import functools
import re
from collections.abc import Iterator, Sequence

from . import cues
from .quote import Reason
from .structure import Value

_WINDOW = 100  # characters of context on each side, which keeps the time linear
_SENTENCE_END = re.compile(r"[.!?;]\s|[\n。！？；]")
_JOINED = re.compile(r",? ?(?:and|or|nor|/) ?|[、和或与及]|或者", re.IGNORECASE)
_LISTED = re.compile(r" ?[,，]? ?")
_LIST_GOES_ON = re.compile(r"\s*(?:$|[.,;)，。]|(?:and|or|nor)\b)")
_KEY_BREAK = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_SENTENCE_WORDS = 8  # slogans are shorter. Two Chinese or Japanese characters count as a word


def judge(prompt: str, spans: Sequence[range], is_video: bool) -> Iterator[Reason | None]:
    """Why each quote is left out, if it is. A span covers a quote with its marks."""
    reason, lead = None, ""
    ends = [0, *(span.stop for span in spans)]
    starts = [*(span.start for span in spans[1:]), len(prompt)]
    for span, previous_end, next_start in zip(spans, ends, starts, strict=False):
        before = prompt[max(previous_end, span.start - _WINDOW) : span.start]
        after = prompt[span.stop : min(next_start, span.stop + _WINDOW)]
        # In avoid 'banding' and 'halos', the second shares the first one's cue.
        is_listed = _LISTED.fullmatch(before) and _LIST_GOES_ON.match(after)
        goes_on = is_listed or _JOINED.fullmatch(before)
        lead = lead if goes_on else before
        meets_next = span.stop + len(after) == next_start < len(prompt)
        text = prompt[span.start + 1 : span.stop - 1]
        cue = _first_cue(lead, before, text, after + '"' * meets_next, is_video)
        if cue is not None or not goes_on:
            reason = cue.reason if cue else None
        yield reason


def is_sentence(text: str) -> bool:
    """Whether it is too long for a slogan. Capitals are one at any length."""
    words = [word for word in _WORD.findall(text) if any(map(str.isalnum, word))]
    return len(words) >= _SENTENCE_WORDS and not (text.isascii() and text.isupper())


def judge_keys(keys: Sequence[str], is_video: bool) -> Reason | None:
    """Why nothing under these JSON keys is drawn, if that is so."""
    if any(_key_is(cues.NEGATED_KEY, key) for key in keys):
        return Reason.NEGATED
    if is_video and any(_key_is(cues.SPEECH_KEY, key) for key in keys):
        return Reason.SPEECH
    return None


def names_text(value: Value) -> bool:
    """Whether a JSON value is itself the text to draw."""
    if _finds(cues.NO_VALUE, value.text):
        return False
    for key in reversed(value.keys):
        if _key_is(cues.TEXT_KEY, key):
            return True
        if not _key_is(cues.CONTENT_KEY, key):
            return _key_is(cues.BEARER_KEY, key) and not is_sentence(value.text)
        if _key_is(cues.TEXT_KEY, value.kind):
            return True
    return False


def _first_cue(lead: str, before: str, text: str, after: str, is_video: bool) -> cues.Cue | None:
    """`lead` is what stands before the first quote of the list that this one is in."""
    opening, sentence = (_SENTENCE_END.split(each)[-1] for each in (lead, before))
    for cue in cues.CUES:
        if (
            (is_video or cue.reason is not Reason.SPEECH)
            and (not cue.after or _compiled(cue.after).match(after))
            and (not cue.before or _finds(f"(?:{cue.before})$", sentence))
            and _finds(cue.text, text[-_WINDOW:])
            and not (cue.unless and _finds(cue.unless, opening))
        ):
            return cue
    return None


def _key_is(pattern: str, key: str) -> bool:
    return _finds(pattern, _KEY_BREAK.sub(" ", key[:_WINDOW]).strip().lower())


def _finds(pattern: str, text: str) -> bool:
    return _compiled(pattern).search(text) is not None


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """At first use, to keep ComfyUI's start quick."""
    return re.compile(pattern, re.IGNORECASE)
