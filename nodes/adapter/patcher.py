"""A `ModelPatcher` for weights that stay in their mapped file."""

import contextlib
import functools
import math
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import torch
from torch import Tensor

from ...text_encoders.buffers import CPU
from ...text_encoders.models.runner import Overlay
from ...text_encoders.weights import EncoderWeights, StoredTensor
from .formats import dequantize
from .patches import Patch, in_own_memory, patches_key
from .shared import HEAD, Shared

_REMEMBERED_KEYS = 64


class GlyphPatcher(comfy.model_patcher.ModelPatcher):
    """Collects patches for the runners to apply, and lets ComfyUI evict what they hold on a GPU.

    The stock patcher would copy weights into private memory, and write patches and hooks into
    them, which a read-only mapping forbids. This one loads nothing, and is never dynamic.
    """

    @property
    def shared(self) -> Shared:
        shared: Shared = self.model.glyph
        return shared

    def make_current(self) -> None:
        """From now on this clone's patches count."""
        self.shared.current, was_injected = weakref.ref(self), self.is_injected
        super().unpatch_model(unpatch_weights=False)  # another clone's object patches
        self.patch_model(load_weights=False)
        if not was_injected:
            self.eject_model()

    def load_side(self) -> None:
        """Have ComfyUI load the weights that are not ours, with this clone's patches."""
        if (side := self.shared.side) is not None:
            own = side.model.state_dict()
            side.patches = {k: list(p.records) for k, p in self.all_patches().items() if k in own}
            side.patches_uuid = self.patches_uuid if self.forced_hooks is None else uuid.uuid4()
            management.load_models_gpu([side])

    def model_size(self) -> int:
        return self.loaded_size()

    def loaded_size(self) -> int:
        return sum(runner.resident.size for runner in self.shared.gpu_runners)

    def current_loaded_device(self) -> Any:
        return self.load_device if self.loaded_size() else CPU

    def load(self, *_: object, **__: object) -> None:
        self.make_current()

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, **_: object) -> int:
        self.make_current()
        self.partially_unload(CPU, -extra_memory)
        return 0

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, **_: object
    ) -> int:
        freed = 0
        for runner in reversed(self.shared.gpu_runners):
            freed += runner.resident.release(memory_to_free - freed)
        return freed

    def unpatch_model(
        self, device_to: torch.device | None = None, unpatch_weights: bool = True
    ) -> None:
        super().unpatch_model(unpatch_weights=False)
        if unpatch_weights:
            self.partially_unload(CPU, math.inf)

    def add_patches(self, patches: Mapping[Any, Any], *given: Any, **named: Any) -> Any:
        return super().add_patches(self._copied(patches), *given, **named)

    def add_hook_patches(
        self, hook: Any, patches: Mapping[Any, Any], *given: Any, **named: Any
    ) -> Any:
        return super().add_hook_patches(hook, self._copied(patches), *given, **named)

    def _copied(self, patches: Mapping[Any, Any]) -> dict[Any, Any]:
        """Without the diffusion model's, which a LoRA loader offers to the CLIP too."""
        known = self.model.state_dict()
        return {
            key: in_own_memory(value)
            for key, value in patches.items()
            if (key if isinstance(key, str) else key[0]) in known
        }

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks
        self.load_side()

    def patch_weight_to_device(
        self, key: str, device_to: torch.device | None = None, *_: object, **__: object
    ) -> Tensor:
        """The patched tensor, as fp32. The model keeps its own."""
        values = dequantize(self.shared.stored[key]).to(device_to or CPU)
        patch = self.all_patches().get(key)
        return patch.merge(values, lambda tensor: tensor) if patch else values

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, Tensor]:
        state = super().model_state_dict(filter_prefix)
        return {key: tensor for key, tensor in state.items() if key not in self.shared.aliases}

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """For the merge nodes. Each list starts with a tensor and what turns it into values."""
        records, stored, side = self.by_own_name(self.patches), self.shared.stored, self.shared.side
        firsts = {key: first for key, [first, *_] in side.get_key_patches().items()} if side else {}
        firsts |= {key: (w.data, functools.partial(_convert, w)) for key, w in stored.items()}
        shown = self.model_state_dict(filter_prefix)
        return {key: [firsts[key], *records.get(key, ())] for key in shown if key in firsts}

    def all_patches(self) -> dict[str, Patch]:
        """LoRAs, then hooks at their current keyframe, then weight wrappers."""
        loras = self.by_own_name(self.patches)
        hooked = self.by_own_name(self.get_combined_hook_patches(self.forced_hooks))
        wrappers = self.by_own_name(self.weight_wrapper_patches)
        return {
            key: Patch(key, [*loras.get(key, ()), *hooked.get(key, ())], wrappers.get(key, ()))
            for key in {*loras, *hooked, *wrappers}
        }

    def overlay(self, weights: EncoderWeights) -> Overlay:
        prefix = self.shared.prefixes[weights]
        named = ((key.removeprefix(prefix), patch) for key, patch in self.all_patches().items())
        tensors = weights.tensors | {key: w for key, w in weights.unbuilt.items() if key == HEAD}
        patches = {tensors[key]: patch for key, patch in named if key in tensors}
        is_hooked = self.forced_hooks is not None
        is_inside = any(key.startswith(prefix) for key in self.object_patches)
        if is_hooked or is_inside or self.injections or self.weight_wrapper_patches:
            return Overlay(patches, None, dequantize)  # no key can cover foreign code
        known, name = self.shared.patch_keys, (self.patches_uuid, weights)
        if name not in known:
            if len(known) >= _REMEMBERED_KEYS:
                known.clear()
            known[name] = patches_key({patch.key: patch.records for patch in patches.values()})
        return Overlay(patches, known[name], dequantize)

    @contextlib.contextmanager
    def injected(self) -> Iterator[None]:
        """With this clone's injections, such as a bypass LoRA's, in place."""
        was_injected = self.is_injected
        try:
            self.inject_model()
            yield
        finally:
            if not was_injected:
                self.eject_model()

    def by_own_name(self, lists: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """What is filed under an alias follows what is filed under the parameter's own name."""
        aliases = self.shared.aliases
        found: dict[str, list[Any]] = {}
        for key in sorted(lists, key=aliases.__contains__):
            found.setdefault(aliases.get(key, key), []).extend(lists[key])
        return found


def _convert(stored: StoredTensor, weight: Tensor, **_: object) -> Tensor:
    return dequantize(stored).to(weight.device, copy=True)
