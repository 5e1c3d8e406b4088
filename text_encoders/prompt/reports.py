"""Show what a prompt sends to each encoder, to people and to programs."""

from typing import Any

from .choices import name_of
from .notices import coded
from .tokens import Tokens

_PROMPTS_SHOWN = 10


def report_data(tokens: Tokens) -> dict[str, Any]:
    """The report as JSON values. `qwen_tokens` counts after the crop, as the maker's limit does."""
    return {
        "target": tokens.target.name,
        "rules": tokens.rules,
        "reads_lettering": tokens.target.reads_lettering,
        "lettering": list(tokens.lettering),
        "glyph_text": tokens.glyph_text,
        "qwen_tokens": tokens.qwen_count,
        "qwen_limit": tokens.target.qwen_limit,
        "crop": tokens.crop,
        "byt5_tokens": len(tokens.byt5_ids or ()),
        "byt5_limit": tokens.target.byt5_limit,
        "notices": list(tokens.notices),
        "quotes": [
            {"text": text, "left_out": reason and reason.name.lower()}
            for text, reason in tokens.quotes
        ],
    }


def page_data(tokens: Tokens) -> dict[str, Any]:
    """The same for the page, which words the notices in its language and applies clicks."""
    return {
        **report_data(tokens),
        "coded_notices": [coded(each) for each in tokens.notices],
        "as_read": [
            {"name": name_of(text), "left_out": reason and reason.name.lower(), **near._asdict()}
            for (text, reason), near in zip(tokens.quotes_as_read, tokens.neighbours, strict=True)
        ],
    }


class Readings:
    """What the page shows of many prompts: the first few, and some more that have notices."""

    def __init__(self) -> None:
        self._shown: list[dict[str, Any]] = []
        self._count = self._unshown_notices = 0

    def add(self, tokens: Tokens) -> None:
        self._count += 1
        if len(self._shown) < _PROMPTS_SHOWN * (3 if tokens.notices else 1):
            self._shown.append({"number": self._count, **page_data(tokens)})
        else:
            self._unshown_notices += len(tokens.notices)

    def data(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "readings": list(self._shown),
            "unshown_notices": self._unshown_notices,
        }


def report(tokens: Tokens) -> str:
    target = tokens.target
    lines = [f"Target: {target.name} ({tokens.rules} rules)", *_lettering_lines(tokens)]
    lines += left_out_lines(tokens)
    limit = f" (maker's limit {target.qwen_limit:,})" if target.qwen_limit else ""
    count = f"{tokens.qwen_count:,}{limit}"
    lines.append(f"Qwen tokens: {count}, after {tokens.crop:,} of the template")
    if tokens.byt5_ids is not None:
        lines.append(f"ByT5 tokens: {len(tokens.byt5_ids):,} (maker's limit {target.byt5_limit})")
    return "\n".join([*lines, *(f"Notice: {notice}" for notice in tokens.notices)])


def left_out_lines(tokens: Tokens) -> list[str]:
    return [f"Left out ({reason.value}): {text}" for text, reason in tokens.quotes if reason]


def _lettering_lines(tokens: Tokens) -> list[str]:
    if not tokens.target.reads_lettering:
        return [f"Lettering: none, since {tokens.target.title} has no ByT5 input"]
    if not tokens.lettering:
        return ["Lettering: none"]
    return [
        "Lettering:",
        *(f"  {number}. {entry}" for number, entry in enumerate(tokens.lettering, 1)),
        f"ByT5 input: {tokens.glyph_text or 'none'}",
    ]
