"""Each entry's size and last use, so that a write never has to list the cache.

The files are the truth: a missing or damaged ledger is rebuilt from them. Callers hold the
store's lock.
"""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_VERSION = 1
_SCHEMA = """
BEGIN;
CREATE TABLE entries (key TEXT PRIMARY KEY, size INTEGER, used_ns INTEGER) WITHOUT ROWID;
CREATE INDEX by_use ON entries (used_ns);
CREATE TABLE total (size INTEGER);
INSERT INTO total VALUES (0);
CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE total SET size = size + NEW.size; END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN UPDATE total SET size = size - OLD.size; END;
COMMIT;
"""


class Entry(NamedTuple):
    key: str
    size: int
    used_ns: int


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def total_size(self) -> int:
        return int(self._database.execute("SELECT size FROM total").fetchone()[0])

    def oldest(self) -> Entry | None:
        row = self._database.execute("SELECT * FROM entries ORDER BY used_ns LIMIT 1").fetchone()
        return Entry(*row) if row else None

    def record(self, entry: Entry) -> None:
        self.forget(entry.key)
        self._database.execute("INSERT INTO entries VALUES (?, ?, ?)", entry)

    def forget(self, key: str) -> None:
        self._database.execute("DELETE FROM entries WHERE key = ?", [key])


@contextlib.contextmanager
def open_ledger(path: Path, scan: Callable[[], Iterable[Entry]]) -> Iterator[Ledger]:
    """One transaction. Nothing stays open, so the folder can be deleted while ComfyUI runs."""
    if not _is_complete(path):
        _rebuild(path, scan())
    with _connect(path) as database:
        yield Ledger(database)


def delete_ledger(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_name(path.name + "-journal").unlink(missing_ok=True)


def is_damage(error: sqlite3.Error) -> bool:
    """A full or read-only disk gives an `OperationalError`, which rebuilding would not cure."""
    return not isinstance(error, sqlite3.OperationalError)


def _is_complete(path: Path) -> bool:
    with _connect(path) as database:
        return bool(database.execute("PRAGMA user_version").fetchone()[0] == _VERSION)


def _rebuild(path: Path, entries: Iterable[Entry]) -> None:
    delete_ledger(path)
    with _connect(path) as database:
        database.executescript(_SCHEMA)
        database.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)
        database.execute(f"PRAGMA user_version = {_VERSION}")


@contextlib.contextmanager
def _connect(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        # The journal covers a killed process. Waiting for the disk too would slow every encode.
        database.execute("PRAGMA synchronous = OFF")
        yield database
