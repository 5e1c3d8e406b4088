"""A weight file's bytes, shared between all who open it, and the facts that show it changed."""

import hashlib
import mmap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ..errors import WeightFileError
from .problems import UnusableFile

_HEAD_BYTES = 256 * 1024  # the published headers take about 90 kB
_SAMPLES, _SAMPLE_BYTES = 8, 4096

# Tensors own these buffers, so a mapping closes, and Windows unlocks its file, with the last one.
_mappings: WeakValueDictionary[tuple[object, ...], mmap.mmap] = WeakValueDictionary()
_copies: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


@dataclass(frozen=True)
class Stamp:
    """What the file system said about a file when it was opened."""

    path: Path
    size: int
    # Inode, modification time and change time. Copying tools can restore only the second.
    version: tuple[int, int, int]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        facts = path.stat()
        return cls(path, facts.st_size, (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns))

    def check_unchanged(self) -> None:
        try:
            if Stamp.of(self.path) == self:
                return
            event = "changed on disk"
        except OSError:
            event = "was moved or deleted"
        raise WeightFileError(
            f"{self.path.name} {event} after it was loaded. Reload the encoder: in ComfyUI, run "
            "the workflow again."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explain the operating system's errors."""
    try:
        yield
    except FileNotFoundError as error:
        state = "is a link whose target is missing" if path.is_symlink() else "does not exist"
        raise UnusableFile(f"{path} {state}.") from error
    except OSError as error:
        raise UnusableFile(f"{path} cannot be read: {error.strerror or error}.") from error


def identify(label: str, stamps: Iterable[Stamp]) -> str:
    """A digest that changes with the files, from their stamps, headers and a few samples."""
    digest = hashlib.sha256(label.encode())
    for stamp in stamps:
        digest.update(repr((stamp.size, stamp.version)).encode())
        with reading(stamp.path), stamp.path.open("rb") as stream:
            digest.update(stream.read(_HEAD_BYTES))
            for sample in range(1, _SAMPLES + 1):
                stream.seek(max(0, stamp.size * sample // _SAMPLES - _SAMPLE_BYTES))
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class WeightFile:
    """One file on disk. Nothing is mapped or copied until a tensor is asked for."""

    def __init__(self, path: Path, use_mmap: bool) -> None:
        with reading(path):
            self.stamp = Stamp.of(path)
            self._key = (path.resolve(), self.stamp.size, self.stamp.version)
        if not path.is_file():
            raise UnusableFile(f"{path} is not a regular file.")
        self.path, self.name, self.size = path, path.name, self.stamp.size
        self.use_mmap = use_mmap
        self._mapping: mmap.mmap | None = None

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with reading(self.path), self.path.open("rb") as stream:
            yield stream

    def tensor(self, start: int, length: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        """A tensor whose storage spans just these bytes. Writing into it is never allowed."""
        if length == 0:
            return torch.empty(shape, dtype=dtype)
        # Vectorised kernels assume aligned elements, which some home-made writers do not give.
        if not self.use_mmap or start % dtype.itemsize:
            return torch.frombuffer(self._copy(start, length), dtype=dtype).view(shape)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            count = length // dtype.itemsize
            return torch.frombuffer(self._map(), dtype=dtype, offset=start, count=count).view(shape)

    def _map(self) -> mmap.mmap:
        # Read-only, unlike the safetensors package's copy-on-write mapping, which Windows charges
        # in full against the page file.
        if self._mapping is None:
            self._mapping = _mappings.get(self._key)
        if self._mapping is None:
            with self.open() as stream:
                self.stamp.check_unchanged()
                self._mapping = mmap.mmap(stream.fileno(), self.size, access=mmap.ACCESS_READ)
            _mappings[self._key] = self._mapping
        return self._mapping

    def _copy(self, start: int, length: int) -> Any:
        key = (*self._key, start, length)
        buffer = _copies.get(key)
        if buffer is None:
            buffer = np.empty(length, dtype=np.uint8)
            with reading(self.path), self.path.open("rb") as stream:
                stream.seek(start)
                stream.readinto(buffer.data)
            self.stamp.check_unchanged()
            _copies[key] = buffer
        return buffer
