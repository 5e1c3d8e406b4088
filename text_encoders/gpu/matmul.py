"""Multiplies by a stored matrix on a GPU, dequantising at most a tile of it at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights import StoredTensor
from . import kitchen

_TILE_BYTES = 140_000_000  # of dequantised weights: the largest matrix of Qwen2.5-VL-7B, as bf16
_TILE_ROWS = 128  # nvfp4's scales lie in groups of this many rows
_UNPACKING_BYTES = 5  # for each weight of a packed tile, beside the result
_HOST_BYTES = 16  # for each weight of a matrix that ComfyUI dequantises: whole, and to fp32


class Scratch(dict[str, Tensor]):
    """For each purpose, memory that one step after another writes into."""

    def take(self, purpose: str, like: Tensor, dtype: torch.dtype) -> Tensor:
        count = like.numel()
        if purpose not in self or self[purpose].numel() < count:
            self.pop(purpose, None)  # before its successor is made
            self[purpose] = like.new_empty(count, dtype=dtype)
        return self[purpose][:count].view(like.shape)


class Plan(NamedTuple):
    """How to multiply by a matrix, or by any copy of it. A quick GPU waits for our Python."""

    kind: str  # of step
    scale: float  # its one scale goes into the fp32 sums, so that its numbers stay exact in bf16
    tiles: list[slice]
    is_ready: bool  # whether the matmul takes it as it is
    unpacking: str | None  # the kind of step, if comfy-kitchen may dequantise it

    @classmethod
    def of(cls, weight: StoredTensor, dtype: torch.dtype) -> "Plan":
        scale = 1.0 if weight.scale is None or weight.scale.ndim else float(weight.scale)
        unpacking = kitchen.kind_of(weight.data.dtype) if kitchen.may_serve(weight) else None
        tiles, is_ready = _tiles(weight, dtype), _is_ready(weight, dtype)
        return cls(kind_of(weight), scale, tiles, is_ready, unpacking)


def prepare_input(
    x: Tensor, weight: StoredTensor, dtype: torch.dtype, scratch: Scratch | None = None
) -> Tensor:
    """Rounded only once. A smoothed one lasts until the next."""
    if weight.smoothing is None or weight.rotation or scratch is None:
        return weight.prepare_input(x).to(dtype)
    return torch.mul(x, weight.smoothing, out=scratch.take("input", x, dtype))


def kind_of(weight: StoredTensor) -> str:
    """Names all that decides which kernels multiply by it."""
    rows = " with a scale for each row" * kitchen.has_row_scales(weight)
    return f"multiply by {weight.storage}{rows}{', smoothed' * (weight.smoothing is not None)}"


def matmul(
    prepared: Tensor, weight: StoredTensor, scratch: Scratch | None = None, plan: Plan | None = None
) -> Tensor:
    parts, dtype, scratch = [], prepared.dtype, Scratch() if scratch is None else scratch
    plan = plan or Plan.of(weight, dtype)
    for rows in plan.tiles:
        tile = weight.data if plan.is_ready else None
        if plan.unpacking:
            tile = kitchen.dequantize(weight, rows if len(plan.tiles) > 1 else None, dtype)
        tile = (_dequantize(weight, rows, dtype, scratch) if tile is None else tile).t()
        if plan.scale == 1:
            parts.append(torch.mm(prepared, tile))
        else:
            parts.append(torch.addmm(prepared[:1, :1], prepared, tile, beta=0, alpha=plan.scale))
        del tile  # before the next is made
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def dequantizing_bytes(weight: StoredTensor, dtype: torch.dtype) -> int:
    """The most VRAM that a matmul takes to dequantise this matrix."""
    if weight.host_state is not None:
        return math.prod(weight.shape) * _HOST_BYTES
    if _is_ready(weight, dtype):
        return 0
    weights = min(_tiles(weight, dtype)[0].stop, weight.shape[0]) * weight.shape[1]
    unpacking = _UNPACKING_BYTES if weight.data.dtype == torch.uint8 else 0
    if weight.codebook is not None:  # its levels are rounded in fp32
        unpacking += torch.float32.itemsize
    copies = 2 if kitchen.has_row_scales(weight) and weight.data.dtype != torch.int8 else 1
    return weights * (copies * dtype.itemsize + unpacking)


def _dequantize(weight: StoredTensor, rows: slice, dtype: torch.dtype, scratch: Scratch) -> Tensor:
    if weight.scale is None or not weight.scale.ndim:
        return weight.dequantize(rows, dtype, scaled=False)
    is_int8 = weight.data.dtype == torch.int8  # which torch multiplies as it is, unlike fp8
    numbers = weight.data[rows] if is_int8 else weight.dequantize(rows, dtype, scaled=False)
    return torch.mul(numbers, weight.scale[rows, None], out=scratch.take("tile", numbers, dtype))


def _is_ready(weight: StoredTensor, dtype: torch.dtype) -> bool:
    return weight.data.dtype == dtype and not kitchen.has_row_scales(weight)


def _tiles(weight: StoredTensor, dtype: torch.dtype) -> list[slice]:
    """As few as may be, and of equal size."""
    rows = weight.shape[0]
    size = 0 if _is_ready(weight, dtype) else math.prod(weight.shape) * dtype.itemsize
    step = math.ceil(rows / max(1, math.ceil(size / _TILE_BYTES)) / _TILE_ROWS) * _TILE_ROWS
    return [slice(start, start + step) for start in range(0, rows, step)]
