"""Time, memory, and a process of its own for each side."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar
from unittest import mock

import psutil

Result = TypeVar("Result")


def best_seconds(
    work: Callable[[], object], runs: int, before_each: Callable[[], object] = lambda: None
) -> float:
    """Noise only ever adds time, so the shortest run is the one to compare. It is also warm."""
    seconds = []
    for _ in range(runs):
        before_each()
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def in_own_process(
    work: Callable[[], Result], variables: Mapping[str, str] | None = None
) -> Result:
    """`work` and its result must be picklable."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, variables or {}), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work).result()


def private_bytes(process: psutil.Process) -> int:
    """Memory that no file backs. macOS does not tell it, so there it is all resident memory."""
    if sys.platform == "win32":  # a virtual environment's python.exe is only a launcher
        return sum(each.memory_info().private for each in [process, *process.children()])
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class Peak:
    """While entered, watches how far a reading rises above its first value."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._start = read()
        self.rise = 0

    def __enter__(self) -> "Peak":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(0.02):
            self.rise = max(self.rise, self._read() - self._start)
