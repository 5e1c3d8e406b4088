"""Products in plain torch, for any device."""

import torch
from torch import Tensor

from ..weights import StoredTensor

_TILE_WEIGHTS = 1 << 24  # bounds the temporaries of expanding a tile to about 200 MB


def multiply(x: Tensor, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    """fp32 [rows, in] -> fp32 [rows, out], where the weights are on the device of `x`."""
    x, step = x.to(dtype), max(1, _TILE_WEIGHTS // stored.shape[1])
    tiles = (slice(start, start + step) for start in range(0, stored.shape[0], step))
    # Scaling afterwards keeps fp8 weights exact in bf16.
    parts = [x @ stored.expand(rows, dtype, scaled=False).t() for rows in tiles]
    out = torch.cat(parts, dim=1).float()
    return out if stored.scale is None else out.mul_(stored.scale)
