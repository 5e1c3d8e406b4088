"""Tensors on disk by key, within a byte limit, shared between processes.

    entries/ab/ab12….safetensors   one entry; its modification time is its last use
    entries/ledger.sqlite          what writers need in order to evict
    entries/partial/               the entry being written
    prepared/*.safetensors         prepared weights, which have their own limit

Readers take no lock, since an entry appears whole and has a checksum. Writers take turns.
"""

import contextlib
import logging
import math
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import filelock
import torch

from ..errors import GlyphEncoderError
from ..tensor_file import PARTIAL_NAME, TensorFileError, TensorFormat, write_atomically
from .ledger import Entry, Ledger, delete_ledger, is_damage, open_ledger

DEFAULT_LIMIT_BYTES = 2 * 10**9
LIMIT_VARIABLE = "GLYPH_ENCODER_CACHE_GB"

_FORMAT = TensorFormat("glyph-encoder cache entry", version=1)
_KEY = re.compile(r"[0-9a-f]{2,128}")
_LOCK_WAIT_SECONDS = 5
_PAUSE_AFTER_LOCK_TIMEOUT_SECONDS = 60
_MAX_REFUSED_EVICTIONS = 16

logger = logging.getLogger(__name__)
_warned_folders: set[Path] = set()


@dataclass(frozen=True)
class CacheInfo:
    entries: int
    entry_bytes: int
    limit_bytes: int
    prepared_files: int
    prepared_bytes: int


@dataclass
class Cleared:
    files: int = 0
    freed_bytes: int = 0
    refused: dict[Path, str] = field(default_factory=dict)  # File -> the system's reason.


def configured_limit() -> int:
    """The limit in bytes that the environment sets, or else the default."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if not text:
        return DEFAULT_LIMIT_BYTES
    with contextlib.suppress(ValueError):
        if 0 <= (limit := float(text) * 10**9) < math.inf:
            return round(limit)
    raise GlyphEncoderError(
        f"{LIMIT_VARIABLE} is {text!r}. Set it to a number of gigabytes, such as 2 or 0.5."
    )


class DiskStore:
    """`get` and `put` never fail because of the disk. Constructing a store does not touch it."""

    def __init__(self, folder: str | os.PathLike[str], limit_bytes: int | None = None) -> None:
        self.folder = Path(folder).absolute()
        self.limit_bytes = configured_limit() if limit_bytes is None else limit_bytes
        self.prepared_folder = self.folder / "prepared"
        self._entries = self.folder / "entries"
        self._staging = self._entries / "partial"
        self._ledger = self._entries / "ledger.sqlite"
        self._last_use_ns = 0
        self._paused_until = 0.0

    def get(self, key: str) -> dict[str, torch.Tensor] | None:
        """The tensors put under `key`, on the CPU. A damaged entry is a miss."""
        path = self._path(key)
        try:
            tensors, metadata = _FORMAT.read(path)
        except (OSError, TensorFileError):
            return None
        if metadata.get("key") != key:
            return None
        self._mark_used(path)
        return tensors

    def put(self, key: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Store the tensors if the disk and the limit allow, evicting the least recently used."""
        path = self._path(key)
        if time.monotonic() < self._paused_until:
            return
        content = _FORMAT.dumps(tensors, {"key": key})
        if len(content) > self.limit_bytes:
            return
        try:
            self._staging.mkdir(parents=True, exist_ok=True)
            with self._lock():
                self._write(key, path, content)
        except filelock.Timeout:
            # A suspended process may hold the lock for hours. Do not wait at every encode.
            self._paused_until = time.monotonic() + _PAUSE_AFTER_LOCK_TIMEOUT_SECONDS
            self._warn_once("its lock is held by another process")
        except (OSError, sqlite3.Error) as error:
            self._warn_once(str(error))

    def info(self) -> CacheInfo:
        entries = [entry.size for entry in self._scan()]
        prepared = [status.st_size for _, status in _files(self.prepared_folder, "*.safetensors")]
        return CacheInfo(len(entries), sum(entries), self.limit_bytes, len(prepared), sum(prepared))

    def clear(self) -> Cleared:
        """Delete the entries and the prepared weights, and no other file."""
        cleared = Cleared()
        if self._ledger.exists() or any(self._scan()):
            try:
                with self._lock():
                    delete_ledger(self._ledger)
                    self._delete_partial_files()
                    for entry in self._scan():
                        _delete(self._path(entry.key), entry.size, cleared)
            except OSError as error:
                raise GlyphEncoderError(
                    f"Cannot clear {self.folder} ({error}). Check that you may write there, "
                    "close programs that use it, and try again."
                ) from error
        for path, status in _files(self.prepared_folder, "*.safetensors"):
            _delete(path, status.st_size, cleared)
        return cleared

    def _write(self, key: str, path: Path, content: bytes) -> None:
        self._delete_partial_files()
        # The ledger learns of a file before it exists and forgets it after it is gone, so a crash
        # can only make the cache seem fuller than it is.
        entry = Entry(key, len(content), self._now_ns())
        try:
            admitted = self._admit(entry)
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            delete_ledger(self._ledger)
            admitted = self._admit(entry)
        if not admitted:
            return
        try:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content, overwrite=True, durable=False, staging=self._staging)
        except OSError:
            # Or repeated failures would crowd the real entries out of the limit.
            with open_ledger(self._ledger, self._scan) as ledger:
                ledger.forget(key)
            raise
        with contextlib.suppress(OSError):
            os.utime(path, ns=(entry.used_ns, entry.used_ns))

    def _admit(self, entry: Entry) -> bool:
        with open_ledger(self._ledger, self._scan) as ledger:
            if not self._evict(ledger, entry.key):
                return False
            refusals = 0
            while ledger.total_size() + entry.size > self.limit_bytes:
                oldest = ledger.oldest()
                if oldest is None or refusals == _MAX_REFUSED_EVICTIONS:
                    return False
                used_ns = self._used_ns(oldest)
                if used_ns > oldest.used_ns:  # Hits reach the ledger only here.
                    ledger.record(oldest._replace(used_ns=used_ns))
                elif not self._evict(ledger, oldest.key):
                    ledger.record(oldest._replace(used_ns=self._now_ns()))
                    refusals += 1
            ledger.record(entry)
            return True

    def _evict(self, ledger: Ledger, key: str) -> bool:
        try:
            self._path(key).unlink(missing_ok=True)
        except PermissionError:  # On Windows, another process is reading it.
            return False
        ledger.forget(key)
        return True

    def _used_ns(self, entry: Entry) -> int:
        try:
            return self._path(entry.key).stat().st_mtime_ns
        except OSError:
            return entry.used_ns

    def _mark_used(self, path: Path) -> None:
        now = self._now_ns()
        with contextlib.suppress(OSError):
            os.utime(path, ns=(now, now))

    def _now_ns(self) -> int:
        # Windows' clock can stand still for 16 ms, and its files keep times to 100 ns.
        self._last_use_ns = max(time.time_ns(), self._last_use_ns + 100)
        return self._last_use_ns

    def _delete_partial_files(self) -> None:
        """Under the lock nobody is writing, so these were left by a killed process."""
        for path in self._staging.glob("*.partial"):
            if PARTIAL_NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _scan(self) -> Iterator[Entry]:
        for path, status in _files(self._entries, "??/*.safetensors"):
            if _KEY.fullmatch(path.stem) and path == self._path(path.stem):
                yield Entry(path.stem, status.st_size, status.st_mtime_ns)

    def _path(self, key: str) -> Path:
        if not _KEY.fullmatch(key):
            raise ValueError(f"A cache key is 2 to 128 lower-case hex digits, not {key!r}.")
        return self._entries / key[:2] / f"{key}.safetensors"

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        lock = filelock.FileLock(self._entries / "ledger.lock")
        return lock.acquire(timeout=_LOCK_WAIT_SECONDS, poll_interval=0.002)

    def _warn_once(self, reason: str) -> None:
        if self.folder not in _warned_folders:
            _warned_folders.add(self.folder)
            logger.warning(
                "Glyph Encoder cannot write to its cache in %s: %s. Encoding goes on, but new "
                "results are not kept. Check the folder's free space and permissions.",
                self.folder,
                reason,
            )


def _files(folder: Path, pattern: str) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob(pattern):
        try:
            status = path.stat()
        except OSError:  # Another process has just evicted it.
            continue
        yield path, status


def _delete(path: Path, size: int, cleared: Cleared) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        cleared.refused[path] = error.strerror or str(error)
    else:
        cleared.files += 1
        cleared.freed_bytes += size
