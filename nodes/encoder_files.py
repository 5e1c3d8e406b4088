"""The files in models/text_encoders, by the names that a loader gives them."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import folder_paths

from ..text_encoders.errors import WeightFileError
from ..text_encoders.families import Family
from ..text_encoders.prompt import TARGETS

FOLDER = "text_encoders"
CHECKPOINTS = "checkpoints"  # LTX keeps its text projection there
NO_FILE = "none"


def file_names() -> list[str]:
    """ComfyUI's own list, which leaves out GGUF files, and those."""
    names = set(folder_paths.get_filename_list(FOLDER))
    for folder in folder_paths.get_folder_paths(FOLDER):
        files, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        names.update(name for name in files if name.lower().endswith(".gguf"))
    return sorted(names)


def file_inputs(inputs: Iterable[str]) -> list[str]:
    """Those inputs of a stock loader, or of its twin, that name a file."""
    return [name for name in inputs if name.startswith(("clip_name", "text_encoder", "ckpt_name"))]


def folder_of(file_input: str) -> str:
    return CHECKPOINTS if file_input == "ckpt_name" else FOLDER


def find(name: str, folder: str = FOLDER) -> Path | None:
    path = folder_paths.get_full_path(folder, name)
    return Path(path) if path else None


def path_of(name: str, folder: str = FOLDER) -> Path:
    if path := find(name, folder):
        return path
    raise WeightFileError(
        f"{name} is not in models/{folder}. Put it there and refresh ComfyUI's page, or "
        "choose another file."
    )


def change_mark(name: str, folder: str = FOLDER) -> str | None:
    """A digest, since ComfyUI saves it in every image, where no folder's name belongs."""
    from ..text_encoders import weights  # Here and below, to keep ComfyUI's start quick.

    path = find(name, folder)
    return hashlib.sha256(ascii(weights.change_mark(path)).encode()).hexdigest() if path else None


def fault_of(names: Sequence[str], target: str) -> str | None:
    """Why the loader would refuse these, from their headers. ComfyUI reports a missing file."""
    from ..text_encoders.weights import open_encoders

    paths = [find(name) for name in names if name != NO_FILE]
    try:
        if paths and all(paths):
            open_encoders(filter(None, paths), target)
    except WeightFileError as error:
        return str(error)
    return None


def fits(name: str, target: str) -> bool:
    """By the file's content, or by its name if it has not been downloaded."""
    from ..text_encoders.weights import targets_of

    if path := find(name):
        return target in targets_of(path)
    return any(is_named_like(name, family) for family in TARGETS[target].families)


def damage_of(names: Sequence[str]) -> str | None:
    """Why Load CLIP (Glyph) would refuse one of these under any type, if it is there."""
    from ..text_encoders.weights import open_for_host

    try:
        for path in filter(None, map(find, names)):
            open_for_host(path)
    except WeightFileError as error:
        return str(error)
    return None


def is_named_like(name: str, family: Family) -> bool:
    return "mmproj" not in name.lower() and bool(re.search(family.file_pattern, name))


def published_names(family: Family) -> list[str]:
    return [link.rpartition("/")[2] for link in family.links]


def likeliest(names: Sequence[str], family: Family) -> str | None:
    """The last of the published names, which is a quantised file, or else any such name."""
    published = [name for name in reversed(published_names(family)) if name in names]
    return next(iter(published + [name for name in names if is_named_like(name, family)]), None)
