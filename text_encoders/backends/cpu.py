"""Floating-point products on the CPU, straight from the mapped file."""

from torch import Tensor

from ..kernels import compiled
from ..kernels.int8 import Int8Matrix
from ..kernels.tiled import TiledMatrix
from ..weights import StoredTensor
from .base import BaseBackend


class CpuBackend(BaseBackend):
    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        return self.matrix(weight).multiply(x)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return compiled.attend(queries, keys, values, mask)

    def matrix(self, weight: StoredTensor) -> TiledMatrix | Int8Matrix:
        # Kept with the weights, since it scans an fp8 matrix once for codes that need care.
        return self.residence.derived(
            (weight, self.dtype), lambda: TiledMatrix(self.residence.in_memory(weight), self.dtype)
        )

    def kernels(self) -> str:
        if obstacle := compiled.why_not():
            return f"plain torch, which is slower than the compiled kernels ({obstacle})"
        left_out = {
            weight.storage
            for weight in self.residence.wanted
            if len(weight.shape) == 2
            if self.obstacle(weight) or not self.matrix(weight).is_compiled
        }
        return "compiled" + f", but torch's for {', '.join(sorted(left_out))}" * bool(left_out)
