"""Files under ComfyUI's input and output folders, found by the names that a workflow gives."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import folder_paths

from ..text_encoders.conditioning_file import ConditioningFileError
from ..text_encoders.files.identity import Stamp

# ComfyUI builds the list at every page load and queue, and a corpus can hold a million files.
MAX_LISTED = 2000
_MODEL_FOLDERS = {"checkpoints", "clip", "vae", "diffusion_models", "loras"}  # Saved by ComfyUI.


class UserFileError(ConditioningFileError):
    """A name leads to no file. Programs catch it from Load Conditioning by its base."""


def folders() -> dict[str, Path]:
    return {
        "input": Path(folder_paths.get_input_directory()).resolve(),
        "output": Path(folder_paths.get_output_directory()).resolve(),
    }


def inside(folder: Path, name: str) -> Path:
    # The name itself is judged first: on Windows, resolving \\host\share would call that host.
    relative = Path(name.replace("\\", "/"))
    if not relative.anchor and ".." not in relative.parts and "\0" not in name:
        path = (folder / relative).resolve()
        if folder in path.parents:
            return path
    raise UserFileError(
        f"{name!r} does not name a file inside {folder}. Use a relative name such as "
        "posters/autumn, without '..' or a link that leads out."
    )


def split_name(name: str) -> tuple[str, dict[str, Path]]:
    """Names end in ` [input]` or ` [output]`, as ComfyUI's do. Without that, both are meant."""
    stem, _, label = name.strip().rpartition("[")
    places = {key: folder for key, folder in folders().items() if label == f"{key}]"}
    return (stem if places else name).strip(), places or folders()


def find(name: str) -> Path:
    name, places = split_name(name)
    if not name:
        raise UserFileError(
            "No file is chosen. Press R to refresh the list and pick one, or type a relative name."
        )
    for folder in places.values():
        path = inside(folder, name)
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            return path
    raise UserFileError(
        f"There is no {name!r} in ComfyUI's {' or '.join(places)} folder. "
        "Put the file there, or choose another."
    )


def change_mark(name: str, files_of: Callable[[str], list[Path]] | None = None) -> str | None:
    """Changes with any file that the name stands for, and when one comes or goes."""
    try:
        stamps = [Stamp.of(path) for path in (files_of(name) if files_of else [find(name)])]
    except (UserFileError, OSError):
        return None
    # ComfyUI saves it in each image, which must not tell the user's folders.
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def list_files(root: Path, suffixes: tuple[str, ...]) -> list[str]:
    names = (folder + name for folder, names in walk(root, suffixes) for name in names)
    return list(itertools.islice(names, MAX_LISTED))


def walk(root: Path, suffixes: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    """Each folder that has such files, as `a/b/` or an empty text for the root, and their names."""
    for folder, subfolders, files in os.walk(root):
        parts = Path(folder).relative_to(root).parts
        hidden = set() if parts else _MODEL_FOLDERS
        # Save Conditioning's own folder comes first, so that a corpus cannot crowd it out.
        subfolders[:] = sorted(set(subfolders) - hidden, key=lambda s: (s != "conditioning", s))
        # Excel keeps a lock file named ~$ beside each open workbook.
        names = [n for n in files if n.lower().endswith(suffixes) and not n.startswith(("~$", "."))]
        if names:
            yield "".join(f"{part}/" for part in parts), sorted(names)
