"""A `ModelPatcher` for weights that stay in their mapped file."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor

from ....text_encoders.buffers import CPU
from ....text_encoders.models.runner import Overlay
from ....text_encoders.weights import EncoderWeights, Weights
from ..encoder import LoadedEncoder
from .formats import dequantize
from .mapped import MappedWeight, Reader
from .patches import Patch, in_own_memory, patches_key

_REMEMBERED_KEYS = 64


class GlyphPatcher(comfy.model_patcher.ModelPatcher):
    """Collects patches for the runners to apply, and lets ComfyUI evict what they hold on a GPU.

    ComfyUI's own patcher would copy weights into private memory, and write patches and hooks into
    them, which a read-only mapping forbids. This one loads nothing, and is never dynamic.
    """

    @property
    def encoder(self) -> LoadedEncoder:
        encoder: LoadedEncoder = self.model.glyph
        return encoder

    def make_current(self) -> None:
        """From now on this clone's patches count."""
        self.encoder.loaded_patcher, was_injected = weakref.ref(self), self.is_injected
        super().unpatch_model(unpatch_weights=False)  # another clone's object patches
        self.patch_model(load_weights=False)
        if not was_injected:
            self.eject_model()

    def model_size(self) -> int:
        return self.loaded_size()

    def loaded_size(self) -> int:
        return sum(runner.resident.size for runner in self.encoder.gpu_runners)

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
        for runner in reversed(self.encoder.gpu_runners):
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

    def patch_weight_to_device(
        self, key: str, device_to: torch.device | None = None, *_: object, **__: object
    ) -> Tensor:
        """The patched tensor, as fp32. The model keeps its own."""
        values = dequantize(self.encoder.stored[key]).to(device_to or CPU)
        patch = self.all_patches().get(key)
        return patch.merge(values, lambda tensor: tensor) if patch else values

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, Tensor]:
        state = super().model_state_dict(filter_prefix)
        return {key: tensor for key, tensor in state.items() if key not in self.encoder.aliases}

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """For the merge nodes. Each list starts with a tensor and what turns it into values."""
        records, stored = self.by_own_name(self.patches), self.encoder.stored
        reader = Reader(self.encoder.stamps)  # which refuses a file that has been overwritten
        return {
            key: [(MappedWeight.of(stored[key], reader), _as_it_is), *records.get(key, ())]
            for key in self.model_state_dict(filter_prefix)
            if key in stored
        }

    def all_patches(self) -> dict[str, Patch]:
        """LoRAs, then hooks at their current keyframe, then weight wrappers."""
        loras = self.by_own_name(self.patches)
        hooked = self.by_own_name(self.get_combined_hook_patches(self.forced_hooks))
        wrappers = self.by_own_name(self.weight_wrapper_patches)
        return {
            key: Patch(key, [*loras.get(key, ()), *hooked.get(key, ())], wrappers.get(key, ()))
            for key in {*loras, *hooked, *wrappers}
        }

    def overlay(self, weights: Weights | None = None) -> Overlay:
        """Only for a model that we know does it have a key, which covers that model's patches."""
        stored = self.encoder.stored
        patches = {stored[key]: each for key, each in self.all_patches().items() if key in stored}
        if not isinstance(weights, EncoderWeights):
            return Overlay(patches, None, dequantize)
        prefix = self.encoder.prefixes[weights]
        own = {*weights.tensors.values(), weights.unbuilt.get("lm_head.weight")}
        patches = {weight: each for weight, each in patches.items() if weight in own}
        return Overlay(patches, self._key(weights, prefix, patches.values), dequantize)

    def key(self) -> str | None:
        """Of all patches, to whichever model."""
        return self._key(None, "", lambda: self.all_patches().values())

    def _key(
        self, weights: Weights | None, prefix: str, patches: Callable[[], Iterable[Patch]]
    ) -> str | None:
        is_hooked = self.forced_hooks is not None
        is_inside = any(key.startswith(prefix) for key in self.object_patches)
        if is_hooked or is_inside or self.injections or self.weight_wrapper_patches:
            return None  # no key can cover foreign code
        known, name = self.encoder.patch_keys, (self.patches_uuid, weights)
        if name not in known:
            if len(known) >= _REMEMBERED_KEYS:
                known.clear()
            known[name] = patches_key({patch.key: patch.records for patch in patches()})
        return known[name]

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
        aliases = self.encoder.aliases
        found: dict[str, list[Any]] = {}
        for key in sorted(lists, key=aliases.__contains__):
            found.setdefault(aliases.get(key, key), []).extend(lists[key])
        return found


def _as_it_is(values: Tensor, **_: object) -> Tensor:
    return values
