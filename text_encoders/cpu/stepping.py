"""The CPU's runner for one written token, which reads every weight to use it once.

It adds in another order than an encode does, so it must never compute a row of a prompt.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..models.runner import Mask, Patch, Runner
from ..weights import StoredTensor
from . import compiled
from .merged import merge_all
from .runner import CpuRunner

_CALLS_UNWATCHED = 32  # matmuls between two looks for a cancel. Python runs slowly after each


class _KeptPatch:
    """Widening a LoRA's factors for every token would take longer than multiplying by them."""

    def __init__(self, patch: Patch) -> None:
        self.merge, self.low_rank = patch.merge, functools.cache(patch.low_rank)


class StepRunner(CpuRunner):
    def __init__(self, cpu: CpuRunner) -> None:
        vars(self).update(vars(cpu))  # its matrices and norms are ours too
        self._cpu = cpu
        self._multipliers: dict[StoredTensor, Callable[[Tensor], Tensor]] = {}
        # Those of weights without a patch or an order.
        self._plain: dict[StoredTensor, Callable[[Tensor], Tensor]] = {}
        self._calls = 0
        self._norms: dict[StoredTensor, Callable[[Tensor], Tensor]] = {}

    @contextlib.contextmanager
    def following(self, runner: Runner) -> Iterator[Runner]:
        """The runner for the steps after a prefill on `runner`, which is still running."""
        if runner is not self._cpu:
            yield runner
            return
        patches = {weight: _KeptPatch(each) for weight, each in runner.overlay.patches.items()}
        try:
            with Runner.running(self, replace(runner.overlay, patches=patches), runner._advance):
                yield self
        finally:
            self._multipliers.clear()  # the prepared int8 weights may be replaced
            self._plain.clear()
            self._norms.clear()

    @contextlib.contextmanager
    def merging(self, weights: Iterable[StoredTensor]) -> Iterator[None]:
        """While `following`: the prefill and every step read one merged copy of these weights."""
        is_exact, weights = self._precision == "exact", dict.fromkeys(weights)
        merged = merge_all(weights, self, is_exact, self._folder, lambda: self._advance(0))
        self.merged = self._cpu.merged = merged
        try:
            yield
        finally:
            self.merged = self._cpu.merged = {}
            copies = set(merged.values())
            for key in [each for each in self._matrices if each[0] in copies]:
                del self._matrices[key]

    def rms_norm(self, x: Tensor, weight: StoredTensor, epsilon: float) -> Tensor:
        if (norm := self._norms.get(weight)) is None:
            values = self.values(weight)
            if not compiled.takes_rows(x, values):
                return super().rms_norm(x, weight, epsilon)
            norm = self._norms[weight] = compiled.norm_for(x.shape, values, epsilon)
        return norm(x)

    def project(self, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        return [layer.forward(x, self) for layer in layers]  # a module's own call takes as long

    def linear(self, x: Tensor, weight: StoredTensor, bias: StoredTensor | None) -> Tensor:
        if bias is None and (multiply := self._plain.get(weight)):
            self._calls += 1
            if not self._calls % _CALLS_UNWATCHED:
                self._advance(0)
            return multiply(x)
        out = super().linear(x, weight, bias)
        if weight in self._multipliers and not (weight.order or weight in self.overlay.patches):
            self._plain[weight] = self._multipliers[weight]
        return out

    def matmul(self, x: Tensor, weight: StoredTensor) -> Tensor:
        if (multiply := self._multipliers.get(weight)) is None:
            multiply = self._multipliers[weight] = self._multiplier(weight)
        return multiply(x)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, out: Tensor
    ) -> None:
        if mask.window:
            keys, values = keys[:, -mask.window :], values[:, -mask.window :]
        out.copy_(compiled.attend_one(queries, keys, values))

    def _multiplier(self, weight: StoredTensor) -> Callable[[Tensor], Tensor]:
        int8 = self._int8_matrices.get(weight)
        if int8 is not None and int8.values.nbytes <= weight.data.nbytes:
            return int8.multiply
        return self._tiled(weight, torch.float32).for_one_token(self._precision != "exact")
