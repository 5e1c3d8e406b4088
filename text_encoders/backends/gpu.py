"""Products on a GPU. A matrix that is not held there is sent for each product."""

import torch
from torch import Tensor

from ..kernels import portable
from ..weights import StoredTensor
from .base import BaseBackend


class GpuBackend(BaseBackend):
    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        with self.fetched(weight) as on_gpu:
            return portable.multiply(x, on_gpu, self.dtype)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
