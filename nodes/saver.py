"""Writes the files of one Save Conditioning node, and on a later run only those that are gone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from typing import NamedTuple

import folder_paths
from comfy.model_management import throw_exception_if_processing_interrupted

from ..corpus.ids import NOT_IN_WINDOWS_NAMES
from ..text_encoders.conditioning_file import (
    BatchRow,
    Conditioning,
    ConditioningExistsError,
    ConditioningFileError,
    file_content,
    save_conditioning,
)
from ..text_encoders.files.identity import Stamp
from .conditioning_names import files_in
from .saved_batches import batches_of
from .user_files import folders, inside
from .watch import Watch

_SAVES_REMEMBERED = 4  # Workflows may give their Save nodes the same id.


class Item(NamedTuple):
    conditioning: Conditioning
    prefix: str
    name: str


@dataclass
class _File:
    prefix: str
    paths: Iterator[Path]  # the names that were free for its prefix
    batch: BatchRow | None
    path: Path | None = None  # once it is written

    def is_there(self) -> bool:
        return self.path is not None and self.path.is_file()

    def holds(self, item: Item) -> bool:
        content = file_content(item.conditioning, item.name, self.batch)
        with suppress(OSError):
            return self.path is not None and self.path.read_bytes() == content
        return False

    def write(self, item: Item) -> Path:
        while True:
            path = self.path or next(self.paths)
            try:
                save_conditioning(path, item.conditioning, name=item.name, batch=self.batch)
            except ConditioningExistsError:  # Another ComfyUI shares the folder.
                self.path = None
            else:
                self.path = path
                return path


class Saver:
    def __init__(self) -> None:
        self._saves: dict[Path, list[_File]] = {}  # the last one into each folder, oldest first
        self._written = Watch(_stamp)
        self._replaced = 0

    def version(self) -> tuple[int, int]:
        """Makes ComfyUI run the node again when a file is gone, or a batch was replaced.

        Otherwise, going back to a batch that ComfyUI remembers would leave another the newest.
        """
        return self._written.version(), self._replaced

    def save(self, items: list[Item], is_batch: bool) -> list[Path]:
        folder = folders()["output"] / checked_prefix(items[0].prefix).parent
        files = self._saves.get(folder, [])
        if not _is_same_save(files, items, is_batch):
            self._replaced += bool(files) and is_batch
            files = _plan(items, is_batch)
        self._saves.pop(folder, None)
        self._saves = dict([*self._saves.items(), (folder, files)][-_SAVES_REMEMBERED:])
        paths = []
        for file, item in zip(files, items, strict=True):
            throw_exception_if_processing_interrupted()
            paths.append(file.path if file.path and file.is_there() else file.write(item))
            self._written.add(str(paths[-1]))
        return paths


def checked_prefix(prefix: str) -> Path:
    """Relative to the output folder."""
    if found := NOT_IN_WINDOWS_NAMES.search(prefix):
        raise ConditioningFileError(
            f"A file name cannot contain {found.group()!r}, as {prefix!r} does. "
            "Use a relative name such as conditioning/poster."
        )
    output = folders()["output"]
    return inside(output, prefix.strip()).relative_to(output)


def _is_same_save(files: list[_File], items: list[Item], is_batch: bool) -> bool:
    if [file.prefix for file in files] != [item.prefix for item in items]:
        return False
    left = [(file, item) for file, item in zip(files, items, strict=True) if file.is_there()]
    is_same_kind = bool(files[0].batch) == is_batch
    return bool(left) and is_same_kind and all(file.holds(item) for file, item in left)


def _plan(items: list[Item], is_batch: bool) -> list[_File]:
    """The items that go into one folder are a batch there."""
    places = {prefix: _free_names(prefix) for prefix in dict.fromkeys(i.prefix for i in items)}
    rows = Counter(places[item.prefix][0] for item in items)
    numbers = {folder: _next_batch(folder) for folder in rows if is_batch}
    saved = datetime.now(timezone.utc).isoformat()
    files = []
    row: Counter[Path] = Counter()
    for item in items:
        folder, paths = places[item.prefix]
        row[folder] += 1
        batch = BatchRow(numbers[folder], saved, rows[folder], row[folder]) if is_batch else None
        files.append(_File(item.prefix, paths, batch))
    return files


def _free_names(prefix: str) -> tuple[Path, Iterator[Path]]:
    output = folders()["output"]
    try:
        found = folder_paths.get_save_image_path(str(checked_prefix(prefix)), str(output))
    except OSError as error:
        raise ConditioningFileError(
            f"Cannot save under {prefix!r}: {error.strerror}. Check the name, and "
            f"that you may write in {output}."
        ) from error
    folder, stem, first = Path(found[0]), found[1], found[2]
    return folder, (folder / f"{stem}_{number:05}_.safetensors" for number in count(first))


def _next_batch(folder: Path) -> int:
    return 1 + max((batch.number for batch in batches_of(files_in(folder))), default=0)


def _stamp(path: str) -> Stamp | None:
    try:
        return Stamp.of(Path(path))
    except OSError:
        return None
