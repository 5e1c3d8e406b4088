"""Tensors on disk by key, within a byte limit, shared between processes.

    entries/a/ab12….safetensors    one entry; its modification time is its last use
    prepared/*.safetensors         prepared weights, which have their own limit

Nobody takes a lock, since an entry appears whole and has a checksum. The files are the only record.
Entries can hold text, so only their owner may read them.
"""

import contextlib
import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..errors import GlyphEncoderError
from ..files.atomic import PARTIAL_NAME, writing
from ..files.tensor_file import TensorFileError, TensorFormat

DEFAULT_LIMIT_BYTES = 2 * 10**9
LIMIT_VARIABLE = "GLYPH_ENCODER_CACHE_GB"
# An empty file beside a prepared one marks its last use. Touching that one would look like damage.
USE_SUFFIX = ".used"

_FORMAT = TensorFormat("glyph-encoder cache entry", version=1)
_KEY = re.compile(r"[0-9a-f]{2,128}")
_LISTINGS_A_LIMIT = 32  # the entries are listed this often while a limit's worth is written
_ABANDONED_SECONDS = 600  # a partial file this old was left by a killed process

_Found = tuple[Path, os.stat_result]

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
        self._last_use_ns = 0
        self._room = 0  # bytes that may be written before the entries are listed again

    def get(self, key: str) -> dict[str, torch.Tensor] | None:
        """The tensors put under `key`, on the CPU. A damaged entry is a miss."""
        path = self._path(key)
        try:
            if not path.is_file():  # opening a pipe would wait for ever
                return None
            tensors, metadata = _FORMAT.read(path)
        except (OSError, TensorFileError):
            return None
        if metadata.get("key") != key:
            return None
        self._mark_used(path)
        return tensors

    def has(self, key: str) -> bool:
        try:
            return self._path(key).is_file()
        except OSError:
            return False

    def discard(self, key: str) -> None:
        _delete(self._path(key))

    @property
    def takes_entries(self) -> bool:
        """As far as is known."""
        return self.limit_bytes > 0 and self.folder not in _warned_folders

    def put(self, key: str, tensors: Mapping[str, torch.Tensor]) -> None:
        """Store the tensors if the disk and the limit allow, evicting the least recently used."""
        path, content = self._path(key), _FORMAT.dumps(tensors, {"key": key})
        if len(content) > self.limit_bytes:
            return
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # Windows heeds this one mode
            if len(content) > self._room:
                self._room = self._make_room(len(content), path)
            if len(content) <= self._room:
                with writing(path, durable=False) as stream:
                    with contextlib.suppress(OSError):  # exFAT has no permissions
                        Path(stream.name).chmod(0o600)
                    stream.write(content)
                self._room -= len(content)
                self._mark_used(path)
        except OSError as error:
            self._warn_once(str(error))

    def info(self) -> CacheInfo:
        entries = [status.st_size for _, status in self._scan()]
        prepared = [status.st_size for _, status in files_in(self.prepared_folder, "*.safetensors")]
        return CacheInfo(len(entries), sum(entries), self.limit_bytes, len(prepared), sum(prepared))

    def clear(self) -> Cleared:
        """Delete the entries and the prepared weights, and no other file."""
        cleared = Cleared()
        for path, status in [*self._scan(), *files_in(self.prepared_folder, "*.safetensors")]:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                cleared.refused[path] = error.strerror or str(error)
            else:
                cleared.files += 1
                cleared.freed_bytes += status.st_size
                _delete(path.with_suffix(USE_SUFFIX))
        self._delete_abandoned_files()
        return cleared

    def _make_room(self, size: int, replaced: Path) -> int:
        """Evict for `size` bytes and some more, and return how many may now be written."""
        self._delete_abandoned_files()
        wanted = max(size, self.limit_bytes // _LISTINGS_A_LIMIT)
        others = [entry for entry in self._scan() if entry[0] != replaced]
        others.sort(key=lambda entry: entry[1].st_mtime_ns)
        return min(evict(others, self.limit_bytes, wanted), wanted)

    def _mark_used(self, path: Path) -> None:
        # Windows' clock can stand still for 16 ms, and its files keep times to 100 ns.
        self._last_use_ns = now = max(time.time_ns(), self._last_use_ns + 100)
        with contextlib.suppress(OSError):
            os.utime(path, ns=(now, now))

    def _delete_abandoned_files(self) -> None:
        for pattern in ("entries/*/*.partial", "prepared/*.partial"):
            for path, status in files_in(self.folder, pattern):
                is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
                if is_old and PARTIAL_NAME.fullmatch(path.name):
                    _delete(path)

    def _scan(self) -> Iterator[_Found]:
        for path, status in files_in(self._entries, "*/*.safetensors"):
            if _KEY.fullmatch(path.stem) and path.stem.startswith(path.parent.name):
                yield path, status

    def _path(self, key: str) -> Path:
        if not _KEY.fullmatch(key):
            raise ValueError(f"A cache key is 2 to 128 lower-case hex digits, not {key!r}.")
        return self._entries / key[0] / f"{key}.safetensors"

    def _warn_once(self, reason: str) -> None:
        if self.folder not in _warned_folders:
            _warned_folders.add(self.folder)
            logger.warning(
                "Glyph Encoder cannot write to its cache in %s: %s. Encoding goes on, but new "
                "results are not kept. Check the folder's free space and permissions.",
                self.folder,
                reason,
            )


def evict(oldest_first: list[_Found], limit: int, wanted: int) -> int:
    """Delete files until `wanted` bytes of the limit are free, and return how many are."""
    free = limit - sum(status.st_size for _, status in oldest_first)
    for path, status in oldest_first:
        if free < wanted <= limit and _delete(path):
            free += status.st_size
            _delete(path.with_suffix(USE_SUFFIX))
    return free


def files_in(folder: Path, pattern: str) -> Iterator[_Found]:
    for path in folder.glob(pattern):
        try:
            status = path.stat()
        except OSError:  # Another process has just evicted it.
            continue
        yield path, status


def _delete(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:  # On Windows, another process has it open or mapped.
        return False
    return True
