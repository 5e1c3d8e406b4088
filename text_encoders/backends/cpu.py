"""Products in fp32 or 16 bits on the CPU, straight from the mapped file."""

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

    def operands(self, weight: StoredTensor) -> compiled.Operands | None:
        if self.obstacle(weight):
            return None
        if len(weight.shape) == 2:
            return self.matrix(weight).operands
        return self.residence.derived((weight, "operands"), lambda: self._vector_operands(weight))

    def matrix(self, weight: StoredTensor) -> TiledMatrix | Int8Matrix:
        # Kept with the weights, since it scans a matrix once for int16 steps and odd fp8 codes.
        return self.residence.derived(
            (weight, self.dtype), lambda: TiledMatrix(self.residence.in_memory(weight), self.dtype)
        )

    def kernels(self) -> str:
        if obstacle := compiled.why_not():
            text = "plain torch, which is slower than the compiled kernels ({reason})"
            return Notice("kernels_plain", text, reason=obstacle)
        if formats := ", ".join(sorted(self._left_to_torch())):
            return Notice("kernels_mixed", "compiled, but torch's for {formats}", formats=formats)
        return Notice("kernels_compiled", "compiled")

    def is_repeatable(self) -> bool:
        """Whether a row's bits depend on no other row of its pass, nor on the threads.

        That takes the compiled attention too, which serves heads of any multiple of 64.
        """
        return compiled.why_not() is None and not self._left_to_torch()

    def _vector_operands(self, weight: StoredTensor) -> compiled.Operands | None:
        values = self.values(weight, self.device)
        is_lasting = values is self.residence.in_memory(weight).data
        return compiled.Operands([values]) if is_lasting else None

    def _left_to_torch(self) -> set[str]:
        return {
            weight.storage
            for weight in self.residence.wanted
            if len(weight.shape) == 2
            if self.obstacle(weight) or not self.matrix(weight).is_compiled
        }
