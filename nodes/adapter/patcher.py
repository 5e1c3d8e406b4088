"""A `ModelPatcher` for weights that stay in their mapped file."""

import contextlib
import functools
import math
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.engine import Engine
from ...text_encoders.families import Family
from ...text_encoders.weights import StoredTensor
from .backends import values_of
from .patches import Patch, patches_key

_REMEMBERED_KEYS = 64


class ManagedModel(nn.Module):
    """What a `GlyphPatcher` manages, and all of its clones share."""

    engine: Engine
    stored: Mapping[str, StoredTensor]  # by the parameter's name
    dtypes: set[torch.dtype]  # those that the load device must support

    def __init__(self) -> None:
        super().__init__()
        # Other names for parameters. `state_dict` lists them too, so that more LoRAs find a layer.
        self.aliases: Mapping[str, str] = {}
        # The clone whose patches count. ComfyUI frees a model when its patchers are gone.
        self.current: weakref.ref[GlyphPatcher] | None = None
        self.patch_keys: dict[tuple[uuid.UUID, Family], str | None] = {}


class GlyphPatcher(comfy.model_patcher.ModelPatcher):
    """Loading copies weights to the GPU, and unloading just drops the copies.

    The stock patcher would copy them back into private memory, and write patches and hooks into
    them, which a read-only mapping forbids. It is never dynamic: ComfyUI evicts it as it does any
    ordinary model. With dynamic VRAM it holds no matrix, since `dynamic.py` gives those to ComfyUI.
    """

    model: ManagedModel

    def make_current(self) -> None:
        self.model.current = weakref.ref(self)

    def model_size(self) -> int:
        return sum(residence.full_bytes for residence in self.model.engine.lineup.residences)

    def loaded_size(self) -> int:
        return sum(residence.held_bytes for residence in self.model.engine.lineup.residences)

    def current_loaded_device(self) -> Any:
        return self.load_device if self.loaded_size() else CPU

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        budget = math.inf if full_load else lowvram_model_memory - self.loaded_size()
        self.partially_load(device_to or self.load_device, budget)

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, force_patch_weights: bool = False
    ) -> int:
        self.make_current()
        if device_to == CPU or extra_memory < 0:
            self.partially_unload(CPU, math.inf if device_to == CPU else -extra_memory)
            return 0
        loaded = 0
        try:
            for residence in self.model.engine.lineup.residences:
                loaded += residence.hold(device_to, extra_memory - loaded)
        except Exception:
            self.partially_unload(CPU, math.inf)  # ComfyUI lists a model only once it has loaded
            raise
        return loaded

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, force_patch_weights: bool = False
    ) -> int:
        freed = 0
        for residence in reversed(self.model.engine.lineup.residences):
            freed += residence.release(memory_to_free - freed)
        return freed

    def unpatch_model(
        self, device_to: torch.device | None = None, unpatch_weights: bool = True
    ) -> None:
        super().unpatch_model(unpatch_weights=False)
        if unpatch_weights:
            self.partially_unload(CPU, math.inf)

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks

    def patch_weight_to_device(
        self, key: str, device_to: torch.device | None = None, *_: object, **__: object
    ) -> Tensor:
        """The patched tensor, as fp32. The model keeps its own."""
        values = values_of(self.model.stored[key], device_to or CPU)
        patch = self.all_patches().get(key)
        return patch.merge(values) if patch else values

    def model_state_dict(self, filter_prefix: str | None = None) -> dict[str, Tensor]:
        state = super().model_state_dict(filter_prefix)
        return {key: tensor for key, tensor in state.items() if key not in self.model.aliases}

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """For the merge nodes. Each list starts with a tensor and what turns it into values."""
        records, stored = self._by_own_name(self.patches), self.model.stored
        return {
            key: [(tensor, functools.partial(_convert, stored[key])), *records.get(key, ())]
            for key, [(tensor, _), *_] in super().get_key_patches(filter_prefix).items()
        }

    def all_patches(self) -> dict[str, Patch]:
        """LoRAs, then hooks at their current keyframe, then weight wrappers."""
        loras = self._by_own_name(self.patches)
        hooked = self._by_own_name(self.get_combined_hook_patches(self.forced_hooks))
        wrappers = self._by_own_name(self.weight_wrapper_patches)
        return {
            key: Patch(key, [*loras.get(key, ()), *hooked.get(key, ())], wrappers.get(key, ()))
            for key in {*loras, *hooked, *wrappers}
        }

    def _by_own_name(self, lists: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
        """What is filed under an alias follows what is filed under the parameter's own name."""
        aliases = self.model.aliases
        found: dict[str, list[Any]] = {}
        for key in sorted(lists, key=aliases.__contains__):
            found.setdefault(aliases.get(key, key), []).extend(lists[key])
        return found

    def key_of_patches(self, family: Family) -> str | None:
        """None if code other than `patches` can change a result."""
        foreign_code = self.injections, self.object_patches, self.weight_wrapper_patches
        if self.forced_hooks is not None or any(foreign_code):
            return None
        known, name = self.model.patch_keys, (self.patches_uuid, family)
        if name not in known:
            if len(known) >= _REMEMBERED_KEYS:
                known.clear()
            records = self._by_own_name(self.patches)
            own = {key: each for key, each in records.items() if key.startswith(family.prefix)}
            known[name] = patches_key(own)
        return known[name]

    @contextlib.contextmanager
    def injected(self) -> Iterator[None]:
        """With this clone's object patches and injections, such as a bypass LoRA's, in place."""
        try:
            self.patch_model(load_weights=False)
            yield
        finally:
            self.unpatch_model(unpatch_weights=False)


def _convert(stored: StoredTensor, weight: Tensor, **_: object) -> Tensor:
    return values_of(stored, weight.device).clone()
