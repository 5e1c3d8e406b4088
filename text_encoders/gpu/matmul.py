"""Multiplies by a stored matrix on a GPU, dequantising at most a tile of it at a time."""

import math

import torch
from torch import Tensor

from ..weights import StoredTensor

_TILE_BYTES = 140_000_000  # of dequantised weights: the largest matrix of Qwen2.5-VL-7B, as bf16
_TILE_ROWS = 128  # nvfp4's scales lie in groups of this many rows
_UNPACKING_BYTES = 5  # for each weight of a GGUF or nvfp4 tile, beside the result


def prepare_input(x: Tensor, weight: StoredTensor, dtype: torch.dtype) -> Tensor:
    is_mixed = weight.rotation or weight.smoothing is not None
    return (weight.prepare_input(x.float()) if is_mixed else x).to(dtype)


def matmul(prepared: Tensor, weight: StoredTensor) -> Tensor:
    """The scale stays out of the weights, which are then exact in bf16."""
    tiles = (
        weight.expand(rows, prepared.dtype, scaled=False) for rows in _tiles(weight, prepared.dtype)
    )
    parts = [torch.mm(prepared, tile.t()) for tile in tiles]
    return weight.scale_output(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])


def dequantizing_bytes(weight: StoredTensor, dtype: torch.dtype) -> int:
    """The most VRAM that a matmul takes to dequantise this matrix."""
    if weight.data.dtype == dtype:
        return 0
    weights = min(_tiles(weight, dtype)[0].stop, weight.shape[0]) * weight.shape[1]
    is_packed = weight.data.dtype == torch.uint8
    return weights * (dtype.itemsize + _UNPACKING_BYTES * is_packed)


def _tiles(weight: StoredTensor, dtype: torch.dtype) -> list[slice]:
    """As few as may be, and of equal size."""
    rows = weight.shape[0]
    size = 0 if weight.data.dtype == dtype else math.prod(weight.shape) * dtype.itemsize
    step = math.ceil(rows / max(1, math.ceil(size / _TILE_BYTES)) / _TILE_ROWS) * _TILE_ROWS
    return [slice(start, start + step) for start in range(0, rows, step)]
