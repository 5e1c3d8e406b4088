"""Time, memory, and a process of its own for each side."""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any, TypeVar
from unittest import mock

import psutil

Result = TypeVar("Result")

LONG_RUNS = 2  # the most, for jobs that take about a minute


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def take_turns(runs: int, *timers: Callable[[], float]) -> list[float]:
    """The least that each timer gave. Noise only adds time, and by turns they meet it alike."""
    rounds = [[timer() for timer in timers] for _ in range(runs)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


class Remote:
    """What `build` returns, living in a process of its own until the `with` block ends."""

    _built: Any = None  # in that process

    def __init__(
        self, build: Callable[[], object], variables: Mapping[str, str] | None = None
    ) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, variables or {}):
            self._pool.submit(Remote._build, build).result()

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def call(self, method: str, *arguments: object) -> Any:
        return self._pool.submit(Remote._call, method, arguments).result()

    def timer(self, *job: str) -> Callable[[], float]:
        return lambda: float(self.call("seconds", *job))

    @staticmethod
    def _build(build: Callable[[], object]) -> None:
        Remote._built = build()

    @staticmethod
    def _call(method: str, arguments: tuple[object, ...]) -> Any:
        return getattr(Remote._built, method)(*arguments)


def in_own_process(work: Callable[[], Result]) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def private_bytes(process: psutil.Process) -> int:
    """Memory that no file backs. macOS does not tell it, so there it is all resident memory."""
    if sys.platform == "win32":  # a virtual environment's python.exe is only a launcher
        return sum(each.memory_info().private for each in [process, *process.children()])
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class Peak:
    """While entered, watches how far a reading rises above its value at construction."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._start = read()
        self._watched: set[str] = set()
        self.rise = 0

    def timed(self, work: Callable[[], object], job: str = "") -> float:
        """Watching takes a little time, so only a job's first run is watched."""
        watch = nullcontext() if job in self._watched else self
        self._watched.add(job)
        with watch:
            return seconds_of(work)

    def __enter__(self) -> "Peak":
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(0.02):
            self.rise = max(self.rise, self._read() - self._start)
