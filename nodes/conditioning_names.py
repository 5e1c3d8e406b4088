"""The files that Load Conditioning is asked for: one, a folder's, or those that fit a pattern."""

import fnmatch
import os
import re
from pathlib import Path, PurePosixPath

from .user_files import UserFileError, find, folders, inside, list_files, split_name
from .watch import MAX_FILES

_SUFFIX = ".safetensors"
_COUNTER = re.compile(r"(?<=.)_\d{5,}_$")  # which Save Conditioning adds


def find_all(name: str) -> list[Path]:
    """In the order of their names, where 2 comes before 10. Subfolders are not searched."""
    relative, places = split_name(name)
    for folder in places.values() if relative else ():
        path = inside(folder, relative)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises on an overlong name)
            return [path]
        # Each file is judged too, since it may be a link that leads out.
        if found := [inside(folder, str(each.relative_to(folder))) for each in _matches(path)]:
            return found
    return [find(name)]  # which says what is missing


def _matches(path: Path) -> list[Path]:
    is_pattern = bool(re.search(r"[*?]", path.name))
    # Brackets stay text: unlike * and ?, they are allowed in a name on Windows.
    folder, pattern = (path.parent, path.name.replace("[", "[[]")) if is_pattern else (path, "*")
    _, _, files = next(os.walk(folder), ("", [], []))
    names = [
        name
        for name in files
        if name.lower().endswith(_SUFFIX)
        and not name.startswith(".")  # such as the ._ files that macOS leaves
        and fnmatch.fnmatchcase(name.lower(), pattern.lower())
    ]
    if len(names) > MAX_FILES:
        raise UserFileError(
            f"{path.name} stands for {len(names):,} files, and the limit is {MAX_FILES:,}. "
            "Choose some of them with a pattern, such as labels/a*."
        )
    return [folder / name for name in sorted(names, key=_in_order)]


def _in_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name[: -len(_SUFFIX)].lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def name_from_file(path: Path) -> str:
    return _COUNTER.sub("", path.stem)


def listed_names() -> list[str]:
    """The files, and then the folders that hold them."""
    files = [
        (name, label) for label, root in folders().items() for name in list_files(root, (_SUFFIX,))
    ]
    parents = {(f"{PurePosixPath(name).parent}/", label) for name, label in files if "/" in name}
    return [f"{name} [{label}]" for name, label in (*files, *sorted(parents))]
