"""The batches in a folder of conditioning files, and the one that Load Conditioning gives."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from ..text_encoders.conditioning_file import batch_row_of
from .conditioning_names import files_in, find_all, is_one_file, require_at_most
from .user_files import UserFileError
from .watch import MAX_FILES

_BATCHES_NAMED = 10


@dataclass
class Batch:
    """Number 0 has the files of no batch: those saved one by one, or by an earlier release."""

    number: int
    saved: str = ""
    rows: int = 0
    files: dict[int, Path] = field(default_factory=dict)  # by row

    @property
    def is_whole(self) -> bool:
        return len(self.files) >= self.rows

    def describe(self) -> str:
        if not self.number:
            return f"Batch 0 is the files that were not saved as a batch: {len(self.files):,}."
        when = f"{datetime.fromisoformat(self.saved).astimezone():%Y-%m-%d %H:%M}"
        if self.is_whole:
            return f"Batch {self.number} was saved on {when}. Prompts: {self.rows:,}."
        return (
            f"Batch {self.number}, from {when}, is not whole: it has {len(self.files):,} of its "
            f"{self.rows:,} files."
        )


def batches_of(files: list[Path]) -> list[Batch]:
    """The newest comes first."""
    loose = Batch(0)
    found: dict[tuple[int, str], Batch] = {}
    for path in files:
        if place := batch_row_of(path):
            key = place.number, place.saved
            batch = found.setdefault(key, Batch(*key, place.rows))
            if batch.files.setdefault(place.row, path) is path:  # and not a copy of that row
                continue
        loose.files[len(loose.files)] = path
    return [found[key] for key in sorted(found, reverse=True)] + [loose] * bool(loose.files)


def choose(name: str, wanted: str) -> tuple[list[Path], list[str]]:
    """The files to load, in order, and sentences about them and about what else is there."""
    found, wanted = find_all(name), wanted.strip().lower()
    batches = [] if wanted == "all" or is_one_file(name, found) else _batches_with(found)
    if not batches or (not wanted and [batch.number for batch in batches] == [0]):
        require_at_most(MAX_FILES, found, name)
        return found, [f"Files loaded: {len(found):,}."]

    fitting = (b for b in batches if (str(b.number) == wanted if wanted else b.is_whole))
    chosen = next(fitting, None)
    others = _listed([batch for batch in batches if batch is not chosen])
    if chosen is None:
        problem = f"{name} has no batch {wanted!r}." if wanted else f"{name} has no whole batch."
        advice = "Save the batch again, or type one of these numbers in `batch`."
        raise UserFileError("\n".join([f"{problem} {advice}", *others]))

    matches = set(found)
    paths = [path for _, path in sorted(chosen.files.items()) if path in matches]
    require_at_most(MAX_FILES, paths, name)
    report = [f"Files loaded: {len(paths):,}. {chosen.describe()}"]
    if others:
        report += ["These were not loaded. To load one, type its number in `batch`.", *others]
    return paths, report


def _batches_with(found: list[Path]) -> list[Batch]:
    """A pattern may match a part of a batch, so the whole folder tells whether that is whole."""
    batches = batches_of(found)
    if all(batch.is_whole for batch in batches):
        return batches
    in_folder = {(b.number, b.saved): b for b in batches_of(files_in(found[0].parent)) if b.number}
    return [in_folder.get((batch.number, batch.saved), batch) for batch in batches]


def _listed(batches: list[Batch]) -> list[str]:
    unnamed = len(batches) - _BATCHES_NAMED
    lines = [batch.describe() for batch in batches[:_BATCHES_NAMED]]
    return lines + [f"Older batches that are not listed here: {unnamed:,}."] * (unnamed > 0)
