"""The makers' quote patterns, such as `“(.*?)”`, without their quadratic time."""

import re
from collections.abc import Iterator

from ..expectations import QuotePatterns
from .quote import Quote, Reading


def match_quotes(prompt: str, patterns: QuotePatterns) -> Reading:
    spans: list[range] = []
    unpaired: list[int] = []
    for pairs in patterns.passes:
        for start, end in _spans(prompt, {pair[0]: pair[1] for pair in pairs}):
            if end is None:
                unpaired.append(start)
            else:
                spans.append(range(start, end + 1))
    quotes = [Quote(prompt[span.start + 1 : span.stop - 1]) for span in spans]
    return Reading(quotes, sorted(unpaired), spans)


def _spans(prompt: str, closers: dict[str, str]) -> Iterator[tuple[int, int | None]]:
    """Each opening mark's position, with that of the next closing mark on its line."""
    opener = re.compile("|".join(map(re.escape, closers)))
    offset = 0
    for line in prompt.split("\n"):
        last = {mark: line.rfind(closer) for mark, closer in closers.items()}
        position = 0
        while mark := opener.search(line, position):
            position = mark.end()
            if last[mark[0]] < position:
                yield offset + mark.start(), None
            else:
                end = line.index(closers[mark[0]], position)
                yield offset + mark.start(), offset + end
                position = end + 1
        offset += len(line) + 1
