"""The node that makes prompts from a table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..corpus.formats import QUOTINGS, SUFFIXES
from ..text_encoders.errors import GlyphEncoderError
from .inputs import CATEGORY
from .user_files import UserFileError, change_mark, find, folders, list_files
from .watch import Watch

if TYPE_CHECKING:
    from .table_rows import Table

_PASTED = "(pasted text)"
_OPTIONS = ("template", "column", "lettering_column", "quoting", "sheet", "encoding", "region")
_read = Watch(change_mark)


class GlyphPromptsFromTable(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def advanced(name: str, tooltip: str) -> io.Input:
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
                    tooltip="A file in the input folder. Upload one with the button, or drop it "
                    "on the node.",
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
                advanced("column", "The column with the prompts, if it is not found by its name."),
                advanced(
                    "lettering_column", "A column with the lettering, in place of the quotes."
                ),
                advanced("name_column", "The column that names the files. By default it is id."),
                io.Combo.Input(
                    "quoting",
                    options=list(QUOTINGS),
                    optional=True,
                    advanced=True,
                    tooltip="What to do with quotation marks around a whole cell. csv removes "
                    "them, and none keeps them.",
                ),
                advanced("sheet", "The name of the Excel sheet to read."),
                advanced(
                    "encoding",
                    "The encoding of a text file, such as cp1252 or gbk. Leave it empty for "
                    "Unicode, or for a file from your region.",
                ),
                advanced(
                    "region",
                    "The country where the file was saved, such as GB. It decides dates, decimal "
                    "commas and the encoding. Leave it empty to use this computer's region.",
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
                    tooltip="A file name for each prompt, for Save Image's filename_prefix.",
                ),
                io.String.Output(
                    display_name="report", tooltip="The number of rows, and all notices."
                ),
                io.String.Output(
                    display_name="lettering",
                    is_output_list=True,
                    tooltip="For an encode node's lettering, if another node rewrites the prompts. "
                    "It is blank where the prompt's quotes are enough.",
                ),
            ],
        )

    @classmethod
    def validate_inputs(cls, file: str | None = _PASTED) -> bool | str:
        """Replaces the check against the list, which may lack the file. A linked input is None."""
        try:
            return file in (None, "", _PASTED) or bool(find(str(file)))
        except UserFileError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, file: str | None = _PASTED, **_: object) -> object:
        return "" if file in ("", _PASTED) else _read.fingerprint(file)

    @classmethod
    def execute(cls, file: str = _PASTED, **inputs: str) -> io.NodeOutput:
        _read.add(file)
        table = _table(file, inputs)
        return io.NodeOutput(*table.outputs(), ui={"glyph_table": [table.panel()]})


def preview(request: dict[str, Any]) -> dict[str, Any]:
    """What the node's panel shows before a run. The request has the node's inputs."""
    from ..corpus.sources.regions import NoRegionError

    if not all(isinstance(value, str) for value in request.values()):
        raise GlyphEncoderError("Each input of the table must be a text.")
    try:
        return _table(request.get("file", _PASTED), request).panel()
    except NoRegionError as error:
        return {"error": str(error), "needs_region": True}


def _table(file: str, inputs: Mapping[str, str]) -> "Table":
    from .table_rows import read_table  # Here, to keep ComfyUI's start quick.

    options = {name: inputs.get(name, "") for name in _OPTIONS}
    options["id_column"] = inputs.get("name_column", "")
    path = None if file in ("", _PASTED) else find(file)
    return read_table(path, inputs.get("text", ""), options)
