"""Multiplies straight from the mapped file, with the compiled kernels wherever they can run."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import buffers
from ..models.runner import Activation, Advance, Overlay, Runner
from ..prompt.notices import Notice
from ..weights import StoredTensor, Weights
from . import compiled, hardware
from .int8_matrix import Int8Matrix
from .int8_weights import Int8Weights
from .tiled import TiledMatrix, matmul_dtype


class CpuRunner(Runner):
    def __init__(self, weights: Weights, precision: str, prepared_folder: Path) -> None:
        super().__init__()
        self._weights, self._precision, self._folder = weights, precision, prepared_folder
        self.int8 = Int8Weights(weights, prepared_folder) if precision == "fast" else None
        # Kept, since each scans its matrix once for int16 steps and odd fp8 codes.
        self._matrices: dict[tuple[StoredTensor, torch.dtype], TiledMatrix] = {}

    @property
    def matmul_dtype(self) -> torch.dtype:
        return torch.int8 if self._int8_matrices else matmul_dtype(self._precision)

    @property
    def rounding_traits(self) -> str:
        return f"{hardware.rounding_traits()} {compiled.why_not() is None}"

    @property
    def is_repeatable(self) -> bool:
        """That takes the compiled attention too, which serves heads of any multiple of 64."""
        is_unpatched = self.overlay.key == ""  # torch multiplies a LoRA's matrices
        return is_unpatched and compiled.why_not() is None and not self._left_to_torch()

    @property
    def kernels(self) -> str:
        if obstacle := compiled.why_not():
            text = "plain torch, which is slower than the compiled kernels ({reason})"
            return Notice("kernels_plain", text, reason=obstacle)
        if formats := ", ".join(sorted(self._left_to_torch())):
            return Notice("kernels_mixed", "compiled, but torch's for {formats}", formats=formats)
        return Notice("kernels_compiled", "compiled")

    @contextlib.contextmanager
    def running(self, overlay: Overlay, advance: Advance) -> Iterator[None]:
        with super().running(overlay, advance), buffers.recycling():
            yield

    def project(self, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        with compiled.sharing(x):
            return super().project(x, *layers)

    def matmul(self, x: Tensor, weight: StoredTensor) -> Tensor:
        return self._matrix(weight).multiply(x)

    def rms_norm(self, x: Tensor, weight: StoredTensor, epsilon: float) -> Tensor:
        x, values = buffers.contiguous(x), self.values(weight)
        if compiled.takes_rows(x, values):
            return compiled.rms_norm(x, values, epsilon)
        return super().rms_norm(x, weight, epsilon)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        step = compiled.gate if compiled.takes_rows(gates, values) else super().gate
        return step(gates, values, activation)

    def rope(self, heads: Tensor, rotations: Tensor, out: Tensor | None = None) -> Tensor:
        heads = buffers.contiguous(heads)
        step = compiled.rope if compiled.takes_rows(heads, rotations) else super().rope
        return step(heads, rotations, buffers.like(heads) if out is None else out)

    def biased_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor
    ) -> Tensor:
        return compiled.attend(queries, keys, values, bias)

    @property
    def _int8_matrices(self) -> Mapping[StoredTensor, Int8Matrix]:
        return self.int8.matrices if self.int8 else {}

    def _matrix(self, weight: StoredTensor) -> TiledMatrix | Int8Matrix:
        return self._int8_matrices.get(weight) or self._tiled(weight, matmul_dtype(self._precision))

    def _tiled(self, weight: StoredTensor, dtype: torch.dtype) -> TiledMatrix:
        if (key := (weight, dtype)) not in self._matrices:
            self._matrices[key] = TiledMatrix(*key)
        return self._matrices[key]

    def _left_to_torch(self) -> set[str]:
        return {
            weight.storage
            for weight in self._weights.matrices.values()
            if weight.host_state is not None or not self._matrix(weight).is_compiled
        }
