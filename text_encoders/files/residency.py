"""Whether mapped weights are in memory, or would have to come from the disk."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import numpy as np
from torch import Tensor

_SAMPLES = 32
_ENOUGH = 0.9  # the share of their pages that must be there


def is_in_memory(tensors: Sequence[Tensor]) -> bool:
    """By a sample, and without touching them. Windows cannot tell, so there it is False."""
    if sys.platform == "win32":
        return False
    mincore, present, total = ctypes.CDLL(None).mincore, 0, 0
    for tensor in tensors[:: max(1, len(tensors) // _SAMPLES)]:
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() - offset, tensor.nbytes + offset
        pages = np.zeros(-(-size // mmap.PAGESIZE), dtype=np.uint8)  # they stay 0 if it fails
        mincore(ctypes.c_void_p(start), ctypes.c_size_t(size), ctypes.c_void_p(pages.ctypes.data))
        present, total = present + int(np.count_nonzero(pages & 1)), total + len(pages)
    return present >= _ENOUGH * total
