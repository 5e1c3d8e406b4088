"""The matrices of `fast`: those that their file holds as int8, and the others prepared once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from ..cache import keys
from ..cache.prepared import PreparedFile
from ..files.header import Outline
from ..models.runner import Advance
from ..prompt.notices import Notice
from ..weights import StoredTensor, Weights
from . import compiled, hardware
from .int8_matrix import Int8Matrix

Progress = Callable[[int, str], AbstractContextManager[Advance]]

_MOST_TRIES = 2  # in one call
_PREPARED_AGAIN = Notice(
    "prepared_again", "The prepared int8 weights were damaged or out of date, and were made again."
)


class PreparedFileChanged(Exception):
    """A pass may have read damaged int8 weights, so its results count for nothing."""


class Int8Weights:
    def __init__(self, weights: Weights, folder: Path) -> None:
        self._weights, self._folder = weights, folder
        self.matrices: dict[StoredTensor, Int8Matrix] = {}  # empty unless they can be used
        self._to_prepare = {
            name: each for name, each in weights.matrices.items() if not Int8Matrix.as_stored(each)
        }
        key = keys.of_prepared(weights)
        self._file = PreparedFile(folder, key, self._outlines(), weights.mmap)
        self._disk_obstacle: str | None = None  # remembered, since each try can take minutes

    def obstacle(self) -> str | None:
        """Why these weights cannot be multiplied in int8 on this CPU, whatever the disk does."""
        matrices = self._weights.matrices.values()
        if self._weights.identity is None:
            return Notice("int8_no_file", "these weights came from no file")
        if any(each.host_state is not None for each in matrices):
            text = "only ComfyUI's own operations can read this file's format"
            return Notice("int8_host_format", text)
        if hardware.torch_multiplies_int8():
            return None
        if reason := compiled.why_not():
            text = "on this CPU int8 needs the compiled kernels ({reason})"
            return Notice("int8_needs_kernels", text, reason=reason)
        if not all(compiled.takes(each.shape, "int8", torch.int8) for each in matrices):
            return Notice("int8_misfit", "no int8 kernel on this CPU takes matrices of these sizes")
        return None

    def open(self, progress: Progress, failures: int) -> list[str]:
        """Fill `matrices`, or leave it empty. Returns the notices. So many passes have failed."""
        folder = str(self._folder)
        obstacle = self.obstacle() or self._disk_obstacle
        if obstacle is None and failures >= _MOST_TRIES:
            text = "its int8 weights in {folder} keep changing"
            obstacle = Notice("int8_changing", text, folder=folder)
        if obstacle is None:
            try:
                return [_PREPARED_AGAIN] if self._open(progress) else []
            except OSError as error:
                text = "its int8 weights cannot be kept in {folder} ({reason})"
                reason = str(error.strerror or error)
                obstacle = Notice("int8_unwritable", text, folder=folder, reason=reason)
                self._disk_obstacle = obstacle
        self.matrices = {}
        return [ran_as_balanced(obstacle)]

    def check_unchanged(self) -> None:
        if self.matrices and not self._file.is_intact():
            raise PreparedFileChanged

    def _open(self, progress: Progress) -> bool:
        """Returns whether a file had to be replaced."""
        file, is_replaced = self._file, False
        if self.matrices and file.is_intact():
            return False
        self.matrices = {}  # Windows cannot replace a file that is mapped
        if not (file.is_intact() or file.open()):
            is_replaced = file.path.exists()
            with progress(len(self._to_prepare), "Preparing int8 weights") as advance:
                file.make(self._prepare(advance), lambda: advance(0))
        made = map(Int8Matrix, file.tensors[::2], file.tensors[1::2])
        stored = self._weights.matrices.values()
        self.matrices = {each: Int8Matrix.as_stored(each) or next(made) for each in stored}
        return is_replaced

    def _outlines(self) -> Iterator[Outline]:
        for name, stored in self._to_prepare.items():
            yield f"{name}.values", torch.int8, stored.shape
            yield f"{name}.scales", torch.float32, stored.shape[:1]

    def _prepare(self, advance: Advance) -> Iterator[Tensor]:
        with self._weights.reading():
            for stored in self._to_prepare.values():
                matrix = Int8Matrix.prepare(stored)
                self._weights.check_unchanged()
                yield from (matrix.values, matrix.scales)
                advance(1)


def ran_as_balanced(reason: str) -> str:
    return Notice("ran_as_balanced", "Precision fast ran as balanced: {reason}.", reason=reason)
