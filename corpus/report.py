"""What a run tells its user: notices and bad rows as they come, and a summary at the end."""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from tqdm import tqdm

from ..text_encoders.prompt import printable
from .manifest import Entry

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}
_LOG_LINE = "{desc}: {n_fmt}/{total_fmt}{unit} [{elapsed}<{remaining}{postfix}]\n"


@dataclass
class Report:
    notice_limit: int | None = None  # for notices that the manifest keeps anyway
    prompt_notices: int = 0
    bad_rows: int = 0
    too_short: int = 0
    too_long: int = 0
    encoded: int = 0
    shared: int = 0
    up_to_date: int = 0
    exported: int = 0
    already_exported: int = 0
    leftovers: int = 0
    pruned: int = 0

    def notice(self, where: str, message: str) -> None:
        _tell(f"notice: {where}: {message}")

    def prompt_notice(self, where: str, message: str) -> None:
        self.prompt_notices += 1
        if self.notice_limit is None or self.prompt_notices <= self.notice_limit:
            self.notice(where, message)

    def bad_row(self, where: str, message: str) -> None:
        self.bad_rows += 1
        _tell(f"error: {where}: {message}")

    def summary(self, entries: Iterable[Entry]) -> str:
        return printable("\n".join([*_statistics(entries), *self.events()]))

    def events(self) -> list[str]:
        unshown = 0 if self.notice_limit is None else self.prompt_notices - self.notice_limit
        kept = "Files no longer listed (--prune deletes them)"
        if self.bad_rows:
            kept = "Files of bad or deleted rows (--prune deletes nothing while a row is bad)"
        counts = {
            "Encoded": self.encoded,
            "Shared with an identical prompt": self.shared,
            "Already up to date": self.up_to_date,
            "Exported": self.exported,
            "Already exported": self.already_exported,
            "Dropped by --min-tokens": self.too_short,
            "Dropped by --max-tokens": self.too_long,
            "Bad rows, left out": self.bad_rows,
            "More notices, in the manifest": unshown,
            kept: self.leftovers,
            "Files pruned": self.pruned,
        }
        return [f"{label}: {count:,}" for label, count in counts.items() if count > 0]


def progress_bar(description: str, total: int | None, unit: str) -> "tqdm[None]":
    """A bar in a terminal. A log gets a line every ten seconds."""
    bar = partial(tqdm, desc=description, total=total, unit=f" {unit}")
    return bar() if sys.stderr.isatty() else bar(delay=10, mininterval=10, bar_format=_LOG_LINE)


def _tell(line: str) -> None:
    line = printable(line).replace("\n", "\\n")
    if sys.stderr.isatty():
        tqdm.write(line, file=sys.stderr)  # above the bar
    else:
        print(line, file=sys.stderr)


def _statistics(entries: Iterable[Entry]) -> Iterator[str]:
    splits: Counter[str] = Counter()
    text_lengths: Counter[int] = Counter()
    glyph_lengths: Counter[int] = Counter()
    for entry in entries:
        splits[entry["split"]] += 1
        text_lengths[entry["tokens"]] += 1
        if entry["glyph_tokens"]:
            glyph_lengths[entry["glyph_tokens"]] += 1
    by_split = ", ".join(f"{count:,} {name}" for name, count in sorted(splits.items()))
    yield f"Prompts: {splits.total():,}" + (f" ({by_split})" if len(splits) > 1 else "")
    if text_lengths:
        yield f"Text tokens: {_describe(text_lengths)}"
    if glyph_lengths:
        yield f"With lettering: {glyph_lengths.total():,}"
        yield f"Glyph tokens: {_describe(glyph_lengths)}"


def _describe(histogram: Counter[int]) -> str:
    lengths = sorted(histogram)
    ranks = list(accumulate(histogram[length] for length in lengths))
    total = sum(length * count for length, count in histogram.items())
    parts = [
        f"{name} {lengths[bisect_left(ranks, ranks[-1] * percent / 100)]}"
        for name, percent in _PERCENTILES.items()
    ]
    return ", ".join([*parts, f"mean {total / ranks[-1]:.1f}", f"total {total:,}"])
