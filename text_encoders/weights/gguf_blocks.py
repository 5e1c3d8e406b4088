"""Expand GGUF's quantised blocks in plain torch, on any device.

Every format is `step * level - floor`, with one step and floor for each group of 16 or 32 levels.
The levels are unpacked as bytes, so that only the last two or three passes touch floats. Byte
offsets follow the block structures in llama.cpp's `ggml-common.h`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import buffers
from ..errors import WeightFileError


class _Groups(NamedTuple):
    levels: Tensor  # 8-bit integers, [blocks, ...] in the order of the values
    steps: Tensor  # fp32 [blocks, groups]
    floors: Tensor | None = None


def dequantize(blocks: Tensor, ggml_type: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Turn uint8 [rows, bytes] into [rows, columns]: llama.cpp's fp32 values, rounded once."""
    if ggml_type not in _FORMATS:
        raise WeightFileError(
            f"GGUF type {ggml_type} is not supported. Use one of {', '.join(GGML_TYPES)}."
        )
    block_values, block_bytes, unpack = _FORMATS[ggml_type]
    rows, row_bytes = blocks.shape
    columns = row_bytes // block_bytes * block_values
    if blocks.numel() == 0:
        return blocks.new_empty((rows, columns), dtype=dtype)
    levels, steps, floors = unpack(blocks.reshape(-1, block_bytes))
    out = buffers.empty(rows, columns, device=blocks.device)
    values = out.view(levels.shape).copy_(levels).view(*steps.shape, -1).mul_(steps[..., None])
    if floors is not None:
        values.sub_(floors[..., None])
    return out.to(dtype)


def packed_shape(shape: Sequence[int], ggml_type: str) -> tuple[int, int] | None:
    """The shape of the bytes that hold values of this shape, if its rows are whole blocks."""
    block_values, block_bytes, _ = _FORMATS[ggml_type]
    if shape[-1] % block_values:
        return None
    return math.prod(shape[:-1]), shape[-1] // block_values * block_bytes


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _split(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields: each run of bytes gives its lowest fields first, then the next.

    The result is a view, [blocks, runs, fields, run]: torch vectorises only long, contiguous loops.
    """
    fields = buffers.empty(8 // bits, *packed.shape, dtype=torch.uint8, device=packed.device)
    fields[0].copy_(packed)
    for index in range(1, len(fields)):
        torch.bitwise_right_shift(fields[0], index * bits, out=fields[index])
    fields[:-1].bitwise_and_(2**bits - 1)
    return fields.view(len(fields), len(packed), -1, run).permute(1, 2, 0, 3)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    return _split(packed, bits, run).flatten(1)


def _centred(levels: Tensor, middle: int) -> Tensor:
    return levels.view(torch.int8).sub_(middle)


def _five_bit_levels(blocks: Tensor, offset: int) -> Tensor:
    """Q5_0 and Q5_1: a little-endian word of top bits, then the nibbles."""
    shifts = torch.arange(8, dtype=torch.uint8, device=blocks.device)
    top = (blocks[:, offset : offset + 4, None] >> shifts).bitwise_and_(1).flatten(1)
    return _fields(blocks[:, offset + 4 :], 4, 16).add_(top, alpha=16)


def _six_bit_steps_and_floors(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_K and Q5_K: the last four of each kind keep their top bits above the first four."""
    words = blocks[:, 4:16].clone().view(torch.int32).t().contiguous()  # four bytes at a time
    first = words[:2] & 0x3F3F3F3F
    last = torch.stack([words[2], words[2] >> 4]) & 0x0F0F0F0F | (words[:2] >> 2) & 0x30303030
    steps, floors = torch.stack([first, last], dim=2).view(torch.uint8).float()
    return steps.mul_(_half(blocks, 0)), floors.mul_(_half(blocks, 2))


def _q8_0(blocks: Tensor) -> _Groups:
    return _Groups(blocks[:, 2:].view(torch.int8), _half(blocks, 0))


def _q4_0(blocks: Tensor) -> _Groups:
    return _Groups(_centred(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0))


def _q4_1(blocks: Tensor) -> _Groups:
    return _Groups(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), -_half(blocks, 2))


def _q5_0(blocks: Tensor) -> _Groups:
    return _Groups(_centred(_five_bit_levels(blocks, 2), 16), _half(blocks, 0))


def _q5_1(blocks: Tensor) -> _Groups:
    return _Groups(_five_bit_levels(blocks, 4), _half(blocks, 0), -_half(blocks, 2))


def _q2_k(blocks: Tensor) -> _Groups:
    steps, floors = blocks[:, :16] & 15, blocks[:, :16] >> 4
    levels = _fields(blocks[:, 16:80], 2, 32)
    return _Groups(levels, _half(blocks, 80) * steps, _half(blocks, 82) * floors)


def _q3_k(blocks: Tensor) -> _Groups:
    levels = _fields(blocks[:, 32:96], 2, 32).add_(_fields(blocks[:, :32], 1, 32), alpha=4)
    steps = _fields(blocks[:, 96:104], 4, 8).add_(_fields(blocks[:, 104:108], 2, 4), alpha=16)
    return _Groups(_centred(levels, 4), _half(blocks, 108) * _centred(steps, 32))


def _q4_k(blocks: Tensor) -> _Groups:
    return _Groups(_split(blocks[:, 16:], 4, 32), *_six_bit_steps_and_floors(blocks))


def _q5_k(blocks: Tensor) -> _Groups:
    levels = _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16)
    return _Groups(levels, *_six_bit_steps_and_floors(blocks))


def _q6_k(blocks: Tensor) -> _Groups:
    levels = _fields(blocks[:, :128], 4, 64).add_(_fields(blocks[:, 128:192], 2, 32), alpha=16)
    return _Groups(_centred(levels, 32), _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


# Values in a block, bytes in a block, and how to unpack it.
_FORMATS: dict[str, tuple[int, int, Callable[[Tensor], _Groups]]] = {
    "Q8_0": (32, 34, _q8_0),
    "Q4_0": (32, 18, _q4_0),
    "Q4_1": (32, 20, _q4_1),
    "Q5_0": (32, 22, _q5_0),
    "Q5_1": (32, 24, _q5_1),
    "Q2_K": (256, 84, _q2_k),
    "Q3_K": (256, 110, _q3_k),
    "Q4_K": (256, 144, _q4_k),
    "Q5_K": (256, 176, _q5_k),
    "Q6_K": (256, 210, _q6_k),
}
GGML_TYPES = tuple(_FORMATS)
