"""Floating-point products on the CPU, widening the weights a cache-sized piece at a time.

Without the compiled kernels, the weights are the left operand, which oneDNN reads in place where it
would repack the right one. Results then lie in memory column by column, and stay that way.
"""

import math

import torch
from torch import Tensor

from .. import buffers
from ..weights import StoredTensor
from . import compiled
from .hardware import has_onednn_linear
from .widen import Widener

_TILE_WEIGHTS_PER_THREAD = 1 << 20
_MOST_TILE_WEIGHTS = 1 << 24
_DIRECT_TILE_ROWS = 4096  # keeps temporaries small enough for the allocator to reuse
_VECTOR_ROWS = 16  # fp32 sums in an AVX-512 register; a ragged last vector is slower than padding


class TiledMatrix:
    def __init__(self, stored: StoredTensor, dtype: torch.dtype) -> None:
        self._stored, self._dtype = stored, dtype
        self._widener = Widener(stored, dtype)
        self._element = stored.ggml_type or str(stored.data.dtype).removeprefix("torch.")
        if stored.block_scales is not None:
            self._element = "nvfp4"

    @property
    def is_compiled(self) -> bool:
        """If so, a row's result has the same bits whatever other rows are multiplied with it."""
        data, (rows, columns) = self._stored.data, self._stored.shape
        return len(data) == rows and compiled.suits(data, columns, self._element, self._dtype)

    def multiply(self, x: Tensor) -> Tensor:
        """fp32 [rows, in] -> fp32 [rows, out]"""
        stored, widener = self._stored, self._widener
        if widener.hides_nan:
            return x.new_full((len(x), stored.shape[0]), math.nan)
        scale = widener.gain if stored.scale is None else stored.scale * widener.gain
        if self.is_compiled:
            x = (
                x
                if stored.smoothing is None
                else torch.mul(x, stored.smoothing, out=buffers.like(x))
            )
            return compiled.multiply(
                x,
                stored.data,
                self._element,
                self._dtype,
                scale,
                stored.block_scales,
                stored.rotation,
            )
        right, step = pad_rows(stored.prepare_input(x), self._dtype), self._tile_rows()
        out = buffers.empty(stored.shape[0], len(right))
        # Repack once, not for each tile.
        if step < len(out) and len(x) > 1 and has_onednn_linear(self._dtype):
            right = torch.ops.mkldnn._reorder_linear_weight(right.contiguous(), step)
        for part, tile in zip(torch.split(out, step), widener.tiles(step), strict=True):
            part.copy_(linear(tile, right))
        out = out.t()[: len(x)]
        return out if stored.scale is None and widener.gain == 1 else out.mul_(scale)

    def _tile_rows(self) -> int:
        if self._stored.data.dtype == self._dtype:
            return _DIRECT_TILE_ROWS
        weights = min(_TILE_WEIGHTS_PER_THREAD * torch.get_num_threads(), _MOST_TILE_WEIGHTS)
        return math.ceil(weights / self._stored.shape[1] / 64) * 64


def linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`"""
    if right.is_mkldnn or (left.dtype == torch.float32 and has_onednn_linear()):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        return product
    return torch.mm(left, right.t(), out=buffers.empty(len(left), len(right), dtype=left.dtype))


def pad_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as `dtype` with rows of zeros below, lying in memory the same way round."""
    if len(x) == 1:  # the empty prompt, for which a matrix-vector product is quicker
        return x.to(dtype).reshape(-1).contiguous()[None]
    rows, width = math.ceil(len(x) / _VECTOR_ROWS) * _VECTOR_ROWS, x.shape[1]
    padded = buffers.empty(rows, width, dtype=dtype)
    if x.stride(1) != 1:
        padded = padded.view(width, rows).t()
    padded[: len(x)] = x
    padded[len(x) :] = 0
    return padded
