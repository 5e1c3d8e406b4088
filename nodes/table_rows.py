"""A table's rows as the outputs and the panel of Glyph Prompts From Table."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from ..corpus.errors import SourceError
from ..corpus.ids import distinct, readable_name
from ..corpus.sources import BadRow, Event, Notice, Row, SourceOptions, read_pasted, read_source
from ..text_encoders.prompt import printable
from ..text_encoders.prompt.filled import FilledPrompt
from ..text_encoders.prompt.quotes import lettering_in, read_quotes
from ..text_encoders.prompt.text import clean

# ComfyUI holds every prompt's conditioning and image at once.
MAX_ROWS = 10_000
_MESSAGES_SHOWN = 10
_PROMPTS_SHOWN, _CHARACTERS_SHOWN = 3, 300
_PASTED_UNUSED = (
    "The pasted text is not used while a file is chosen. To use it, set `file` to (pasted text)."
)
# The reader's advice names the command's flags.
_INPUTS_FOR_FLAGS = {
    "with --column": "in `column`",
    "with --id-column": "in `name_column`",
    "with --lettering-column": "in `lettering_column`",
    "pass --quoting": "set `quoting` to",
    "with --encoding": "in `encoding`",
    "with --region": "in `region`",
    "with --sheet": "in `sheet`",
    "pass --no-header": "add one",
    "Pass --format text if each line is one prompt, or --format pipe if the prompt is the last "
    "cell": "Add a header, such as id|prompt, or save it as .txt with one prompt a line",
}


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    notices: list[str]

    def outputs(self) -> tuple[list[str], list[str], str, list[str]]:
        lines = [f"Prompts: {len(self.rows):,}", *self.notices]
        if self.notices:
            logged = "\n".join(line[:_CHARACTERS_SHOWN] for line in lines[: _MESSAGES_SHOWN + 1])
            logging.warning("Glyph Prompts From Table: %s", printable(logged))
        prompts = [row.prompt for row in self.rows]
        names = distinct(map(_name, self.rows))
        return prompts, names, "\n".join(lines), [_lettering(prompt) for prompt in prompts]

    def panel(self) -> dict[str, Any]:
        first = [row.prompt for row in self.rows[:_PROMPTS_SHOWN]]
        shown = [text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN) for text in first]
        return {"count": len(self.rows), "prompts": shown, "notices": self.notices}


def read_table(file: Path | None, text: str, inputs: Mapping[str, str]) -> Table:
    """`inputs` are `SourceOptions`, blank where unset."""
    try:
        given: dict[str, Any] = {key: each.strip() for key, each in inputs.items() if each.strip()}
        options = SourceOptions(**given)
        events = read_source(file, options) if file else read_pasted(text, options)
        if file and text.strip():
            events = chain([Notice(file.name, _PASTED_UNUSED)], events)
        return _collect(events)
    except SourceError as error:
        error.args = (_in_node_terms(str(error)),)
        raise


def _lettering(prompt: str) -> str:
    """What would be lost if a node made a plain string of the prompt."""
    if not isinstance(prompt, FilledPrompt):
        return ""
    found = prompt.lettering(lambda text: lettering_in(read_quotes(clean(text)).quotes))
    return found if isinstance(found, str) else "\n".join(found or ())


def _collect(events: Iterable[Event]) -> Table:
    """A bad row stops the run: it costs less to repair than to find an image missing."""
    rows: list[Row] = []
    notices, faults = [], []
    for event in events:
        if isinstance(event, Notice):
            notices.append(event)
        elif isinstance(event, BadRow):
            faults.append(f"{event.where}: {event.message}")
        else:
            rows.append(event)
        if len(faults) >= _MESSAGES_SHOWN:
            break
        if len(rows) > MAX_ROWS:
            raise SourceError(f"The table has over {MAX_ROWS:,} prompts. Split it.")
    if faults:
        raise SourceError("\n".join(["These rows cannot be used.", *faults]))
    if not rows:
        raise SourceError("There are no prompts. Choose a file, or paste a table into `text`.")
    return Table(rows, [*_repeated_ids(rows), *map(_in_node_terms, _grouped(notices))])


def _grouped(notices: list[Notice]) -> Iterator[str]:
    """One line for the rows that have the same notice: `a.csv, line 2, 5, 9: ...`."""
    numbers = defaultdict(list)
    for notice in notices:
        place = re.sub(r"(, (?:line|row) )\d+$", r"\1", notice.where)
        numbers[place, notice.message].append(notice.where[len(place) :])
    for (place, message), found in numbers.items():
        yield f"{place}{', '.join(filter(None, found))}: {message}"


def _repeated_ids(rows: list[Row]) -> list[str]:
    places = defaultdict(list)
    for row in rows:
        if row.id:
            places[row.id].append(row.where)
    repeats = [f"{id_!r} ({at[0]}, and {at[1]})" for id_, at in places.items() if len(at) > 1]
    if not repeats:
        return []
    more = f" and {len(repeats) - _MESSAGES_SHOWN:,} more" * (len(repeats) > _MESSAGES_SHOWN)
    return [
        f"Repeated ids, whose names got a number: {', '.join(repeats[:_MESSAGES_SHOWN])}{more}."
    ]


def _name(row: Row) -> str:
    if own := row.id or (row.media and PureWindowsPath(row.media).stem):
        return readable_name(own)
    parts = dict.fromkeys(filter(None, [*row.values.values(), row.lettering]))
    return readable_name(*parts or [row.prompt])


def _in_node_terms(message: str) -> str:
    for flag, advice in _INPUTS_FOR_FLAGS.items():
        message = message.replace(flag, advice)
    return message
