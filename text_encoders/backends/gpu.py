"""Products on a GPU. A matrix that is not held there is sent for each product."""

import torch
from torch import Tensor

from ..weights import StoredTensor
from .base import BaseBackend

_TILE_WEIGHTS = 1 << 24  # bounds the temporaries of expanding a tile to about 200 MB


class GpuBackend(BaseBackend):
    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        x, step = x.to(self.dtype), max(1, _TILE_WEIGHTS // weight.shape[1])
        tiles = (slice(start, start + step) for start in range(0, weight.shape[0], step))
        with self.fetched(weight) as on_gpu:
            # Scaling afterwards keeps fp8 weights exact in bf16.
            parts = [x @ on_gpu.expand(rows, self.dtype, scaled=False).t() for rows in tiles]
        out = torch.cat(parts, dim=1).float()
        return out if weight.scale is None else out.mul_(weight.scale)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
