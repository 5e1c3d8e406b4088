"""Pushes a file out of RAM, as a diffusion model does to an encoder. Only Linux allows it."""

import ctypes
import mmap
import os
from pathlib import Path

import psutil


def evict(path: Path) -> bool:
    """Returns whether it worked: a file system may have no disk behind it."""
    process = psutil.Process()
    for region in process.memory_maps(grouped=False):  # Linux drops no page that is mapped
        if region.path == str(path):
            start, end = (int(each, 16) for each in region.addr.split("-"))
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_DONTNEED)
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # so that one page is read
        before = process.io_counters().read_bytes
        os.pread(file.fileno(), 1, path.stat().st_size // 2)
    return bool(process.io_counters().read_bytes > before)
