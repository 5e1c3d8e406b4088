"""Find JSON and HTML attributes, whose quotation marks are syntax.

The JSON that people paste is often not valid, so this reads on past trailing commas, comments,
Python's or a word processor's marks, inner marks without a backslash, a missing end, and
lines that were copied without their braces.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

_KEYS_KEPT = 4  # of the path to a value, so that deep nesting costs no more than flat

_OBJECT_START = r"""\{\s*["'“][^"'“”\n{}]{1,80}["'”]\s*[:：]"""
_KEY = r'["“](?P<key>[^"“”\n{}]{1,80})["”] ?: *'
_BARE_VALUE = (
    r'(?:(?P<opener>[{\[])|(?:["“](?P<text>(?:(?!["”] ?:).)*?)(?<!\\)["”]'
    r"|-?\d+(?:\.\d+)?|true|false|null)(?=[ \t]*(?:,|\.?$)))"
)
_MEMBER = re.compile(rf"\s*(?:,\s*)?{_KEY}{_BARE_VALUE}", re.MULTILINE)
# A menu has "Tea": "$2" too. JSON's keys are in lower case, or else its lines end in a comma.
_FIRST_MEMBER = (
    r'(?:^[ \t]{0,40}|(?<=[.,:;] )(?=.[a-z]))(?=["“](?:[^A-Z]|.{1,400},[ \t]*$))'
    rf"{_KEY}{_BARE_VALUE}"
)
_START = re.compile(rf"{_OBJECT_START}|{_FIRST_MEMBER}", re.MULTILINE)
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
    while start := _START.search(prompt, done):
        read = _members if start["key"] else _object
        stretches += [*_attributes(prompt, done, start.start()), read(prompt, start.start())]
        done = stretches[-1].end
    return [*stretches, *_attributes(prompt, done, len(prompt))]


def masked(prompt: str, stretches: list[Stretch]) -> str:
    """The prompt with a plain word of the same length in place of each stretch."""
    pieces, done = [], 0
    for start, end, _ in stretches:
        pieces += [prompt[done:start], "x" * (end - start)]
        done = end
    return "".join([*pieces, prompt[done:]])


def _members(prompt: str, start: int) -> Stretch:
    """An object without its braces, which ends where prose goes on."""
    values: list[Value] = []
    end, kind = start, ""
    while member := _MEMBER.match(prompt, end):
        end, keys = member.end(), (member["key"],)
        if member["opener"]:
            _, end, inner = _object(prompt, member.start("opener"), keys)
            values += inner
        elif member["text"] is not None:
            values.append(Value(_ESCAPE.sub(_unescaped, member["text"]), keys, kind))
            kind = values[-1].text if keys == ("type",) else kind
    return Stretch(start, end, values)


def _object(prompt: str, start: int, path: tuple[str, ...] = ()) -> Stretch:
    values: list[Value] = []
    opened: list[tuple[tuple[str, ...], str]] = []  # the path and kind of each object or array
    kind = ""  # of the next value, as `path` is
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
