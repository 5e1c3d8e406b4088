"""Windows counts the touched pages of a mapped file as used, until they leave the working set."""

import ctypes
import sys
from collections.abc import Iterable

from torch import Tensor


def let_go(tensors: Iterable[Tensor]) -> None:
    """Make their pages count as available. They stay in the file cache, and stay valid."""
    if sys.platform == "win32":
        for tensor in tensors:
            # On pages that are not locked, this call does just that, and reports a failure.
            address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
            ctypes.windll.kernel32.VirtualUnlock(address, size)
