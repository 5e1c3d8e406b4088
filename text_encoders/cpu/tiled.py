"""Matmuls in fp32 or 16 bits on the CPU, widening the weights a cache-sized piece at a time.

Without the compiled kernels, the weights are the left operand, which oneDNN reads in place where it
would repack the right one. Results then lie in memory column by column, and stay that way.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import buffers
from ..weights import StoredTensor
from . import compiled
from .compiled.layout import COLUMN_MULTIPLE, ROW_MULTIPLE
from .hardware import cpu_has_bf16, has_onednn_linear
from .widen import Widener

_TILE_WEIGHTS_PER_THREAD = 1 << 20
_MOST_TILE_WEIGHTS = 1 << 24
_DIRECT_TILE_ROWS = 4096  # keeps temporaries small enough for the allocator to reuse
_VECTOR_ROWS = 16  # fp32 sums in an AVX-512 register; a ragged last vector is slower than padding


def matmul_dtype(precision: str) -> torch.dtype:
    """The type in which the CPU multiplies stored matrices."""
    if precision == "exact":
        return torch.float32
    if cpu_has_bf16():
        return torch.bfloat16
    return torch.float32 if compiled.why_not() else torch.int16


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type for a matrix that is left to torch, which has no quick int16 matmul."""
    return dtype if dtype.is_floating_point else torch.float32


class TiledMatrix:
    def __init__(self, stored: StoredTensor, dtype: torch.dtype) -> None:
        self._stored, self._dtype = stored, dtype
        self._widener = Widener(stored, float_dtype(dtype))
        self._element = _element_of(stored)

    @functools.cached_property
    def is_compiled(self) -> bool:
        """If so, a row's result has the same bits whatever other rows are multiplied with it."""
        data, (rows, columns) = self._stored.data, self._stored.shape
        return len(data) == rows and compiled.suits(data, columns, self._element, self._dtype)

    def multiply(self, x: Tensor) -> Tensor:
        """fp32 [rows, in] -> fp32 [rows, out]"""
        stored, widener = self._stored, self._widener
        if widener.hides_nan:
            return x.new_full((len(x), stored.shape[0]), math.nan)
        if self.is_compiled:
            if stored.smoothing is not None:
                x = torch.mul(x, stored.smoothing, out=buffers.like(x))
            return self._compiled.multiply(x)
        if self._dtype == torch.int16 and (padded := self._padded()) is not None:
            x = _with_zeros(stored.prepare_input(x), len(x), padded.shape[1])
            out = TiledMatrix(padded, self._dtype).multiply(x)[:, : stored.shape[0]]
            return stored.scale_output(out)
        dtype = float_dtype(self._dtype)
        right, step = pad_rows(stored.prepare_input(x), dtype), self._tile_rows(dtype)
        out = buffers.empty(stored.shape[0], len(right))
        # Repack once, not for each tile.
        if step < len(out) and len(x) > 1 and has_onednn_linear(dtype):
            right = torch.ops.mkldnn._reorder_linear_weight(right.contiguous(), step)
        for part, tile in zip(torch.split(out, step), widener.tiles(step), strict=True):
            part.copy_(linear(tile, right))
        out = out.t()[: len(x)]
        return out if stored.scale is None and widener.gain == 1 else out.mul_(self._scale)

    def for_one_token(self, may_round: bool) -> Callable[[Tensor], Tensor]:
        """`multiply` for one row: quicker, and with other last bits. It may round the row."""
        if self._widener.hides_nan or not self.is_compiled:
            return self.multiply
        multiply, smoothing = self._compiled.for_one_token(may_round), self._stored.smoothing
        return multiply if smoothing is None else lambda x: multiply(x * smoothing)

    @property
    def _scale(self) -> Tensor | float:
        scale, gain = self._stored.scale, self._widener.gain
        return gain if scale is None else scale * gain

    @functools.cached_property
    def _compiled(self) -> compiled.Matrix:
        stored = self._stored
        return compiled.Matrix(
            stored.data,
            stored.shape[1],
            self._element,
            self._dtype,
            self._scale,
            stored.block_scales,
            stored.rotation,
            stored.codebook,
        )

    def _padded(self) -> StoredTensor | None:
        """A copy of a size that the kernels take, for one matmul.

        Vision towers have matrices 3,420 and 4,304 wide, which torch would multiply in fp32.
        """
        data, (rows, columns) = self._stored.data, self._stored.shape
        shape = rows + -rows % ROW_MULTIPLE, columns + -columns % COLUMN_MULTIPLE
        if data.shape != (rows, columns) or not compiled.takes(shape, self._element, self._dtype):
            return None
        return StoredTensor(_with_zeros(data, *shape), shape)

    def _tile_rows(self, dtype: torch.dtype) -> int:
        if self._stored.data.dtype == dtype:
            return _DIRECT_TILE_ROWS
        weights = min(_TILE_WEIGHTS_PER_THREAD * torch.get_num_threads(), _MOST_TILE_WEIGHTS)
        return math.ceil(weights / self._stored.shape[1] / 64) * 64


def _element_of(stored: StoredTensor) -> str:
    """The kernels' name for the format, whether or not they have it."""
    if stored.block_scales is None:
        return stored.ggml_type or str(stored.data.dtype).removeprefix("torch.")
    if stored.is_nvfp4 or stored.block_scales.dtype != torch.uint8:
        return stored.storage
    return f"{stored.storage}/{stored.shape[1] // stored.block_scales.shape[1]}"


def linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`"""
    if right.is_mkldnn or (left.dtype == torch.float32 and has_onednn_linear()):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        return product
    return torch.mm(left, right.t(), out=buffers.empty(len(left), len(right), dtype=left.dtype))


def _with_zeros(matrix: Tensor, rows: int, columns: int) -> Tensor:
    padded = buffers.empty(rows, columns, dtype=matrix.dtype).zero_()
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded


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
