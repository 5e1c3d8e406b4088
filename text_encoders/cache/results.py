"""Finished results on disk, each in the form of a conditioning.

One thread writes the large ones, so that nobody waits for the disk. Python lets it finish at exit.
"""

import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from ..conditioning_file import Conditioning, ConditioningFileError, pack, unpack
from . import keys
from .keys import Route
from .store import DiskStore

Tensors = dict[str, torch.Tensor]

_STRUCTURE = "structure"  # the tensor that holds the JSON
_MOST_UNWRITTEN_BYTES = 256_000_000  # beyond this, an encode does wait
_SMALL_BYTES = 1_000_000  # such as a text. It takes a millisecond, and then survives a crash


class _Write(NamedTuple):
    name: str
    size: int
    future: Future[None]


class _Writer:
    """Shared by all loaders, so that each finds what another has just put."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._thread = ThreadPoolExecutor(1, "glyph-encoder-cache")
        self._writes = deque[_Write]()

    def submit(self, store: DiskStore, name: str, tensors: Tensors) -> None:
        writes = self._writes
        while writes and (
            writes[0].future.done() or sum(each.size for each in writes) > _MOST_UNWRITTEN_BYTES
        ):
            writes.popleft().future.result()
        size = sum(each.nbytes for each in tensors.values())
        if size < _SMALL_BYTES and not writes:
            store.put(name, tensors)
        else:
            future = self._thread.submit(_write, store, name, tensors, _versions(tensors))
            writes.append(_Write(name, size, future))

    def wait(self, name: str | None = None) -> None:
        """For the entry of this name, or else for all."""
        for each in list(self._writes):
            if name in (None, each.name):
                each.future.result()


def _write(store: DiskStore, name: str, tensors: Tensors, versions: list[int]) -> None:
    store.put(name, tensors)
    if _versions(tensors) != versions:
        store.discard(name)


def _versions(tensors: Tensors) -> list[int]:
    return [each._version for each in tensors.values() if not each.is_inference()]


_writer = _Writer()
if hasattr(os, "register_at_fork"):  # a child has no thread but its own
    os.register_at_fork(after_in_child=_writer.reset)


def finish_writing() -> None:
    _writer.wait()


class ResultCache:
    def __init__(self, store: DiskStore) -> None:
        self.store = store

    def get(self, key: str, routes: Iterable[Route]) -> tuple[Conditioning, Route] | None:
        """What was put under the first of these routes that has anything. It is on the CPU."""
        for route in routes:
            _writer.wait(name := keys.of_result(key, route))
            if tensors := self.store.get(name):
                return unpack(tensors.pop(_STRUCTURE).numpy().tobytes().decode(), tensors), route
        return None

    def has(self, key: str, routes: Iterable[Route]) -> bool:
        """Without reading it, so a damaged entry counts too."""
        for route in routes:
            _writer.wait(name := keys.of_result(key, route))
            if self.store.has(name):
                return True
        return False

    def put(self, key: str, route: Route, result: Conditioning, copy: bool = True) -> None:
        """Unless it holds something that no file can. The caller may then write into it.

        Without `copy`, that loses the entry, and torch must count the writes: no inference tensors.
        """
        try:
            structure, tensors = pack(result)
        except ConditioningFileError:
            return
        copies = {name: it.detach().to("cpu", copy=copy) for name, it in tensors.items()}
        copies[_STRUCTURE] = torch.frombuffer(bytearray(structure.encode()), dtype=torch.uint8)
        _writer.submit(self.store, keys.of_result(key, route), copies)
