"""Dequantise NVIDIA's 4-bit floats in plain torch, on any device.

A byte holds two codes, the first in its upper half. Each block of 16 in a row shares an e4m3 scale.
The scales lie in cuBLAS's order: in tiles of 128 rows by 4 blocks, and within a tile by the row's
number modulo 32, then by its quarter of the tile, then by the block.
"""

import math

import torch
from torch import Tensor

from .constants import constant, look_up

BLOCK = 16
TILE_ROWS, TILE_BLOCKS, QUARTER = 128, 4, 32
VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_PAIRS = {2: torch.int32, 4: torch.int64}  # one lookup gives both values of a byte


def scale_count(rows: int, columns: int) -> int:
    tiles = math.ceil(rows / TILE_ROWS) * math.ceil(columns / BLOCK / TILE_BLOCKS)
    return tiles * TILE_ROWS * TILE_BLOCKS


def dequantize(
    data: Tensor, block_scales: Tensor, rows: slice | Tensor, dtype: torch.dtype
) -> Tensor:
    """Codes times block scales. These have six digits at most, so even bf16 holds them exactly."""
    codes, blocks = data[rows], data.shape[1] * 2 // BLOCK
    tiles = block_scales.view(-1, math.ceil(blocks / TILE_BLOCKS), QUARTER, 4, TILE_BLOCKS)
    tiles, book = tiles.permute(0, 3, 2, 1, 4), constant(_e4m3_values, data.device, dtype)
    if isinstance(rows, Tensor):
        scales = look_up(book, tiles[rows // TILE_ROWS, rows // QUARTER % 4, rows % QUARTER])
    else:
        first, skipped = divmod(rows.indices(len(data))[0], TILE_ROWS)
        scales = look_up(book, tiles[first : first + math.ceil((skipped + len(codes)) / TILE_ROWS)])
        scales = scales.flatten(0, 2)[skipped : skipped + len(codes)]
    values = look_up(constant(_pairs, data.device, dtype), codes).view(dtype)
    values.view(len(codes), blocks, BLOCK).mul_(scales.flatten(1)[:, :blocks, None])
    return values


def _e4m3_values(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).to(dtype)


def _pairs(dtype: torch.dtype) -> Tensor:
    values = torch.tensor(VALUES, dtype=dtype)
    return torch.cartesian_prod(values, values).view(_PAIRS[dtype.itemsize]).flatten()
