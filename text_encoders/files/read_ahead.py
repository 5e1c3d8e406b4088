"""Has the system fetch mapped weights from the disk shortly before a pass reaches them.

Left to page faults, the disk would rest while a block is computed, and the reverse.
"""

import contextlib
import ctypes
import itertools
import mmap
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from .residency import is_in_memory

_WINDOW = 1 << 30  # bytes. Further ahead, a PC short of RAM would drop pages before their use
_PIECE = 16 << 20  # bounds the wait for the threads when a pass ends
_THREADS = 2  # so that the disk has a request while a thread maps what has come
_POPULATE_READ = 22  # Linux's advice, since 5.14, to read the pages and map them


@contextlib.contextmanager
def reading_ahead(tensors: Sequence[Tensor]) -> Iterator[Callable[[Tensor], None]]:
    """They are in the order of their use. Yields what to call with each, as it is used."""
    if not tensors or is_in_memory(tensors):
        yield lambda _: None
        return
    reader = _Reader(tensors)
    threads = [threading.Thread(target=reader.read, daemon=True) for _ in range(_THREADS)]
    for thread in threads:
        thread.start()
    try:
        yield reader.reached
    finally:
        reader.stop()
        for thread in threads:
            thread.join()


class _Reader:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        spans = [(each.data_ptr(), each.nbytes) for each in tensors]
        starts = itertools.accumulate((size for _, size in spans), initial=0)
        # How many bytes are used before each tensor, by its address.
        self._places = {address: at for (address, _), at in zip(spans, starts, strict=False)}
        self._pieces = (
            (self._places[address] + done, address + done, min(_PIECE, size - done))
            for address, size in spans
            for done in range(0, size, _PIECE)
        )
        self._place, self._is_over, self._moved = 0, False, threading.Condition()

    def reached(self, tensor: Tensor) -> None:
        if (place := self._places.get(tensor.data_ptr(), 0)) > self._place:
            with self._moved:
                self._place = place
                self._moved.notify_all()

    def stop(self) -> None:
        with self._moved:
            self._is_over = True
            self._moved.notify_all()

    def read(self) -> None:
        while piece := self._next():
            _prefetch(*piece)

    def _next(self) -> tuple[int, int] | None:
        with self._moved:
            if (piece := next((p for p in self._pieces if p[0] >= self._place), None)) is None:
                return None
            self._moved.wait_for(lambda: self._is_over or piece[0] < self._place + _WINDOW)
            return None if self._is_over else piece[1:]


def _prefetch(address: int, size: int) -> None:
    """Mere advice, which touches nothing, and does no harm if the system refuses it."""
    offset = address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address - offset), ctypes.c_size_t(size + offset)
    if sys.platform == "win32":
        entry, this_process = (ctypes.c_size_t * 2)(start.value, length.value), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.PrefetchVirtualMemory(this_process, ctypes.c_size_t(1), entry, 0)
        return
    advise = ctypes.CDLL(None).madvise
    if sys.platform != "linux" or advise(start, length, _POPULATE_READ):
        advise(start, length, mmap.MADV_WILLNEED)
