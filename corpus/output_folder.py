"""The output folder: who may write to it, what it was encoded with, and what its files hold.

A ledger names the tokens of each file *before* the file is written, and files appear whole or not
at all. So whenever a run is killed, every file that exists is what the ledger says it is.
"""

import json
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..text_encoders.conditioning_file import verify
from ..text_encoders.files.atomic import PARTIAL_NAME, writing
from .errors import OutputError
from .manifest import FILES_FOLDER, MANIFEST_NAME, RECORD_NAME, read_manifest

_RECORD_VERSION = 1
_LEDGER_NAME = ".ledger.sqlite"
_LEDGER_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (file TEXT PRIMARY KEY, digest TEXT) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS files_by_digest ON files (digest);
CREATE TABLE IF NOT EXISTS media (path TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = 1;
"""


def read_record(root: Path) -> dict[str, Any] | None:
    """What a folder was encoded with, or None if that is not recorded in a form that we know."""
    try:
        record = json.loads((root / RECORD_NAME).read_bytes())
        return dict(record) if record["version"] == _RECORD_VERSION else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def check_folder(root: Path, identity: Mapping[str, str | None]) -> None:
    """Refuse a folder whose files came from other weights or options, or from another program."""
    if root.exists() and not root.is_dir():
        raise OutputError(f"{root} is a file. Name a folder with --out.")
    has_files = any(name.endswith(".safetensors") for name in _names(root / FILES_FOLDER))
    if not has_files and not (root / MANIFEST_NAME).exists() and not (root / RECORD_NAME).exists():
        return
    if (record := read_record(root)) is None:
        raise OutputError(
            f"{root} has files under the names that this command writes, but no {RECORD_NAME} "
            "that this release can read to tell what made them. Choose another --out."
        )
    differences = [
        f"--{name} was {record.get(name) or 'not given'} and is now {value or 'not given'}"
        for name, value in identity.items()
        if record.get(name) != value
    ]
    if differences and has_files:
        raise OutputError(
            f"{root} was encoded with other weights or options: {'; '.join(differences)}. "
            "Use the same ones, or choose another --out."
        )


@contextmanager
def open_folder(root: Path, identity: Mapping[str, str | None]) -> Iterator["OutputFolder"]:
    (root / FILES_FOLDER).mkdir(parents=True, exist_ok=True)
    # The system releases this lock when its process dies, so `kill -9` leaves none behind.
    lock = FileLock(root / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise OutputError(
            f"Another run is writing to {root}. Wait, or choose another --out."
        ) from None
    try:
        check_folder(root, identity)
        record = json.dumps({"version": _RECORD_VERSION, **identity}, indent=2)
        _write_lines(root / RECORD_NAME, [record])
        with closing(_open_ledger(root)) as ledger:
            yield OutputFolder(root, ledger)
    finally:
        lock.release()


class OutputFolder:
    def __init__(self, root: Path, ledger: sqlite3.Connection) -> None:
        self.root = root
        self._ledger = ledger

    def keep_or_claim(self, file: str, digest: str) -> bool:
        """Keep a sound file of these tokens, or else clear its name for them and return False."""
        query = "SELECT digest FROM files WHERE file = ?"
        recorded = self._ledger.execute(query, (file,)).fetchone()
        path = self.root / file
        if recorded == (digest,) and verify(path):
            return True
        if recorded and recorded != (digest,):
            # It would pair the old prompt with the new file.
            (self.root / MANIFEST_NAME).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        self._ledger.execute("INSERT OR REPLACE INTO files VALUES (?, ?)", (file, digest))
        return False

    def commit_claims(self) -> None:
        self._ledger.commit()

    def find(self, digest: str) -> Path | None:
        """Any sound file of these tokens, under whichever id it was written."""
        rows = self._ledger.execute("SELECT file FROM files WHERE digest = ?", (digest,))
        paths = (self.root / file for (file,) in rows)
        return next((path for path in paths if path.exists() and verify(path)), None)

    def share(self, original: Path, files: Iterable[str]) -> int:
        """Give those of `files` that are missing the content of `original`, and count them."""
        count = 0
        for path in (self.root / file for file in files):
            if path.exists():
                continue
            try:
                os.link(original, path)
            except OSError:
                # exFAT has no hard links, and NTFS allows a file 1,023.
                with original.open("rb") as source, writing(path, durable=False) as copy:
                    shutil.copyfileobj(source, copy)
                original = path
            count += 1
        return count

    def leftovers(self, is_wanted: Callable[[str], bool]) -> Iterator[Path]:
        """Files that earlier runs wrote for rows that this run lacks."""
        rows = self._ledger.execute("SELECT file FROM files")
        paths = (self.root / file for (file,) in rows if not is_wanted(file))
        return (path for path in paths if path.parent == self.root / FILES_FOLDER and path.exists())

    def remember_media(self) -> None:
        """Before the manifest is replaced: exports may lie beside the images that it lists."""
        with suppress(OutputError):
            rows = ((entry["media"],) for entry in read_manifest(self.root) if entry["media"])
            self._ledger.executemany("INSERT OR IGNORE INTO media VALUES (?)", rows)

    def earlier_media(self) -> Iterator[str]:
        return (path for (path,) in self._ledger.execute("SELECT path FROM media"))

    def forget_media(self) -> None:
        self._ledger.execute("DELETE FROM media")
        self._ledger.commit()

    def remove_partial_files(self) -> None:
        for folder in (self.root, self.root / FILES_FOLDER):
            for name in filter(PARTIAL_NAME.fullmatch, _names(folder)):
                (folder / name).unlink()

    def write_manifest(self, lines: Iterable[str]) -> None:
        _write_lines(self.root / MANIFEST_NAME, lines)


def _names(folder: Path) -> Iterator[str]:
    """Unlike `glob` and `iterdir`, this never holds the whole listing."""
    if folder.is_dir():
        with os.scandir(folder) as entries:
            yield from (entry.name for entry in entries)


def _open_ledger(root: Path) -> sqlite3.Connection:
    """A ledger that is lost or damaged is rebuilt from the manifest."""
    path = root / _LEDGER_NAME
    with closing(sqlite3.connect(path)) as ledger:
        try:
            is_sound = ledger.execute("PRAGMA quick_check").fetchone() == ("ok",)
        except sqlite3.DatabaseError:
            is_sound = False
    if not is_sound:
        path.unlink()
    ledger = sqlite3.connect(path)
    ledger.executescript(_LEDGER_SCHEMA)
    if ledger.execute("SELECT 1 FROM files").fetchone() is None:
        with suppress(OutputError):
            rows = ((entry["file"], entry["digest"]) for entry in read_manifest(root))
            ledger.executemany("INSERT OR IGNORE INTO files VALUES (?, ?)", rows)
    return ledger


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with writing(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)
