"""The node that makes prompts from a table."""

from comfy_api.latest import io

from ..corpus.formats import QUOTINGS, SUFFIXES
from .inputs import CATEGORY
from .user_files import UserFileError, change_mark, find, folders, list_files
from .watch import Watch

_PASTED = "(pasted text)"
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
                advanced("column", "The prompt's column, if its name is not a usual one."),
                advanced("lettering_column", "A column whose text replaces the prompt's quotes."),
                advanced("name_column", "The column that names the files. By default it is id."),
                io.Combo.Input(
                    "quoting",
                    options=list(QUOTINGS),
                    optional=True,
                    advanced=True,
                    tooltip="Marks around a whole cell: csv removes them, and none keeps them.",
                ),
                advanced("sheet", "The workbook's sheet to read, by its name."),
                advanced("encoding", "The encoding of a text file, such as cp1252, gbk or cp932."),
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
    def execute(
        cls,
        file: str = _PASTED,
        text: str = "",
        template: str = "",
        column: str = "",
        lettering_column: str = "",
        name_column: str = "",
        quoting: str = "auto",
        sheet: str = "",
        encoding: str = "",
    ) -> io.NodeOutput:
        from .table_rows import read_rows  # Here, to keep ComfyUI's start quick.

        _read.add(file)
        outputs = read_rows(
            text if file in ("", _PASTED) else find(file),
            template=template,
            column=column,
            lettering_column=lettering_column,
            id_column=name_column,
            quoting=quoting,
            sheet=sheet,
            encoding=encoding,
        )
        return io.NodeOutput(*outputs)
