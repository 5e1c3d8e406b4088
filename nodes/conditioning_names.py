"""The files that Load Conditioning is asked for: one, a folder's, or those that fit a pattern."""

import fnmatch
import itertools
import os
import re
from pathlib import Path

from . import user_files
from .user_files import UserFileError, find, folders, inside, split_name, walk
from .watch import MAX_FILES

_SUFFIX = ".safetensors"
_MAX_SEARCHED = 10 * MAX_FILES  # A folder may hold several batches of the largest size.
_COUNTER = re.compile(r"(?<=.)_\d{5,}_$")  # which Save Conditioning adds


def find_all(name: str) -> list[Path]:
    """In the order of their names, where 2 comes before 10. Subfolders are not searched."""
    relative, places = split_name(name)
    for folder in places.values() if relative else ():
        path = inside(folder, relative)
        if os.path.isfile(path):  # noqa: PTH113 (Path's raises on an overlong name)
            return [path]
        if found := _matches(path):
            # A file may be a link that leads out.
            for link in filter(Path.is_symlink, found):
                inside(folder, str(link.relative_to(folder)))
            return found
    return [find(name)]  # which says what is missing


def files_in(folder: Path, pattern: str = "*") -> list[Path]:
    _, _, files = next(os.walk(folder), ("", [], []))
    names = [
        name
        for name in files
        if name.lower().endswith(_SUFFIX)
        and not name.startswith(".")  # such as the ._ files that macOS leaves
        and fnmatch.fnmatchcase(name.lower(), pattern.lower())
    ]
    return [folder / name for name in sorted(names, key=_in_order)]


def require_at_most(limit: int, files: list[Path], name: str) -> None:
    if len(files) > limit:
        raise UserFileError(
            f"{name} stands for {len(files):,} files, and the limit is {MAX_FILES:,}. "
            "Choose some of them with a pattern, such as labels/a*."
        )


def is_one_file(name: str, found: list[Path]) -> bool:
    """Whether `name` is that of a file, and not of a folder or a pattern that has only one."""
    relative, places = split_name(name)
    return any(found == [inside(folder, relative)] for folder in places.values())


def _matches(path: Path) -> list[Path]:
    is_pattern = bool(re.search(r"[*?]", path.name))
    # Brackets stay text: unlike * and ?, they are allowed in a name on Windows.
    found = files_in(path.parent, path.name.replace("[", "[[]")) if is_pattern else files_in(path)
    require_at_most(_MAX_SEARCHED, found, path.name)
    return found


def _in_order(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name[: -len(_SUFFIX)].lower())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def name_from_file(path: Path) -> str:
    return _COUNTER.sub("", path.stem)


def listed_names() -> list[str]:
    """The folders, and then the files in them."""
    listed_folders, listed_files = [], []
    for label, root in folders().items():
        files: list[str] = []
        for folder, names in itertools.islice(walk(root, (_SUFFIX,)), user_files.MAX_LISTED):
            listed_folders += [f"{folder} [{label}]"] if folder else []
            files += [f"{folder}{name} [{label}]" for name in names[: user_files.MAX_LISTED]]
            if len(files) > 10 * user_files.MAX_LISTED:
                break
        listed_files += files[: user_files.MAX_LISTED]
    return listed_folders + listed_files
