"""The node that makes prompts from a table."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import PureWindowsPath

from comfy_api.latest import io

from ..corpus.errors import SourceError
from ..corpus.ids import readable_name
from ..corpus.sources import (
    SUFFIXES,
    BadRow,
    Event,
    Notice,
    Row,
    SourceOptions,
    read_pasted,
    read_source,
)
from ..corpus.sources.records import QUOTINGS
from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.prompt import printable
from ..text_encoders.prompt.filled import FilledPrompt
from .inputs import CATEGORY
from .user_files import find, fingerprint, folders, list_files

# ComfyUI holds every prompt's conditioning and picture at once.
MAX_ROWS = 10_000
_PASTED = "(pasted text)"
_MESSAGES_SHOWN = 10
# The reader's advice names the command's flags.
_INPUTS_FOR_FLAGS = {
    "with --column": "in `column`",
    "with --id-column": "in `name_column`",
    "with --lettering-column": "in `lettering_column`",
    "pass --quoting": "set `quoting` to",
    "pass --encoding": "save the file as UTF-8",
    "see --encoding": "save the file as UTF-8",
    "pass --no-header": "add one",
    "Pass --format text if each line is one prompt, or --format pipe if the prompt is the last "
    "cell": "Add a header, such as id|prompt, or save it as .txt with one prompt a line",
}


class GlyphPromptsFromTable(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def column(name: str, tooltip: str) -> io.Input:
            return io.String.Input(name, default="", optional=True, advanced=True, tooltip=tooltip)

        return io.Schema(
            node_id="GlyphPromptsFromTable",
            display_name="Glyph Prompts From Table",
            category=CATEGORY,
            description="Makes a prompt and a file name from each row of a spreadsheet, a CSV or "
            "JSON file, or pasted cells.",
            search_aliases=["csv", "excel", "spreadsheet", "prompt list", "mail merge"],
            inputs=[
                io.Combo.Input(
                    "file",
                    options=[_PASTED, *list_files(folders()["input"], SUFFIXES)],
                    optional=True,
                    tooltip="A file in the input folder. Press R to refresh the list.",
                ),
                io.String.Input(
                    "text",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    optional=True,
                    placeholder="text: cells pasted from a spreadsheet, with their header",
                    tooltip="A pasted table or list. It is read when no file is chosen.",
                ),
                io.String.Input(
                    "template",
                    multiline=True,
                    dynamic_prompts=False,
                    default="",
                    optional=True,
                    placeholder='template: A jar labelled "{name}"',
                    tooltip="A name in braces is filled from the column of that name. Leave it "
                    "empty if the table holds whole prompts.",
                ),
                column("column", "The prompt's column, if its name is not a usual one."),
                column("lettering_column", "A column whose text replaces the prompt's quotes."),
                column("name_column", "The column that names the files. By default it is id."),
                io.Combo.Input(
                    "quoting",
                    options=list(QUOTINGS),
                    optional=True,
                    advanced=True,
                    tooltip="Marks around a whole cell: csv removes them, and none keeps them.",
                ),
            ],
            outputs=[
                io.String.Output(
                    display_name="prompts",
                    is_output_list=True,
                    tooltip="For Glyph Text Encode (Batch), or any node that takes a prompt.",
                ),
                io.String.Output(
                    display_name="names",
                    is_output_list=True,
                    tooltip="A safe and distinct name for each, for filename_prefix.",
                ),
                io.String.Output(display_name="report", tooltip="The row count and any notices."),
            ],
        )

    @classmethod
    def validate_inputs(cls, file: str | None = _PASTED) -> bool | str:
        """Replaces the check against the list, which may lack the file. A linked input is None."""
        try:
            return file in (None, "", _PASTED) or bool(find(str(file)))
        except GlyphEncoderError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, file: str | None = _PASTED, **_: object) -> object:
        return "" if file in ("", _PASTED) else fingerprint(file)

    @classmethod
    def execute(
        cls,
        file: str = _PASTED,
        text: str = "",
        template: str = "",
        column: str = "",
        lettering_column: str = "",
        name_column: str = "",
        quoting: str = "auto",
    ) -> io.NodeOutput:
        try:
            options = SourceOptions(
                column=column.strip() or None,
                id_column=name_column.strip() or None,
                quoting=quoting,
                template=template.strip() or None,
                lettering_column=lettering_column.strip() or None,
            )
            is_pasted = file in ("", _PASTED)
            events = read_pasted(text, options) if is_pasted else read_source(find(file), options)
            rows, messages = _collect(events)
        except SourceError as error:
            raise SourceError(_in_node_terms(str(error))) from None
        report = _in_node_terms("\n".join([f"Prompts: {len(rows):,}", *messages]))
        if messages:
            logging.warning("Glyph Prompts From Table: %s", printable(report))
        prompts = [FilledPrompt.whole(row.prompt) for row in rows]
        return io.NodeOutput(prompts, _names(rows), report)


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
        raise SourceError("\n".join(["Repair or delete these rows.", *faults]))
    if not rows:
        raise SourceError("There are no prompts. Choose a file, or paste a table into `text`.")
    unshown = len(notices) - _MESSAGES_SHOWN
    return rows, notices[:_MESSAGES_SHOWN] + [f"More notices: {unshown:,}"] * (unshown > 0)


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
