"""Write a trainer's cache from an encoded folder."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path, PureWindowsPath

from ..text_encoders.conditioning_file import ConditioningFileError
from ..text_encoders.files.atomic import writing
from ..text_encoders.options import Options
from .errors import OutputError
from .ids import NOT_IN_WINDOWS_NAMES, short_hash
from .manifest import RECORD_NAME, Entry, read_manifest
from .output_folder import read_record
from .report import Report, progress_bar
from .settings import EncoderSettings, token_digest
from .trainer_files import Encoded, dumps, stamp_of
from .trainers import Trainer
from .training import GLYPH_WIDTH, load_streams

_MAX_STEM_CHARACTERS = 199  # with the suffix, within the 255 of a file's name


class Export:
    def __init__(self, trainer: Trainer, target: str, folder: Path, report: Report) -> None:
        """`folder` is for a trainer that does not keep its cache beside the images."""
        self._trainer = trainer
        self._cache = trainer.cache_for(target)
        self._folder = folder
        self._report = report

    def run(self, root: Path | None, entries: Iterable[Entry], count: int | None = None) -> None:
        """Write what is missing or stale. Without the encoded `root`, only check the names."""
        record = root and read_record(root)
        with progress_bar("Exporting", count, "files") as progress:
            for entry, path in self._with_paths(entries):
                if root:
                    stamp = short_hash(json.dumps([record, entry["digest"], entry["prompt"]]))
                    self._write(root, entry, path, stamp)
                progress.update()

    def _with_paths(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Path]]:
        with closing(sqlite3.connect("")) as names:  # on disk, as the plan is
            names.execute("CREATE TABLE names (name TEXT PRIMARY KEY, image TEXT) WITHOUT ROWID")
            for entry in entries:
                image = entry["media"] or entry["id"]
                if (path := self._path_of(entry)) is None:
                    continue
                name = str(path).casefold()  # Windows takes `Cat` and `cat` for one file
                if first := names.execute(
                    "SELECT image FROM names WHERE name = ?", (name,)
                ).fetchone():
                    advice = "Keep one caption" if first[0] == image else "Rename one of them"
                    self._report.bad_row(
                        image,
                        f"Not exported: it has the stem of {first[0]}, and {self._trainer.name} "
                        f"would read {path.name} for both. {advice}.",
                    )
                    continue
                names.execute("INSERT INTO names VALUES (?, ?)", (name, image))
                yield entry, path

    def _path_of(self, entry: Entry) -> Path | None:
        media = entry["media"]
        if self._trainer.is_beside_images:
            if media and Path(media).is_absolute() and os.path.isfile(media):  # noqa: PTH113
                return Path(media).with_name(Path(media).stem + self._cache.suffix)
            problem = "the cache goes beside the image, and this row names none that exists"
        else:
            # This kind of path knows both separators.
            stem = PureWindowsPath(media).stem if media else PureWindowsPath(entry["id"]).name
            if 0 < len(stem) <= _MAX_STEM_CHARACTERS and not NOT_IN_WINDOWS_NAMES.search(stem):
                return self._folder / (stem + self._cache.suffix)
            problem = "this cannot be a file's name"
        self._report.bad_row(
            media or entry["id"], f"Not exported: {problem}. Give its image's path."
        )
        return None

    def _write(self, root: Path, entry: Entry, path: Path, stamp: str) -> None:
        try:
            exists = os.path.lexists(path)
            found = stamp_of(path) if exists else None
            if found == stamp:
                self._report.already_exported += 1
            elif exists and found is None:
                message = "Left as it is: another program wrote it, or it is damaged."
                self._report.bad_row(str(path), f"{message} Delete it to have it exported.")
            else:
                content = dumps(self._cache, _load(root, entry), stamp)
                path.parent.mkdir(parents=True, exist_ok=True)
                with writing(path, overwrite=exists) as stream:
                    stream.write(content)
                self._report.exported += 1
        except ConditioningFileError as error:
            self._report.bad_row(entry["id"], f"Not exported: {error}")
        except OSError as error:
            raise OutputError(
                f"Cannot write {path}: {error.strerror}. Check the folder's permissions and free "
                "space, and run the same command to resume."
            ) from error


def export_encoded(
    root: Path, trainer: Trainer, rules: str, out: Path | None, report: Report, dry_run: bool
) -> None:
    """From a folder alone, with no weights. Its tokens must be those that the trainer needs."""
    record = read_record(root)
    if record is None or not {"target", "rules", "byt5"} <= record.keys():
        raise OutputError(
            f"This release cannot read {root / RECORD_NAME}. Encode the source again."
        )
    if record["rules"] != rules:
        raise OutputError(
            f"{root} was encoded under {record['rules']} rules, and this export is for {rules}. "
            f"Encode the source with --export and another --out, or pass --rules {record['rules']}."
        )
    export = Export(trainer, record["target"], out or root, report)
    options = Options(record["target"], rules, "balanced", "cpu")
    settings = EncoderSettings(None, None, options, trainer)

    def matching() -> Iterator[Entry]:
        for entry in read_manifest(root):
            tokens = settings.tokenize(entry["prompt"], entry["lettering"], has_byt5=True)
            if token_digest(tokens) == entry["digest"]:
                yield entry
            else:
                report.bad_row(
                    entry["id"],
                    f"Not exported: {trainer.name} makes other tokens of this prompt. Encode the "
                    "source with --export and the weights.",
                )

    export.run(None if dry_run else root, matching())


def _load(root: Path, entry: Entry) -> Encoded:
    text, glyphs = load_streams(root, entry)
    no_glyphs = text.new_zeros(0, GLYPH_WIDTH)
    return Encoded(entry["prompt"], text, no_glyphs if glyphs is None else glyphs)
