"""What every reader's rows go through: checks of their text, and the user's template."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...text_encoders.errors import PromptError
from ...text_encoders.prompt.filled import FilledPrompt, PromptTemplate
from .records import BadRow, Event, Notice, Row, SourceOptions, compose_accents, is_damaged

_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1f\xa0]")


def finish(events: Iterable[Event], options: SourceOptions) -> Iterator[Event]:
    template = PromptTemplate(options.template) if options.template else None
    for event in events:
        if not isinstance(event, Row):
            yield event
            continue
        try:
            yield from _finish(event, event.template or template)
        except PromptError as error:
            yield BadRow(event.where, str(error))


def _finish(row: Row, template: PromptTemplate | None) -> Iterator[Event]:
    texts = (row.prompt, row.id, row.label, row.media, row.split, row.lettering)
    if any(is_damaged(text or "") for text in (*texts, *row.values.values())):
        message = "Some letters cannot be read. Name the file's encoding with --encoding."
        yield BadRow(row.where, message)
        return

    prompt, values = _tidy(row.prompt), {name: _tidy(text) for name, text in row.values.items()}
    inner = [name for name in template.fields if name not in values] if template else []
    values |= dict.fromkeys(inner, prompt)
    if not prompt and not any(values.values()):
        yield BadRow(row.where, "The prompt is empty.")
        return
    if blank := [f"{{{name}}}" for name, text in values.items() if not text]:
        yield Notice(row.where, f"There is nothing to put in for {', '.join(blank)}.")
    if template:
        values = {name: values[name] for name in template.fields}
        prompt = template.fill(values, next(iter(inner), None), row.lettering)
    elif row.lettering:
        prompt = FilledPrompt.whole(prompt, row.lettering)
    if found := _INVISIBLE.search(prompt):
        kind = "no-break spaces" if found[0] == "\xa0" else "control characters"
        yield Notice(row.where, f"The prompt has {kind}, which were kept as they are.")
    row_id, label = (text and compose_accents(text) for text in (row.id, row.label))
    yield replace(row, prompt=prompt, id=row_id, label=label, values=values)


def _tidy(text: str) -> str:
    # Exports of fixed width pad with NULs.
    return compose_accents(text.strip().rstrip("\0").rstrip())
