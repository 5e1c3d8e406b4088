"""Save a conditioning under ComfyUI's output folder, and load one with no encoder."""

import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import folder_paths
from comfy_api.latest import io, ui

from ..text_encoders.conditioning_file import (
    Conditioning,
    ConditioningExistsError,
    ConditioningFileError,
    load_conditioning,
    save_conditioning,
)
from .inputs import CATEGORY

# ComfyUI builds the list at every page load and queue, and a corpus can hold a million files.
MAX_LISTED = 2000
_MODEL_FOLDERS = {"checkpoints", "clip", "vae", "diffusion_models", "loras"}  # Saved by ComfyUI.
_NOT_IN_WINDOWS_NAMES = re.compile(r'[<>:"|?*\x00-\x1f]')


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
                    "nothing is overwritten.",
                ),
            ],
            outputs=[io.String.Output(display_name="name", tooltip="The new file's name.")],
        )

    @classmethod
    def execute(cls, conditioning: Conditioning, filename_prefix: str) -> io.NodeOutput:
        output = _folders()["output"]
        prefix = _inside(output, _portable_prefix(filename_prefix)).relative_to(output)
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
                save_conditioning(path, conditioning)
                break
            except ConditioningExistsError:  # Another ComfyUI shares the folder.
                number += 1
        name = f"{path.relative_to(output).as_posix()} [output]"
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
                    options=_listed_names(),
                    optional=True,  # While the list is empty, the page sends no value.
                    tooltip="A file under the input or output folder. Press R to refresh the list.",
                ),
                io.String.Input(
                    "typed_name",
                    default="",
                    optional=True,
                    advanced=True,
                    tooltip="If not empty, this is loaded instead: a path inside the input or "
                    "output folder, typed or from another node.",
                ),
            ],
            outputs=[io.Conditioning.Output(tooltip="Exactly what was saved.")],
        )

    @classmethod
    def validate_inputs(cls, name: str | None = "", typed_name: str | None = "") -> bool | str:
        """Replaces the check against the list, which may lack the file. A linked input is None."""
        if name is not None and typed_name == "":
            try:
                _find(name)
            except ConditioningFileError as error:
                return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, name: str | None = "", typed_name: str | None = "") -> object:
        chosen = name if typed_name == "" else typed_name
        if chosen is None:
            return math.nan  # A linked name is not known yet, so load every time.
        try:
            status = _find(chosen).stat()
        except (ConditioningFileError, OSError):
            return math.nan
        return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    @classmethod
    def execute(cls, name: str | None = "", typed_name: str = "") -> io.NodeOutput:
        return io.NodeOutput(load_conditioning(_find(typed_name or name or "")))


def _folders() -> dict[str, Path]:
    return {
        "input": Path(folder_paths.get_input_directory()).resolve(),
        "output": Path(folder_paths.get_output_directory()).resolve(),
    }


def _inside(folder: Path, name: str) -> Path:
    # The name itself is judged first: on Windows, resolving \\host\share would call that host.
    relative = Path(name.replace("\\", "/"))
    if not relative.anchor and ".." not in relative.parts and "\0" not in name:
        path = (folder / relative).resolve()
        if folder in path.parents:
            return path
    raise ConditioningFileError(
        f"{name!r} does not name a file inside {folder}. Use a relative name such as "
        "conditioning/poster, without '..' or a link that leads out."
    )


def _portable_prefix(prefix: str) -> str:
    if found := _NOT_IN_WINDOWS_NAMES.search(prefix):
        raise ConditioningFileError(
            f"A file name cannot contain {found.group()!r}, as {prefix!r} does. "
            "Use a relative name such as conditioning/poster."
        )
    return prefix.strip()


def _find(name: str) -> Path:
    """Names end in ` [input]` or ` [output]`, as ComfyUI's do. Without that, both are tried."""
    name, folders = name.strip(), _folders()
    if not name:
        raise ConditioningFileError(
            "No file is chosen. Press R to refresh the list and pick one, or type a relative name."
        )
    for label, folder in _folders().items():
        if name.endswith(f"[{label}]"):
            name, folders = name.removesuffix(f"[{label}]").rstrip(), {label: folder}
    for folder in folders.values():
        path = _inside(folder, name)
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return path
    raise ConditioningFileError(
        f"There is no {name!r} in ComfyUI's {' or '.join(folders)} folder. "
        "Put the file there, or choose another."
    )


def _listed_names() -> list[str]:
    return [
        f"{name} [{label}]"
        for label, folder in _folders().items()
        for name in itertools.islice(_safetensors_names(folder), MAX_LISTED)
    ]


def _safetensors_names(root: Path) -> Iterator[str]:
    for folder, subfolders, files in os.walk(root):
        relative = Path(folder).relative_to(root)
        hidden = set() if relative.parts else _MODEL_FOLDERS
        # Save Conditioning's own folder comes first, so that a corpus cannot crowd it out.
        subfolders[:] = sorted(set(subfolders) - hidden, key=lambda s: (s != "conditioning", s))
        for file in sorted(file for file in files if file.endswith(".safetensors")):
            yield (relative / file).as_posix()
