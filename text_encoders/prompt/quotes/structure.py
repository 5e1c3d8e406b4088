"""Find JSON and HTML attributes, whose quotation marks are syntax.

The JSON that people paste is often not valid, so this reads on past trailing commas, comments,
Python's or a word processor's marks, inner marks without a backslash, and a missing end.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_KEYS_KEPT = 4  # of the path to a value, so that deep nesting costs no more than flat

_OBJECT_START = re.compile(r"""\{\s*["'“][^"'“”\n{}]{1,80}["'”]\s*[:：]""")
# A mark ends a string only where JSON could go on from there.
_AFTER_STRING = (
    r"""\s*(?:[:：}\]]|[,，]\s*(?:["'“{}\[\]/\d-]|true\b|false\b|null\b|\Z)|//|\Z)|[ \t]*\n"""
)
_STRING = "|".join(
    rf"{opener}((?:[^{closer}\\]|\\.|{closer}(?!{_AFTER_STRING}))*)(?:{closer}|\\?\Z)"
    for opener, closer in ('""', "''", "“”")
)
_TOKEN = re.compile(rf"{_STRING}|//[^\n]*|\w[\w']*|[{{}}\[\]]", re.DOTALL)
_COLON = re.compile(r"\s*[:：]")
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/nrt]|\\'""")

_TAG = re.compile(r"<[A-Za-z][\w:-]{0,40}\s[^<>]*>")
_ATTRIBUTE = re.compile(r"""(?<=[\w ]=) ?("[^"]*"|'[^']*'|“[^“”]*”)""")


class Value(NamedTuple):
    text: str
    keys: tuple[str, ...]
    """The path to a JSON string, innermost last. An HTML attribute has none."""
    kind: str = ""
    """The `type` of its object, as in {"type": "text", "content": "OPEN"}."""


class Stretch(NamedTuple):
    start: int
    end: int
    values: list[Value]


def find_structure(prompt: str) -> list[Stretch]:
    """In reading order, and never overlapping."""
    stretches, done = [], 0
    while start := _OBJECT_START.search(prompt, done):
        stretches += [*_attributes(prompt, done, start.start()), _object(prompt, start.start())]
        done = stretches[-1].end
    return [*stretches, *_attributes(prompt, done, len(prompt))]


def masked(prompt: str, stretches: list[Stretch]) -> str:
    """The prompt with a plain word of the same length in place of each stretch."""
    pieces, done = [], 0
    for start, end, _ in stretches:
        pieces += [prompt[done:start], "x" * (end - start)]
        done = end
    return "".join([*pieces, prompt[done:]])


def _object(prompt: str, start: int) -> Stretch:
    values: list[Value] = []
    opened: list[tuple[tuple[str, ...], str]] = []  # the path and kind of each object or array
    path, kind = tuple[str, ...](), ""  # of the next value
    for token in _TOKEN.finditer(prompt, start):
        if token.lastindex:
            text = _ESCAPE.sub(_unescaped, token[token.lastindex])
            if _COLON.match(prompt, token.end()):
                path = (*opened[-1][0], text)[-_KEYS_KEPT:]
            else:
                values.append(Value(text, path, kind))
                kind = text if path[-1:] == ("type",) else kind
        elif token[0] in ("{", "["):
            opened.append((path, kind))
            kind = "" if token[0] == "{" else kind
        elif token[0] in ("}", "]"):
            path, kind = opened.pop()
            if not opened:
                return Stretch(start, token.end(), values)
    return Stretch(start, len(prompt), values)


def _unescaped(escape: re.Match[str]) -> str:
    with contextlib.suppress(ValueError):  # JSON has no \', and half an emoji cannot be encoded
        return str(json.loads(f'"{escape[0]}"').encode().decode())
    return escape[0].replace("\\'", "'")


def _attributes(prompt: str, start: int, end: int) -> Iterator[Stretch]:
    for tag in _TAG.finditer(prompt, start, end):
        for value in _ATTRIBUTE.finditer(prompt, *tag.span()):
            yield Stretch(*value.span(1), [Value(value[1][1:-1], ())])
