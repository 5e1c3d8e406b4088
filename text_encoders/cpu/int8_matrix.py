"""int8 matmuls on the CPU, for the `fast` precision.

Weights and activations each get one scale a row. Both are first rotated by a Hadamard matrix in
groups of channels, which leaves their product as it was but spreads the few huge channels of a
language model, which would otherwise use up the whole range. An int8_convrot file already holds
its weights in this form, with a rotation of its own.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import buffers
from ..weights import StoredTensor
from ..weights.rotation import rotate
from . import compiled
from .compiled.layout import ROTATION_GROUP
from .tiled import linear, pad_rows
from .widen import Widener

_TILE_ROWS = 256


@dataclass(frozen=True)
class Int8Matrix:
    values: Tensor  # int8 [out, in], rotated
    scales: Tensor  # fp32 [out]
    rotation: int = 0  # as in `StoredTensor`; 0 stands for our own

    @classmethod
    def as_stored(cls, stored: StoredTensor) -> "Int8Matrix | None":
        """The file's own bytes, if they are rotated at least as widely as ours would be."""
        if stored.rotation < ROTATION_GROUP or stored.scale is None or stored.smoothing is not None:
            return None
        if stored.data.dtype != torch.int8:
            return None
        return cls(stored.data, stored.scale.expand(stored.shape[0]), stored.rotation)

    @classmethod
    def prepare(cls, stored: StoredTensor) -> "Int8Matrix":
        values = torch.empty(stored.shape, dtype=torch.int8)
        scales = torch.empty(len(values), dtype=torch.float32)
        widener = Widener(stored, torch.float32)
        is_mixed = stored.rotation or stored.smoothing is not None  # its columns need undoing too
        parts = [slice(at, at + _TILE_ROWS) for at in range(0, len(values), _TILE_ROWS)]
        tiles = map(stored.dequantize, parts) if is_mixed else widener.tiles(_TILE_ROWS)
        for rows, tile in zip(parts, tiles, strict=True):
            values[rows], scales[rows] = _quantize(tile)
        if not is_mixed:
            stored.scale_output(scales.mul_(math.nan if widener.hides_nan else widener.gain))
        return cls(values, scales)

    @functools.cached_property
    def is_compiled(self) -> bool:
        return compiled.suits(self.values, self.values.shape[1], "int8", torch.int8)

    @functools.cached_property
    def _compiled(self) -> compiled.Matrix:
        values, columns = self.values, self.values.shape[1]
        return compiled.Matrix(
            values, columns, "int8", torch.int8, self.scales, None, self.rotation
        )

    def multiply(self, x: Tensor) -> Tensor:
        """fp32 [rows, in] -> fp32 [rows, out]"""
        if self.is_compiled:
            return self._compiled.multiply(x)
        levels, row_scales = _quantize(x, self.rotation)
        right = pad_rows(levels, torch.int8).t()
        shape = len(self.values), right.shape[1]
        sums = torch._int_mm(self.values, right, out=buffers.empty(*shape, dtype=torch.int32))
        out = buffers.empty(*shape).copy_(sums).mul_(self.scales[:, None])
        return out.t()[: len(x)].mul_(row_scales[:, None])


def _quantize(matrix: Tensor, rotation: int = 0) -> tuple[Tensor, Tensor]:
    """Rotated rows as whole numbers within +-127 (still fp32), and each row's scale."""
    if rotation:
        rotated = rotate(matrix, rotation)
    else:
        group = math.gcd(matrix.shape[1], ROTATION_GROUP)
        rotated = linear(matrix.reshape(-1, group), _hadamard(group)).view(matrix.shape)
    largest = torch.maximum(rotated.amax(dim=1), -rotated.amin(dim=1))
    scales = largest.div_(127).clamp_min_(torch.finfo(torch.float32).tiny)
    return rotated.mul_(scales.reciprocal()[:, None]).round_(), scales


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Sylvester's construction, scaled to be its own inverse and transpose."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)
