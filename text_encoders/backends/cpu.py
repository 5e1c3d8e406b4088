"""Floating-point products on the CPU, straight from the mapped file."""

from torch import Tensor

from ..kernels import compiled
from ..kernels.int8 import Int8Matrix
from ..kernels.tiled import TiledMatrix
from ..prompt.notices import Notice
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
            text = "plain torch, which is slower than the compiled kernels ({reason})"
            return Notice("kernels_plain", text, reason=obstacle)
        left_out = {
            weight.storage
            for weight in self.residence.wanted
            if len(weight.shape) == 2
            if self.obstacle(weight) or not self.matrix(weight).is_compiled
        }
        if not left_out:
            return Notice("kernels_compiled", "compiled")
        formats = ", ".join(sorted(left_out))
        return Notice("kernels_mixed", "compiled, but torch's for {formats}", formats=formats)
