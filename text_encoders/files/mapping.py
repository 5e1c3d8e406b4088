"""A file's bytes as tensors, shared between all who open it."""

import mmap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ..errors import UnusableFile
from .identity import Stamp, reading

# Tensors own these buffers, so a mapping closes, and Windows unlocks its file, with the last one.
_mappings: WeakValueDictionary[tuple[object, ...], mmap.mmap] = WeakValueDictionary()
_copies: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


class WeightFile:
    """One file on disk. Nothing is mapped or copied until a tensor is asked for."""

    def __init__(self, path: Path, use_mmap: bool) -> None:
        with reading(path):
            stamp = Stamp.of(path)
            if not path.is_file():
                raise UnusableFile(f"{path} is not a regular file.")
            self.stamp = stamp.sampled()
            self._key = (path.resolve(), stamp.size, stamp.version)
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


def place_of(tensor: Tensor) -> tuple[Path, int] | None:
    """The file and the offset of a mapped tensor."""
    for (path, *_), mapping in list(_mappings.items()):
        offset = tensor.data_ptr() - np.frombuffer(mapping, np.uint8).ctypes.data
        if 0 <= offset < len(mapping):
            return Path(str(path)), offset
    return None
