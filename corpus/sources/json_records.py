"""JSON Lines, a JSON array, and the objects in them and in sidecars."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from ..errors import SourceError
from .columns import find_columns, fold, header_score
from .records import BadRow, Event, Row, SourceOptions, at_line
from .text_files import MAX_LINE_CHARACTERS, TextFile, is_blank

SAMPLE_RECORDS = 100

_CHUNK_CHARACTERS = 1 << 16
_MAX_DEPTH = 8
_BETWEEN_VALUES = re.compile(r"[\s,]*")
# What editing by hand or pasting from a chat leaves: a last comma, a comment, a code fence.
_STRING_OR_DEBRIS = re.compile(r'("(?:[^"\\]+|\\.)*"?)|,(?=\s*[}\]])|(?://|```).*')
# Not strict: people leave real tabs and line breaks inside strings.
_DECODER = json.JSONDecoder(strict=False)

Parsed = tuple[str, Any] | BadRow  # where a value is, and the value


class Fields:
    """Which fields hold the prompt and its companions, decided once for a whole source."""

    def __init__(self, sample: list[Parsed], options: SourceOptions, where: str) -> None:
        objects = [p[1] for p in sample if isinstance(p, tuple) and isinstance(p[1], dict)]
        names = list({_key(name): name for value in objects for name in _flatten(value)}.values())
        self._keys: dict[str, str] = {}
        if not names:
            return
        if not options.column and not header_score(names, None):
            # Such as {"meta": {"caption": ...}}.
            nested = [name for name in names if header_score([name.rpartition(".")[2]], None)]
            options = replace(options, column=nested[0] if len(nested) == 1 else None)
        columns = vars(find_columns(names, options, where))
        self._keys = {role: _key(names[at]) for role, at in columns.items() if at is not None}

    def read(self, where: str, value: Any) -> Row | BadRow:
        if isinstance(value, str):
            return Row(where, value)
        if not isinstance(value, dict):
            return BadRow(where, "Expected a JSON object with a prompt in it.")
        fields = {_key(name): field for name, field in _flatten(value).items()}
        given = {role: fields.get(key) for role, key in self._keys.items()}
        prompt = given.get("prompt")
        if not isinstance(prompt, str):
            problem = "is missing" if prompt is None else "is not a string"
            return BadRow(where, f"The field {self._keys.get('prompt', 'prompt')!r} {problem}.")
        return Row(
            where,
            prompt,
            id=_as_text(given.get("id")),
            label=_as_text(given.get("label")),
            media=_as_text(given.get("media")),
            split=_as_text(given.get("split")),
        )


def read_json(file: TextFile, options: SourceOptions) -> Iterator[Event]:
    parse = _parse_document if _is_one_document(file) else _parse_lines
    fields = Fields(list(islice(parse(file), SAMPLE_RECORDS)), options, file.path.name)
    for parsed in parse(file):
        yield parsed if isinstance(parsed, BadRow) else fields.read(*parsed)


def parse_json(where: str, text: str) -> Parsed:
    with suppress(ValueError, RecursionError):
        return where, _DECODER.decode(text)
    try:
        return where, _DECODER.decode(_STRING_OR_DEBRIS.sub(r"\1", text))
    except (ValueError, RecursionError) as error:
        return BadRow(where, f"This is not valid JSON: {getattr(error, 'msg', error)}.")


def _is_one_document(file: TextFile) -> bool:
    """An array, or objects that were printed over several lines each."""
    with file.open() as stream:
        start = stream.read(_CHUNK_CHARACTERS).lstrip()
    return re.match(r'\[\s*[{"\]]|\{[ \t]*\n', start) is not None


def _parse_lines(file: TextFile) -> Iterator[Parsed]:
    for number, line in file.lines():
        if not is_blank(line) and not line.lstrip().startswith(("//", "#")):
            yield parse_json(at_line(file.path, number), line.strip().removesuffix(","))


def _parse_document(file: TextFile) -> Iterator[Parsed]:
    """One value at a time, since an array may be larger than memory."""
    with file.open() as stream:
        text = stream.read(_CHUNK_CHARACTERS)
        is_array = text.lstrip().startswith("[")
        text = text.replace("[", " ", 1) if is_array else text
        number = 1
        while True:
            gap = _BETWEEN_VALUES.match(text)
            start = gap.end() if gap else 0
            number += text.count("\n", 0, start)
            text = text[start:]
            if is_array and text.startswith("]"):
                return
            try:
                value, end = _DECODER.raw_decode(text)
            except (ValueError, RecursionError) as error:
                is_too_long = len(text) > MAX_LINE_CHARACTERS
                if not is_too_long and (more := stream.read(max(len(text), _CHUNK_CHARACTERS))):
                    text += more
                    continue
                if not text and not is_array:
                    return
                raise SourceError(
                    f"{at_line(file.path, number)}: The JSON breaks off in the value that starts "
                    f"here ({getattr(error, 'msg', error)}). Repair it and run again."
                ) from None
            yield at_line(file.path, number), value
            number += text.count("\n", 0, end)
            text = text[end:]


def _flatten(value: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Name nested fields by their paths: `meta.caption`, `captions.0`."""
    fields = {}
    for name, field in value.items():
        if isinstance(field, list):
            field = {str(place): item for place, item in enumerate(field[:SAMPLE_RECORDS])}
        if isinstance(field, dict) and prefix.count(".") < _MAX_DEPTH:
            fields.update(_flatten(field, f"{prefix}{name}."))
        else:
            fields[prefix + name] = field
    return fields


def _key(name: str) -> str:
    return ".".join(map(fold, name.split(".")))


def _as_text(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None
