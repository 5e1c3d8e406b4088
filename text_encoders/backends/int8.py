"""int8 products on the CPU, on matrices that were prepared beforehand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..files.header import Outline
from ..kernels import hardware
from ..kernels.int8 import Int8Matrix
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
        return "these weights came from no file"
    if any(map(Int8Backend.obstacle, weights.matrices.values())):
        return "only ComfyUI's own operations can read this file's format"
    return hardware.why_no_int8()


def outlines(weights: EncoderWeights) -> Iterator[Outline]:
    """Those of the tensors that `prepare` gives."""
    for name, stored in weights.matrices.items():
        yield f"{name}.values", torch.int8, stored.shape
        yield f"{name}.scales", torch.float32, stored.shape[:1]


def prepare(weights: EncoderWeights, after_matrix: Callable[[], object]) -> Iterator[Tensor]:
    for stored in weights.matrices.values():
        matrix = Int8Matrix.prepare(weights.residence.in_memory(stored))
        weights.check_unchanged()
        yield from (matrix.values, matrix.scales)
        after_matrix()


def matrices(weights: EncoderWeights, prepared: Sequence[Tensor]) -> dict[StoredTensor, Int8Matrix]:
    made = map(Int8Matrix, prepared[::2], prepared[1::2])
    return dict(zip(weights.matrices.values(), made, strict=True))
