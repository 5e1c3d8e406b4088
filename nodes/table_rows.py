"""A table's rows as the prompts, names and report of Glyph Prompts From Table."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from ..corpus.errors import SourceError
from ..corpus.ids import readable_name
from ..corpus.sources import BadRow, Event, Notice, Row, SourceOptions, read_pasted, read_source
from ..text_encoders.prompt import printable
from ..text_encoders.prompt.filled import FilledPrompt
from ..text_encoders.prompt.quotes import lettering_in, read_quotes
from ..text_encoders.prompt.text import clean

# ComfyUI holds every prompt's conditioning and picture at once.
MAX_ROWS = 10_000
_MESSAGES_SHOWN = 10
# The reader's advice names the command's flags.
_INPUTS_FOR_FLAGS = {
    "with --column": "in `column`",
    "with --id-column": "in `name_column`",
    "with --lettering-column": "in `lettering_column`",
    "pass --quoting": "set `quoting` to",
    "with --encoding": "in `encoding`",
    "with --sheet": "in `sheet`",
    "pass --no-header": "add one",
    "Pass --format text if each line is one prompt, or --format pipe if the prompt is the last "
    "cell": "Add a header, such as id|prompt, or save it as .txt with one prompt a line",
}


def read_rows(source: Path | str, **inputs: Any) -> tuple[list[str], list[str], str, list[str]]:
    """`source` is a file or pasted text, and `inputs` are `SourceOptions`, blank where unset."""
    try:
        options = SourceOptions(
            **{name: text.strip() for name, text in inputs.items() if text.strip()}
        )
        events = (
            read_source(source, options)
            if isinstance(source, Path)
            else read_pasted(source, options)
        )
        rows, notices = _collect(events)
    except SourceError as error:
        raise SourceError(_in_node_terms(str(error))) from None
    report = _in_node_terms("\n".join([f"Prompts: {len(rows):,}", *notices]))
    if notices:
        logging.warning("Glyph Prompts From Table: %s", printable(report))
    prompts = [row.prompt for row in rows]
    return prompts, _names(rows), report, [_lettering(prompt) for prompt in prompts]


def _lettering(prompt: str) -> str:
    """What would be lost if a node made a plain string of the prompt."""
    if not isinstance(prompt, FilledPrompt):
        return ""
    found = prompt.lettering(lambda text: lettering_in(read_quotes(clean(text)).quotes))
    return found if isinstance(found, str) else "\n".join(found or ())


def _collect(events: Iterable[Event]) -> tuple[list[Row], list[str]]:
    """A bad row stops the run: it costs less to repair than to find a picture missing."""
    rows: list[Row] = []
    notices, faults = [], []
    for event in events:
        if isinstance(event, Notice):
            notices.append(f"{event.where}: {event.message}")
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
    notices[:0] = _repeated_ids(rows)
    unshown = len(notices) - _MESSAGES_SHOWN
    return rows, notices[:_MESSAGES_SHOWN] + [f"More notices: {unshown:,}"] * (unshown > 0)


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


def _names(rows: list[Row]) -> list[str]:
    names = []
    uses: Counter[str] = Counter()  # in lower case, as Windows compares them
    for row in rows:
        stem = row.media and PureWindowsPath(row.media).stem
        telling = (row.id, stem, " ".join(row.values.values()).strip(), row.lettering, row.prompt)
        name = first = readable_name(next(filter(None, telling)))
        while uses[name.lower()]:
            uses[first.lower()] += 1
            name = f"{first}-{uses[first.lower()]}"
        uses[name.lower()] += 1
        names.append(name)
    return names


def _in_node_terms(message: str) -> str:
    for flag, advice in _INPUTS_FOR_FLAGS.items():
        message = message.replace(flag, advice)
    return message
