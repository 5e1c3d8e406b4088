"""LoRAs and other patches, applied by a wrapper round the backend and never written into a weight.

ComfyUI would merge them into a copy of each matrix and round that to the file's type. Applying
them on the fly leaves the weights mapped, shared between clones, and quantised only once.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import comfy.lora
import comfy.weight_adapter
import torch
from torch import Tensor

from ...text_encoders.buffers import CPU
from ...text_encoders.cache import keys
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.kernels.compiled import Operands
from ...text_encoders.models.layers import Backend
from ...text_encoders.weights import StoredTensor

# ComfyUI's record of one patch: strength, value, strength of the model, offset, function.
Record = tuple[float, Any, float, Any, Any]
_Factors = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Patch:
    """All that alters one tensor."""

    key: str
    records: Sequence[Record]
    wrappers: Sequence[Callable[[Tensor], Tensor]] = ()

    def over(self, bring: Callable[[Tensor], Tensor]) -> "Patch":
        """The same over copies of its adapters' tensors. A whole model's weights stay behind."""
        records: list[Record] = []
        for strength, value, model_strength, offset, function in self.records:
            if type(value) in comfy.weight_adapter.adapters:
                value = copy.copy(value)
                value.weights = [bring(w) if isinstance(w, Tensor) else w for w in value.weights]
            records.append((strength, value, model_strength, offset, function))
        return replace(self, records=records)

    def merge(self, original: Tensor) -> Tensor:
        merged: Tensor = comfy.lora.calculate_weight(
            self.records,
            original.clone(),
            self.key,
            original_weights={self.key: [(original, None)]},
        )
        for wrapper in self.wrappers:
            merged = wrapper(merged)
        return merged

    def low_rank(self, shape: tuple[int, ...], device: torch.device) -> _Factors | None:
        """Pairs (up, down) whose products sum to the patch, if it is made of plain LoRAs."""
        pairs = []
        for strength, value, model_strength, offset, function in self.records:
            if type(value) is not comfy.weight_adapter.LoRAAdapter or model_strength != 1:
                return None
            up, down, alpha, *variants = value.weights  # LoCon's middle, DoRA's scale, a reshape
            if any(part is not None for part in (offset, function, *variants)):
                return None
            up, down = (part.flatten(1).to(device, torch.float32) for part in (up, down))
            if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
                raise GlyphEncoderError(
                    f"A LoRA changes {self.key} as a {len(up)} x {down.shape[1]} matrix, but it is "
                    f"{shape[0]} x {shape[1]}. That LoRA is for another encoder: remove it, or set "
                    "its strength_clip to 0."
                )
            pairs.append((up * (strength * (1 if alpha is None else alpha / len(down))), down))
        return None if self.wrappers else pairs


class WithPatches:
    def __init__(
        self,
        inner: Backend,
        patches: Mapping[StoredTensor, Patch],
        patch_tensor: Callable[[Tensor], Tensor],
    ) -> None:
        self._inner, self._patches, self._patch_tensor = inner, patches, patch_tensor
        self.device, self.attend, self.walk = inner.device, inner.attend, inner.walk
        self.bring = inner.bring

    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        if (pairs := self._low_rank(weight, x.device)) is None:
            return x @ self.values(weight, x.device).t()
        out = self._inner.multiply(weight, x)
        for up, down in pairs:
            out += x @ down.t() @ up.t()
        return out

    def values(self, weight: StoredTensor, device: torch.device) -> Tensor:
        values = self._inner.values(weight, device)
        return patch.merge(values) if (patch := self._patch(weight, device)) else values

    def look_up(self, table: StoredTensor, ids: Tensor) -> Tensor:
        if (pairs := self._low_rank(table, CPU)) is None:
            return self.values(table, CPU)[ids]
        rows = self._inner.look_up(table, ids)
        for up, down in pairs:
            rows += up[ids] @ down
        return rows

    def operands(self, weight: StoredTensor) -> Operands | None:
        return None if weight in self._patches else self._inner.operands(weight)

    def _low_rank(self, weight: StoredTensor, device: torch.device) -> _Factors | None:
        patch = self._patch(weight, device)
        return patch.low_rank(weight.shape, device) if patch else []

    def _patch(self, weight: StoredTensor, device: torch.device) -> Patch | None:
        patch = self._patches.get(weight)
        return patch.over(self._patch_tensor) if patch and device != CPU else patch


class _Opaque(Exception):
    """A patch holds something, such as a function, whose effect no digest can cover."""


def patches_key(patches: Mapping[str, Sequence[Record]]) -> str | None:
    """The same in every process for the same tensors and strengths. None if there can be none."""
    try:
        return keys.of_patches(_describe(patches)) if patches else ""
    except _Opaque:
        return None


def _describe(value: object) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter):
        return keys.of_tensor(value)
    if isinstance(value, list | tuple):
        return [isinstance(value, list), *map(_describe, value)]  # a list means a nested model
    if isinstance(value, Mapping):
        return [(str(key), _describe(value[key])) for key in sorted(value, key=str)]
    # Another pack's adapter may keep state outside `weights`.
    if type(value) in comfy.weight_adapter.adapters:
        return type(value).__name__, _describe(vars(value)["weights"])
    raise _Opaque
