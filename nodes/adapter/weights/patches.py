"""LoRAs and other patches, which a runner applies on the fly and never writes into a weight.

ComfyUI would merge them into a copy of each matrix and round that to the file's type. This way
leaves the weights mapped, shared between clones, and quantised only once.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.lora
import comfy.weight_adapter
import torch
from torch import Tensor

from ....text_encoders.cache import keys
from ....text_encoders.errors import GlyphEncoderError
from ....text_encoders.models.runner import Factors, Fetch

# ComfyUI's record of one patch: strength, value, strength of the model, offset, function.
Record = tuple[float, Any, float, Any, Any]


@dataclass(frozen=True)
class Patch:
    """All that alters one tensor."""

    key: str
    records: Sequence[Record]
    wrappers: Sequence[Callable[[Tensor], Tensor]] = ()

    def merge(self, original: Tensor, fetch: Fetch) -> Tensor:
        records = []
        for strength, value, *others in self.records:
            if type(value) in comfy.weight_adapter.adapters:  # a whole model's weights stay behind
                value = copy.copy(value)
                value.weights = [fetch(w) if isinstance(w, Tensor) else w for w in value.weights]
            records.append((strength, value, *others))
        merged: Tensor = comfy.lora.calculate_weight(
            records, original.clone(), self.key, original_weights={self.key: [(original, None)]}
        )
        for wrapper in self.wrappers:
            merged = wrapper(merged)
        return merged

    def low_rank(self, shape: tuple[int, ...], fetch: Fetch) -> Factors | None:
        pairs = []
        for strength, value, model_strength, offset, function in self.records:
            if type(value) is not comfy.weight_adapter.LoRAAdapter or model_strength != 1:
                return None
            up, down, alpha, *variants = value.weights  # LoCon's middle, DoRA's scale, a reshape
            if any(part is not None for part in (offset, function, *variants)):
                return None
            up, down = (fetch(part).flatten(1).float() for part in (up, down))
            if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
                raise GlyphEncoderError(
                    f"A LoRA changes {self.key} as a {len(up)} x {down.shape[1]} matrix, but it is "
                    f"{shape[0]} x {shape[1]}. That LoRA is for another encoder: remove it, or set "
                    "its strength_clip to 0."
                )
            pairs.append((up * (strength * (1 if alpha is None else alpha / len(down))), down))
        return None if self.wrappers else pairs


def in_own_memory(value: Any) -> Any:
    """A copy of a patch. ComfyUI leaves a LoRA mapped, and a trainer overwrites its latest file.

    A list is a whole model of a merge, which is too large to copy and is never cached.
    """
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is tuple:
        return tuple(map(in_own_memory, value))
    if isinstance(value, comfy.weight_adapter.WeightAdapterBase):
        value = copy.copy(value)
        value.weights = tuple(map(in_own_memory, value.weights))
    return value


class _Opaque(Exception):
    """A patch holds something, such as a function, whose effect no digest can cover."""


def patches_key(patches: Mapping[str, Sequence[Record]]) -> str | None:
    """The same in every process for the same tensors and strengths. None if there can be none."""
    try:
        return keys.digest("patches", _describe(patches)) if patches else ""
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
