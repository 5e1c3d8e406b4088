"""Tensors that are costly to make and too large to read at each use: written once, then mapped.

The last tensor holds a CRC-32 of each of the others, which are checked when the file is opened.
After that, a look at its stamp shows whether it has been touched.
"""

import contextlib
import math
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import torch
from torch import Tensor

from ..errors import UnusableFile, WeightFileError
from ..files.atomic import PARTIAL_NAME, writing
from ..files.header import Outline, encode_header, header_for
from ..files.identity import Stamp
from ..files.mapping import WeightFile
from .store import USE_SUFFIX, evict, files_in

LIMIT_BYTES = 14_000_000_000  # two encoders of the published size, at 6.5 GB each
_SPARE_DISK_BYTES = 1_000_000_000
_METADATA = {"format": "glyph-encoder-int8", "version": "2"}
_PAGE = 4096


class PreparedFile:
    def __init__(self, folder: Path, key: str, outlines: Iterable[Outline], use_mmap: bool) -> None:
        self.path = folder / f"{key}.safetensors"
        self.tensors: list[Tensor] = []
        self._use_mmap = use_mmap
        self._stamp: Stamp | None = None
        self._outlines = list(outlines)
        self._is_needless = not self._outlines  # with nothing to hold, it is never written
        self._outlines.append(("checksums", torch.int64, (len(self._outlines),)))
        self._header = encode_header(header_for(self._outlines, _METADATA), _PAGE)
        sizes = [math.prod(shape) * dtype.itemsize for _, dtype, shape in self._outlines]
        self._size = len(self._header) + sum(sizes)

    def is_intact(self) -> bool:
        """Whether it is open, and `tensors` are still what was checked then."""
        return self._is_needless or (self._stamp is not None and self._stamp.change() is None)

    def open(self) -> bool:
        """False if the file is missing or damaged. It reads all of the file."""
        self.tensors, self._stamp = [], None  # Windows cannot replace a file that is mapped
        with contextlib.suppress(UnusableFile, WeightFileError):
            file = WeightFile(self.path, self._use_mmap)
            if tensors := self._read(file):
                self.tensors, self._stamp = tensors, file.stamp
                with contextlib.suppress(OSError):
                    self.path.with_suffix(USE_SUFFIX).touch()
        return self.is_intact()

    def make(self, tensors: Iterable[Tensor], while_waiting: Callable[[], object]) -> None:
        """Write the file and open it, unless another process does so first. Raises `OSError`."""
        with self._lock(while_waiting):
            if not self.open():
                self._make_room()
                self._write(tensors)
                if not self.open():
                    raise OSError("the file cannot be read back")

    def _read(self, file: WeightFile) -> list[Tensor] | None:
        with file.open() as stream:
            if file.size != self._size or stream.read(len(self._header)) != self._header:
                return None
        tensors, start = [], len(self._header)
        for _, dtype, shape in self._outlines:
            tensors.append(file.tensor(start, math.prod(shape) * dtype.itemsize, dtype, shape))
            start += tensors[-1].nbytes
        expected = tensors.pop().tolist()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            found = list(pool.map(zlib.crc32, map(_bytes_of, tensors)))
        return tensors if found == expected else None

    def _write(self, tensors: Iterable[Tensor]) -> None:
        with writing(self.path) as stream:
            stream.write(self._header)
            checksums = []
            for data in map(_bytes_of, tensors):
                stream.write(data)
                checksums.append(zlib.crc32(data))
            stream.write(_bytes_of(torch.tensor(checksums)))

    @contextlib.contextmanager
    def _lock(self, while_waiting: Callable[[], object]) -> Iterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.with_name("lock"))
        while not lock.is_locked:
            while_waiting()  # lets the user cancel
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.5)
        try:
            yield
        finally:
            lock.release()

    def _make_room(self) -> None:
        folder, size = self.path.parent, self._size
        # Only the lock's holder writes, so a partial file was left by a killed process.
        for file in folder.iterdir():
            if file == self.path or PARTIAL_NAME.fullmatch(file.name):
                file.unlink()
        files = sorted(files_in(folder, "*.safetensors"), key=lambda file: _last_use(file[0]))
        if evict(files, LIMIT_BYTES, size) < size:
            raise OSError(f"they would pass the limit of {LIMIT_BYTES / 1e9:g} GB")
        if shutil.disk_usage(folder).free < size + _SPARE_DISK_BYTES:
            raise OSError(f"they need {(size + _SPARE_DISK_BYTES) / 1e9:.1f} GB of free disk")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.numpy().data


def _last_use(path: Path) -> float:
    mark = path.with_suffix(USE_SUFFIX)
    return (mark if mark.exists() else path).stat().st_mtime
