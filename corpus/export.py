"""Write a trainer's cache from an encoded folder."""

import json
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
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
from .trainer_files import CLIP_PART, Encoded, dumps, has_conditions, latents_in, stamp_of
from .trainers import TRAINERS, Trainer
from .training import GLYPH_WIDTH, load_streams

_MAX_STEM_CHARACTERS = 199  # with the suffix, within the 255 of a file's name


class Export:
    def __init__(self, trainer: Trainer, target: str, folder: Path, report: Report) -> None:
        """`folder` is for a trainer that does not keep its cache beside the images."""
        self._trainer = trainer
        self._cache = trainer.cache_for(target)
        self._folder = folder
        self._report = report
        self._latents = latents_in(folder) if self._cache.follows_latents else {}

    def run(self, root: Path | None, entries: Iterable[Entry], count: int | None = None) -> None:
        """Write what is missing or stale. Without the encoded `root`, only check the names."""
        record = root and read_record(root)
        with progress_bar("Exporting", count, "files") as progress:
            for entry, base in self._with_bases(entries):
                if root:
                    stamp = short_hash(json.dumps([record, entry["digest"], entry["prompt"]]))
                    self._export(root, entry, base, stamp)
                progress.update()

    def _with_bases(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Path]]:
        """A base is a cache file's path without its suffix."""
        with closing(sqlite3.connect("")) as names:  # on disk, as the plan is
            names.execute("CREATE TABLE names (name TEXT PRIMARY KEY, image TEXT) WITHOUT ROWID")
            for entry in entries:
                image = entry["media"] or entry["id"]
                if (base := self._base_of(entry)) is None:
                    continue
                name = str(base).casefold()  # Windows takes `Cat` and `cat` for one file
                if first := names.execute(
                    "SELECT image FROM names WHERE name = ?", (name,)
                ).fetchone():
                    advice = "Keep one caption" if first[0] == image else "Rename one of them"
                    self._report.bad_row(
                        image,
                        f"Not exported: it has the stem of {first[0]}, and {self._trainer.name} "
                        f"would read one file for both. {advice}.",
                    )
                    continue
                names.execute("INSERT INTO names VALUES (?, ?)", (name, image))
                yield entry, base

    def _base_of(self, entry: Entry) -> Path | None:
        media = entry["media"]
        if self._trainer.is_beside_images:
            if media and Path(media).is_absolute() and os.path.isfile(media):  # noqa: PTH113
                return Path(media).with_suffix("")
            problem = "the cache goes beside the image, and this row names none that exists"
        else:
            stem = _stem_of(entry)
            is_name = stem.strip(".") and not NOT_IN_WINDOWS_NAMES.search(stem)
            if is_name and len(stem) <= _MAX_STEM_CHARACTERS:
                return self._folder / stem
            problem = "this cannot be a file's name"
        self._report.bad_row(
            media or entry["id"], f"Not exported: {problem}. Give its image's path."
        )
        return None

    def _export(self, root: Path, entry: Entry, base: Path, stamp: str) -> None:
        try:
            if self._cache.by_width:  # the first rows tell which size of the model this is
                sized = self._cache.by_width.get(_load(root, entry).text.shape[1], self._cache)
                self._cache = replace(sized, by_width={})
            for clip in self._clips(base.name) if self._cache.follows_latents else [""]:
                self._write(root, entry, Path(f"{base}{clip}{self._cache.suffix}"), stamp)
        except ConditioningFileError as error:
            self._report.bad_row(entry["id"], f"Not exported: {error}")
        except OSError as error:
            raise OutputError(
                f"Cannot export to {base.parent}: {error.strerror}. Check the folder's permissions "
                "and free space, and run the same command to resume."
            ) from error

    def _clips(self, stem: str) -> list[str]:
        latents = self._latents.get(stem, [])
        if latents and not any(has_conditions(path) for _, path in latents):
            return sorted({clip for clip, _ in latents})
        problem = "are for a task with images" if latents else f"are not in {self._folder}"
        self._report.bad_row(
            stem,
            f"Not exported: its latents {problem}. Cache them there with {self._trainer.name}'s "
            "--task t2va, and run this again.",
        )
        return []

    def _write(self, root: Path, entry: Entry, path: Path, stamp: str) -> None:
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


def leftover_exports(
    root: Path, target: str, entries: Iterable[Entry], earlier_media: Iterable[str]
) -> Iterator[Path]:
    """Our own cache files, in `root` or beside earlier images, that none of `entries` needs."""
    unneeded: dict[str, list[Path]] = defaultdict(list)
    for base, path in _exports(root, target, earlier_media):
        unneeded[str(base).casefold()].append(path)
    for entry in entries if unneeded else ():
        for base in (root / _stem_of(entry), Path(entry["media"] or "").parent / _stem_of(entry)):
            unneeded.pop(str(base).casefold(), None)
    yield from (path for paths in unneeded.values() for path in paths if stamp_of(path))


def _exports(root: Path, target: str, media: Iterable[str]) -> Iterator[tuple[Path, Path]]:
    """The base and the path of each file that is named as an export for `target` is."""
    for trainer in TRAINERS.values():
        if (cache := trainer.caches.get(target)) is None:
            continue
        if trainer.is_beside_images:
            bases = {Path(name).with_suffix("") for name in media if Path(name).is_absolute()}
            paths = ((base, Path(f"{base}{cache.suffix}")) for base in bases)
            yield from ((base, path) for base, path in paths if path.is_file())
            continue
        for each in (cache, *cache.by_width.values()):
            for path in root.glob(f"*{each.suffix}"):
                stem = path.name.removesuffix(each.suffix)
                yield (
                    root / (re.sub(f"{CLIP_PART}$", "", stem) if each.follows_latents else stem),
                    path,
                )


def _stem_of(entry: Entry) -> str:
    """This kind of path knows both separators."""
    media = entry["media"]
    return PureWindowsPath(media).stem if media else PureWindowsPath(entry["id"]).name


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
