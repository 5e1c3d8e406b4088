"""The values of a JSON file, one at a time: its lines, or the items of its arrays."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import SourceError
from .records import BadRow, at_line
from .text_files import MAX_LINE_CHARACTERS, TextFile, is_blank

_CHUNK_CHARACTERS = 1 << 16
# What editing by hand or pasting from a chat leaves: a last comma, a comment, a code fence.
_STRING_OR_DEBRIS = re.compile(r'("(?:[^"\\]+|\\.)*"?)|,(?=\s*[}\]])|(?://|```).*')
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?://|```).*)*")
# Prompts begin with brackets too: `[fox:cat:0.5]`, `["OPEN"] on a door`, `{red|blue} car`.
_JSON_START = re.compile(r'\{\s*"|\[\s*(?:\{\s*"|"(?:[^"\\]|\\.)*"\s*(?:,|\][ \t]*(?:[\n\[,]|$)))')
_WORDS = re.compile(r",?[ \t]*\w")


class RepeatingObject(dict[str, Any]):
    """An object that gave a name twice, of which JSON keeps the last."""

    repeated: list[str]


class Value(NamedTuple):
    where: str
    content: Any
    is_item: bool = False  # of an array


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = dict(pairs)
    if len(plain) == len(pairs):
        return plain
    repeating = RepeatingObject(plain)
    repeating.repeated = [name for name, uses in Counter(n for n, _ in pairs).items() if uses > 1]
    return repeating


# Not strict: people leave real tabs and line breaks inside strings.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object_of)


def looks_like_json(file: TextFile) -> bool:
    opening = _opening(file)
    with suppress(ValueError, RecursionError):
        if _WORDS.match(opening, _DECODER.raw_decode(opening)[1]):
            return False
    return _JSON_START.match(opening) is not None


def json_values(file: TextFile) -> Iterator[Value | BadRow]:
    opening = _opening(file)
    first, _, rest = opening.partition("\n")
    is_array = re.match(r'\[\s*[{"\[\]/]', opening)
    # An object that goes on in the next line, unless that line is the next object.
    runs_on = re.search(r"[{\[]$", first.rstrip()) or re.match(r'\s*"[^"\n]*"\s*:', rest)
    return _of_document(file) if is_array or runs_on else _of_lines(file)


def parse_json(where: str, text: str) -> Value | BadRow:
    with suppress(ValueError, RecursionError):
        return Value(where, _DECODER.decode(text))
    try:
        return Value(where, _DECODER.decode(_STRING_OR_DEBRIS.sub(r"\1", text)))
    except (ValueError, RecursionError) as error:
        return BadRow(where, f"This is not valid JSON: {getattr(error, 'msg', error)}.")


def _opening(file: TextFile) -> str:
    with file.open() as stream:
        text = stream.read(_CHUNK_CHARACTERS)
    return text[_gap_end(text, 0) :]


def _gap_end(text: str, start: int) -> int:
    return gap.end() if (gap := _BETWEEN_VALUES.match(text, start)) else start


def _of_lines(file: TextFile) -> Iterator[Value | BadRow]:
    for number, line in file.lines():
        if not is_blank(line) and not line.lstrip().startswith(("//", "#")):
            yield parse_json(at_line(file.path, number), line.strip().removesuffix(","))


def _of_document(file: TextFile) -> Iterator[Value]:
    """An array may be larger than memory, so only its items are parsed whole."""
    with file.open() as stream:
        text, at, number, in_array = "", 0, 1, False
        while True:
            start = _gap_end(text, at)
            line = number + text.count("\n", at, start)
            where = at_line(file.path, line)
            if text.startswith("]" if in_array else "[", start):
                at, number, in_array = start + 1, line, not in_array
                continue
            if text.startswith("]", start):
                raise SourceError(
                    f"{where}: This ] closes no array. Repair the JSON and run again."
                )
            try:
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                waiting = len(text) - at
                if waiting > MAX_LINE_CHARACTERS:
                    raise SourceError(
                        f"{where}: The JSON value that starts here is broken, or longer than "
                        f"{MAX_LINE_CHARACTERS:,} characters. Save it as JSON Lines or an array."
                    ) from None
                if more := stream.read(max(waiting, _CHUNK_CHARACTERS)):
                    text, at = text[at:] + more, 0
                    continue
                if start == len(text) and not in_array:
                    return
                raise SourceError(
                    f"{where}: The JSON breaks off in the value that starts here "
                    f"({getattr(error, 'msg', error)}). Repair it and run again."
                ) from None
            yield Value(where, value, in_array)
            at, number = end, line + text.count("\n", start, end)
