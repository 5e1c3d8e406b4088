"""LongCat's way with lettering: quoted text is tokenized one character at a time."""

import re

_INSIDE_A_WORD = re.compile(r"(?<![a-zA-Z])([a-zA-Z]+)'([a-zA-Z]+)")
_QUOTED = re.compile("'[^']*'|\"[^\"]*\"|‘[^‘’]*’|“[^“”]*”")


def parts_of(prompt: str) -> list[str]:
    """The prompt, cut into the texts that are each tokenized alone."""
    parts, done = [], 0
    for quote in _QUOTED.finditer(_INSIDE_A_WORD.sub(r"\1_\2", prompt)):
        parts += [prompt[done : quote.start()], *prompt[quote.start() : quote.end()]]
        done = quote.end()
    return [*parts, prompt[done:]]
