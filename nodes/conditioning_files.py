"""Save a conditioning under ComfyUI's output folder, and load one with no encoder."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from comfy.cli_args import args
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy_api.latest import io, ui

from ..corpus.ids import distinct, readable_name, safe_name
from ..text_encoders.conditioning_file import Conditioning, ConditioningFileError, load_named
from ..text_encoders.prompt import printable
from .batch import is_list_input, typed_prompts
from .conditioning_names import find_all, listed_names, name_from_file
from .inputs import CATEGORY
from .saved_batches import choose
from .saver import Item, Saver, checked_prefix
from .user_files import change_mark, folders
from .watch import Watch

T = TypeVar("T")

_savers: dict[str, Saver] = defaultdict(Saver)  # by the node's id
_loaded = Watch(lambda name: change_mark(name, find_all))


class GlyphSaveConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphSaveConditioning",
            display_name="Save Conditioning (Glyph)",
            category=CATEGORY,
            description="Saves a conditioning, or a whole batch of them, with the lettering.",
            search_aliases=["export conditioning", "save embeddings", "save encoded prompt"],
            is_output_node=True,
            is_input_list=True,
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="One conditioning, or a batch."),
                io.String.Input(
                    "filename_prefix",
                    default="conditioning/ComfyUI",
                    tooltip="A name inside the output folder. A number is added to it, so "
                    "nothing is overwritten. %date:yyyy-MM-dd% and %KSampler.seed% are filled in.",
                ),
                io.String.Input(
                    "prompt_name",
                    optional=True,
                    force_input=True,
                    tooltip="A name that Load Conditioning gives back. Connect the names of Glyph "
                    "Prompts From Table.",
                ),
            ],
            outputs=[
                io.String.Output(
                    display_name="name", is_output_list=True, tooltip="The name of each new file."
                )
            ],
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: Sequence[str | None] = ()) -> bool | str:
        """Refuses a bad name before anything is encoded. A linked input is None."""
        try:
            return all(checked_prefix(str(each)) for each in filename_prefix if each is not None)
        except ConditioningFileError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> object:
        return cls._saver().version()

    @classmethod
    def execute(
        cls,
        conditioning: list[Conditioning],
        filename_prefix: list[str],
        prompt_name: Sequence[str] = (),
    ) -> io.NodeOutput:
        if not conditioning:
            return io.NodeOutput([])
        count = max(len(conditioning), len(filename_prefix), len(prompt_name))
        is_batch = count > 1
        if cls.hidden:
            place = cls.hidden.dynprompt, cls.hidden.unique_id, "conditioning"
            is_batch = is_batch or is_list_input(*place)
            typed = [] if prompt_name or args.disable_metadata else typed_prompts(*place)
            if len(typed) == count:
                prompt_name = prompt_name or [*map(readable_name, typed)]
        items = [
            Item(_at(conditioning, row), _at(filename_prefix, row), _at(prompt_name or [""], row))
            for row in range(count)
        ]
        paths, output = cls._saver().save(items, is_batch), folders()["output"]
        names = [f"{path.relative_to(output).as_posix()} [output]" for path in paths]
        return io.NodeOutput(names, ui={"text": names})

    @classmethod
    def _saver(cls) -> Saver:
        return _savers[cls.hidden.unique_id if cls.hidden else ""]


class GlyphLoadConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphLoadConditioning",
            display_name="Load Conditioning (Glyph)",
            category=CATEGORY,
            description="Loads what Save Conditioning or `glyph-encoder encode` saved. "
            "No text encoder is needed.",
            search_aliases=["import conditioning", "load embeddings", "load encoded prompt"],
            inputs=[
                io.Combo.Input(
                    "name",
                    options=listed_names(),
                    optional=True,  # While the list is empty, the page sends no value.
                    tooltip="A folder or a file, inside the input or output folder. "
                    "Press R to refresh the list.",
                ),
                io.String.Input(
                    "typed_name",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="A file, a folder or a pattern such as labels/seed_*. If it is not "
                    "empty, it is loaded instead of name.",
                ),
                io.String.Input(
                    "batch",
                    default="",
                    optional=True,
                    tooltip="Leave it empty for the newest whole batch. Type a number for another "
                    "batch, or all for every file.",
                ),
            ],
            outputs=[
                io.Conditioning.Output(
                    is_output_list=True,
                    tooltip="Exactly what was saved. The sampler runs once for each file.",
                ),
                io.String.Output(
                    display_name="names",
                    is_output_list=True,
                    tooltip="The name of each prompt, for Save Image's filename_prefix.",
                ),
            ],
        )

    @classmethod
    def validate_inputs(cls, name: str | None = "", typed_name: str | None = "") -> bool | str:
        """Replaces the check against the list, which may lack the file. A linked input is None."""
        if name is not None and typed_name == "":
            try:
                find_all(name)
            except ConditioningFileError as error:
                return str(error)
        return True

    @classmethod
    def fingerprint_inputs(
        cls, name: str | None = "", typed_name: str | None = "", **_: object
    ) -> object:
        return _loaded.fingerprint(name if typed_name == "" else typed_name)

    @classmethod
    def execute(cls, name: str | None = "", typed_name: str = "", batch: str = "") -> io.NodeOutput:
        chosen = typed_name or name or ""
        _loaded.add(chosen)
        paths, report = choose(chosen, batch)
        if len(report) > 1:
            logging.warning("Load Conditioning (Glyph): %s", printable(" ".join(report)))
        conditionings, names = [], []
        for path in paths:
            throw_exception_if_processing_interrupted()
            conditioning, recorded = load_named(path)
            conditionings.append(conditioning)
            names.append(safe_name(recorded or name_from_file(path)))
        return io.NodeOutput(conditionings, distinct(names), ui=ui.PreviewText("\n".join(report)))


def _at(values: Sequence[T], row: int) -> T:
    """As in ComfyUI, a list that is too short repeats its last item."""
    return values[min(row, len(values) - 1)]
