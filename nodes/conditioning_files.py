"""Save a conditioning under ComfyUI's output folder, and load one with no encoder."""

from pathlib import Path

import folder_paths
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy_api.latest import io, ui

from ..corpus.ids import NOT_IN_WINDOWS_NAMES
from ..text_encoders.conditioning_file import (
    Conditioning,
    ConditioningExistsError,
    ConditioningFileError,
    load_named,
    save_conditioning,
)
from .conditioning_names import find_all, listed_names, name_from_file
from .inputs import CATEGORY
from .user_files import change_mark, folders, inside
from .watch import Watch

_saved, _loaded = Watch(change_mark), Watch(lambda name: change_mark(name, find_all))


class GlyphSaveConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphSaveConditioning",
            display_name="Save Conditioning (Glyph)",
            category=CATEGORY,
            description="Saves a conditioning exactly, lettering included, as a safetensors file.",
            search_aliases=["export conditioning", "save embeddings", "save encoded prompt"],
            is_output_node=True,
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="All of its entries are saved."),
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
                    tooltip="Kept in the file, for Load Conditioning to give back. Connect the "
                    "names of Glyph Prompts From Table.",
                ),
            ],
            outputs=[io.String.Output(display_name="name", tooltip="The new file's name.")],
        )

    @classmethod
    def validate_inputs(cls, filename_prefix: str | None = None) -> bool | str:
        """Refuses a bad name before anything is encoded. A linked input is None."""
        try:
            return filename_prefix is None or bool(_checked_prefix(str(filename_prefix)))
        except ConditioningFileError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> object:
        """Makes ComfyUI save again when a saved file is gone."""
        return _saved.version()

    @classmethod
    def execute(
        cls, conditioning: Conditioning, filename_prefix: str, prompt_name: str = ""
    ) -> io.NodeOutput:
        output, prefix = folders()["output"], _checked_prefix(filename_prefix)
        try:
            folder, stem, number, *_ = folder_paths.get_save_image_path(str(prefix), str(output))
        except OSError as error:
            raise ConditioningFileError(
                f"Cannot save under {filename_prefix!r}: {error.strerror}. Check the name, and "
                f"that you may write in {output}."
            ) from error
        while True:
            path = Path(folder, f"{stem}_{number:05}_.safetensors")
            try:
                save_conditioning(path, conditioning, name=prompt_name)
                break
            except ConditioningExistsError:  # Another ComfyUI shares the folder.
                number += 1
        name = f"{path.relative_to(output).as_posix()} [output]"
        _saved.add(name)
        return io.NodeOutput(name, ui=ui.PreviewText(name))


class GlyphLoadConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphLoadConditioning",
            display_name="Load Conditioning (Glyph)",
            category=CATEGORY,
            description="Loads what Save Conditioning or `glyph-encoder encode` wrote. "
            "No text encoder is needed.",
            search_aliases=["import conditioning", "load embeddings", "load encoded prompt"],
            inputs=[
                io.Combo.Input(
                    "name",
                    options=listed_names(),
                    optional=True,  # While the list is empty, the page sends no value.
                    tooltip="A file, or a folder of them, under the input or output folder. "
                    "Press R to refresh the list.",
                ),
                io.String.Input(
                    "typed_name",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="If not empty, this is loaded instead: a file, a folder or a pattern "
                    "such as labels/seed_*, typed or from another node.",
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
    def fingerprint_inputs(cls, name: str | None = "", typed_name: str | None = "") -> object:
        return _loaded.fingerprint(name if typed_name == "" else typed_name)

    @classmethod
    def execute(cls, name: str | None = "", typed_name: str = "") -> io.NodeOutput:
        chosen = typed_name or name or ""
        _loaded.add(chosen)
        conditionings, names = [], []
        for path in find_all(chosen):
            throw_exception_if_processing_interrupted()
            conditioning, recorded = load_named(path)
            conditionings.append(conditioning)
            names.append(recorded or name_from_file(path))
        return io.NodeOutput(conditionings, names)


def _checked_prefix(prefix: str) -> Path:
    """Relative to the output folder."""
    if found := NOT_IN_WINDOWS_NAMES.search(prefix):
        raise ConditioningFileError(
            f"A file name cannot contain {found.group()!r}, as {prefix!r} does. "
            "Use a relative name such as conditioning/poster."
        )
    output = folders()["output"]
    return inside(output, prefix.strip()).relative_to(output)
