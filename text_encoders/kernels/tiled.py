"""Floating-point products on the CPU, widening the weights a cache-sized tile at a time."""

import functools
import math

import torch
from torch import Tensor

from ..weights import StoredTensor
from .hardware import has_onednn_linear
from .widen import Widener, hides_nan

_TILE_WEIGHTS_PER_THREAD = 1 << 19
_VECTOR_ROWS = 16  # fp32 sums in an AVX-512 register; a ragged last vector is slower than padding


class TiledMatrix:
    def __init__(self, stored: StoredTensor, dtype: torch.dtype) -> None:
        self._stored, self._dtype = stored, dtype

    @functools.cached_property
    def _hides_nan(self) -> bool:
        return hides_nan(self._stored)

    def multiply(self, x: Tensor) -> Tensor:
        """fp32 [rows, in] -> fp32 [rows, out]"""
        stored, rows = self._stored, len(x)
        if self._hides_nan:
            return x.new_full((rows, stored.shape[0]), math.nan)
        x = pad_rows(x, self._dtype)
        tile_rows = self._tile_rows(len(x))
        widen = Widener(stored, self._dtype, tile_rows)
        # With the weights as the left operand oneDNN reads them in place; on the right it repacks.
        out = x.new_empty(stored.shape[0], len(x))
        for start in range(0, len(out), tile_rows):
            stop = start + tile_rows
            _multiply_into(out[start:stop], widen(start, stop), x)
        result = out.float()
        if stored.scale is not None:
            result.mul_(stored.scale * widen.gain)
        elif widen.gain != 1:
            result.mul_(widen.gain)
        return result.t()[:rows]

    def _tile_rows(self, rows: int) -> int:
        outputs, inputs = self._stored.shape
        if self._stored.data.dtype == self._dtype:
            return outputs
        # Each tile repacks all the activations, so it must outweigh them.
        wanted = max(_TILE_WEIGHTS_PER_THREAD * torch.get_num_threads() // inputs, 2 * rows)
        return min(outputs, math.ceil(wanted / 32) * 32)


def pad_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    padded = x.new_empty(math.ceil(len(x) / _VECTOR_ROWS) * _VECTOR_ROWS, x.shape[1], dtype=dtype)
    padded[: len(x)] = x
    padded[len(x) :] = 0
    return padded


def _multiply_into(out: Tensor, weights: Tensor, x: Tensor) -> None:
    if x.dtype == torch.float32 and has_onednn_linear():
        out.copy_(torch.ops.mkldnn._linear_pointwise(weights, x, None, "none", [], ""))
    else:
        torch.mm(weights, x.t(), out=out)
