"""Products in plain torch, for any device."""

import torch
from torch import Tensor

from ..weights import StoredTensor
from ..weights.gguf_blocks import dequantize

_TILE_WEIGHTS = 1 << 24  # bounds the temporaries of expanding a tile to about 200 MB


def expand(data: Tensor, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    """Rows of `stored.data`, or of a copy on another device, as numbers before `stored.scale`."""
    return data.to(dtype) if stored.ggml_type is None else dequantize(data, stored.ggml_type, dtype)


def multiply(x: Tensor, data: Tensor, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    """fp32 [rows, in] -> fp32 [rows, out], where `data` is `stored.data` on the device of `x`."""
    x = x.to(dtype)
    tiles = torch.split(data, max(1, _TILE_WEIGHTS // stored.shape[1]))
    out = torch.cat([x @ expand(tile, stored, dtype).t() for tile in tiles], dim=1).float()
    # Scaling afterwards keeps fp8 weights exact in bf16.
    return out if stored.scale is None else out.mul_(stored.scale)
