"""int8 products on the CPU, on matrices that their file holds so, or that were prepared."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..files.header import Outline
from ..kernels import compiled, hardware
from ..kernels.int8 import Int8Matrix
from ..prompt.notices import Notice
from ..weights import EncoderWeights, StoredTensor
from .cpu import CpuBackend


@dataclass(kw_only=True)
class Int8Backend(CpuBackend):
    matrices: Mapping[StoredTensor, Int8Matrix]

    def matrix(self, weight: StoredTensor) -> Int8Matrix:
        return self.matrices[weight]


def obstacle(weights: EncoderWeights) -> str | None:
    """Why these weights cannot be multiplied in int8 on this CPU."""
    if weights.identity is None:
        return Notice("int8_no_file", "these weights came from no file")
    if any(map(Int8Backend.obstacle, weights.matrices.values())):
        return Notice(
            "int8_host_format", "only ComfyUI's own operations can read this file's format"
        )
    if hardware.torch_multiplies_int8():
        return None
    if reason := compiled.why_not():
        text = "on this CPU int8 needs the compiled kernels ({reason})"
        return Notice("int8_needs_kernels", text, reason=reason)
    if not all(
        compiled.takes(each.shape, "int8", torch.int8) for each in weights.matrices.values()
    ):
        return Notice("int8_misfit", "no int8 kernel on this CPU takes matrices of these sizes")
    return None


def outlines(weights: EncoderWeights) -> Iterator[Outline]:
    """Those of the tensors that `prepare` gives."""
    for name, stored in _to_prepare(weights).items():
        yield f"{name}.values", torch.int8, stored.shape
        yield f"{name}.scales", torch.float32, stored.shape[:1]


def prepare(weights: EncoderWeights, after_matrix: Callable[[], object]) -> Iterator[Tensor]:
    for stored in _to_prepare(weights).values():
        matrix = Int8Matrix.prepare(weights.residence.in_memory(stored))
        weights.check_unchanged()
        yield from (matrix.values, matrix.scales)
        after_matrix()


def matrices(weights: EncoderWeights, prepared: Sequence[Tensor]) -> dict[StoredTensor, Int8Matrix]:
    made = map(Int8Matrix, prepared[::2], prepared[1::2])
    return {each: Int8Matrix.as_stored(each) or next(made) for each in weights.matrices.values()}


def _to_prepare(weights: EncoderWeights) -> dict[str, StoredTensor]:
    return {name: each for name, each in weights.matrices.items() if not Int8Matrix.as_stored(each)}
