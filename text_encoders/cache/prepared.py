"""Qwen's matrices as int8: made once for a file, kept on disk, and mapped from there."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from ..errors import GlyphEncoderError
from ..kernels.int8 import Int8Matrix
from ..models.layers import Linear
from ..runtime import Advance, Runtime
from ..weights.disk import WeightFile
from ..weights.problems import UnusableFile
from ..weights.safetensors_file import read_safetensors

LIMIT_BYTES = 14_000_000_000  # two encoders of the published size, at 6.5 GB each
_SPARE_DISK_BYTES = 1_000_000_000
_METADATA = {"format": "glyph-encoder-int8", "version": "1"}
_PAGE = 4096


class PreparedWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tried = False
        self._obstacle: str | None = None

    def attach(
        self, linears: Mapping[str, Linear], key: str | None, runtime: Runtime
    ) -> str | None:
        """Make the layers multiply in int8 on the CPU, or say what stands in the way."""
        if key is None:
            return "these weights came from no file"
        if any(linear.stored.host_state is not None for linear in linears.values()):
            return "only ComfyUI's own operations can read this file's format"
        if not self._tried:
            try:
                matrices = self._open_or_write(
                    linears, self._folder / f"{key}.safetensors", runtime
                )
            except OSError as error:
                reason = error.strerror or error
                self._obstacle = f"its int8 weights cannot be kept in {self._folder} ({reason})"
            else:
                for name, linear in linears.items():
                    linear.cpu_matrix = matrices[name]
            self._tried = True
        return self._obstacle

    def _open_or_write(
        self, linears: Mapping[str, Linear], path: Path, runtime: Runtime
    ) -> dict[str, Int8Matrix]:
        if (matrices := _open(path, linears)) is not None:
            return matrices
        with (
            runtime.progress(len(linears), "Preparing int8 weights") as advance,
            self._lock(advance),
        ):
            if (matrices := _open(path, linears)) is None:  # another process may have made it
                self._write(path, linears, advance)
                matrices = _open(path, linears)
        if matrices is None:
            raise OSError("the file cannot be read back")
        return matrices

    @contextlib.contextmanager
    def _lock(self, advance: Advance) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._folder / "lock")
        while not lock.is_locked:
            advance(0)  # lets the user cancel the wait
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.5)
        try:
            yield
        finally:
            lock.release()

    def _write(self, path: Path, linears: Mapping[str, Linear], advance: Advance) -> None:
        header, size = _header(linears)
        # Only the lock's holder writes, so one name serves, and a crash leaves one file at most.
        partial = self._folder / "partial.safetensors"
        for stale in (partial, path):
            stale.unlink(missing_ok=True)
        self._make_room(size)
        try:
            with partial.open("wb") as file:
                file.write(header)
                for linear in linears.values():
                    matrix = Int8Matrix.prepare(linear.stored)
                    file.write(matrix.values.numpy().data)
                    file.write(matrix.scales.numpy().data)
                    advance(1)
                file.flush()
                os.fsync(file.fileno())  # too large to checksum at each start, so make it certain
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        files = sorted(self._folder.glob("*.safetensors"), key=lambda file: file.stat().st_mtime)
        excess = size + sum(file.stat().st_size for file in files) - LIMIT_BYTES
        for file in files:
            if excess > 0 and size <= LIMIT_BYTES:
                with contextlib.suppress(PermissionError):  # Windows keeps a mapped file
                    freed = file.stat().st_size
                    file.unlink()
                    excess -= freed
        if excess > 0:
            raise OSError(f"they would pass the limit of {LIMIT_BYTES / 1e9:g} GB")
        if shutil.disk_usage(self._folder).free < size + _SPARE_DISK_BYTES:
            raise OSError(f"they need {(size + _SPARE_DISK_BYTES) / 1e9:.1f} GB of free disk")


def _header(linears: Mapping[str, Linear]) -> tuple[bytes, int]:
    """A safetensors header and the file's size. The package cannot write a tensor at a time."""
    records: dict[str, object] = {"__metadata__": _METADATA}
    end = 0
    for name, linear in linears.items():
        shape = linear.stored.shape
        for part, dtype, size, dims in (
            ("values", "I8", 1, shape),
            ("scales", "F32", 4, shape[:1]),
        ):
            start, end = end, end + size * math.prod(dims)
            records[f"{name}.{part}"] = {
                "dtype": dtype,
                "shape": dims,
                "data_offsets": (start, end),
            }
    text = json.dumps(records).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + end


def _open(path: Path, linears: Mapping[str, Linear]) -> dict[str, Int8Matrix] | None:
    """None if the file is missing, cut off or not what these layers need."""
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    try:
        file = WeightFile(path, use_mmap=True)
        header, _ = _header(linears)
        with file.open() as stream:
            if stream.read(len(header)) != header:
                return None
        entries = read_safetensors(file).entries
        return {
            name: Int8Matrix(entries[f"{name}.values"].load(), entries[f"{name}.scales"].load())
            for name in linears
        }
    except (UnusableFile, GlyphEncoderError):
        return None
