"""Rows from records with named fields: those of a JSON file, of sidecars and of Parquet."""

import datetime
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from .columns import find_columns, fold, header_score, is_control, refuse_control
from .json_shapes import Shapes, flatten
from .json_values import Value, json_values
from .records import BadRow, Event, Notice, Row, SourceOptions
from .text_files import TextFile

SAMPLE_RECORDS = 100


class Fields:
    """Which fields hold the prompt and its companions, decided once for a whole source."""

    def __init__(self, sample: Iterable[object], options: SourceOptions, where: str) -> None:
        values = (value.content for value in sample if isinstance(value, Value))
        objects = [value for value in islice(values, SAMPLE_RECORDS) if isinstance(value, dict)]
        # Records may spell a name differently, but `Price` beside `Price %` is two names.
        counts = (Counter(map(_folded, flatten(value))) for value in objects)
        self._exact = {key for each in counts for key, count in each.items() if count > 1}
        spellings = {self._key(name): name for value in objects for name in flatten(value)}
        names = list(spellings.values())
        if not names:
            names = [options.column or "prompt"]
        elif not options.column and not header_score(names, options):
            # Such as {"meta": {"caption": ...}}.
            nested = [name for name in names if header_score([name.rpartition(".")[2]], options)]
            options = replace(options, column=nested[0] if len(nested) == 1 else None)
        self._keys = list(map(self._key, names))
        self._columns = replace(find_columns(names, options, where), controls=())

    def read(self, value: Value) -> Row | BadRow:
        where, record, _ = value
        prompt_key = self._keys[self._columns.prompt]
        if not isinstance(record, str | dict):
            return BadRow(where, "Expected a JSON object with a prompt in it.")
        flat = flatten(record) if isinstance(record, dict) else {prompt_key: record}
        fields = {self._key(name): field for name, field in flat.items()}
        # A control image may first be named long after the sample.
        if control := next((v for name, v in flat.items() if v and is_control(name)), None):
            return refuse_control(where, as_text(control) or "embedded")
        prompt = fields.get(prompt_key)
        if not self._columns.fields and not isinstance(prompt, str):
            problem = "is missing" if prompt is None else "is not a string"
            return BadRow(where, f"The field {prompt_key!r} {problem}.")
        return self._columns.row(where, lambda place: as_text(fields.get(self._keys[place])))

    def _key(self, name: str) -> str:
        folded = _folded(name)
        return name if folded in self._exact else folded


def read_json(file: TextFile, options: SourceOptions) -> Iterator[Event]:
    is_whole_file = len(list(islice(json_values(file), 2))) == 1

    def records() -> Iterator[Value | BadRow | Notice]:
        shapes = Shapes(options, is_whole_file=is_whole_file)
        for value in json_values(file):
            yield from [value] if isinstance(value, BadRow) else shapes.records(value)

    fields = Fields(records(), options, file.path.name)
    for record in records():
        yield fields.read(record) if isinstance(record, Value) else record


def as_text(value: Any) -> str | None:
    """A typed cell as a spreadsheet shows it without a format."""
    if isinstance(value, float):
        whole = value.is_integer()
        value = int(value) if whole else None if math.isnan(value) else f"{value:.15g}"
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    elif isinstance(value, bytes):  # a picture, in Parquet
        return None
    return None if value is None else str(value).strip() or None


def _folded(name: str) -> str:
    return ".".join(map(fold, name.split(".")))
