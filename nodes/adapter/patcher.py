"""A `ModelPatcher` for layers whose weights stay in their mapped file."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...text_encoders.kernels.hardware import CPU
from ...text_encoders.models.layers import StoredLayer
from .operations import HostLayer
from .patches import Patch


class ManagedModel(nn.Module):
    """What a `GlyphPatcher` manages."""

    wanted_layers: Sequence[StoredLayer] = ()  # those that loading puts on the GPU

    def stored_layers(self) -> list[StoredLayer]:
        return [module for module in self.modules() if isinstance(module, StoredLayer)]

    def on_load(self, patcher: "GlyphPatcher") -> None:
        """`patcher` is now the clone whose patches count."""

    def on_unload(self) -> None:
        """ComfyUI wants its memory back."""


class GlyphPatcher(comfy.model_patcher.ModelPatcher):
    """Loading copies layers to the GPU, and unloading just drops the copies.

    The stock patcher would copy them back into private memory, and write patches and hooks into
    them, which a read-only mapping forbids. It is never dynamic: ComfyUI evicts it as it does any
    ordinary model, and layers that are not held stream by themselves.
    """

    model: ManagedModel

    def model_size(self) -> int:
        held = (layer for layer in self.model.stored_layers() if layer.held)
        return sum(layer.size for layer in {*self.model.wanted_layers, *held})

    def loaded_size(self) -> int:
        return sum(layer.size for layer in self.model.stored_layers() if layer.held)

    def current_loaded_device(self) -> Any:
        return self.load_device if self.loaded_size() else CPU

    def adopt_shared_copies(self) -> None:
        """Count as loaded what another loader already put there, so that no room is made for it."""
        for layer in self.model.wanted_layers:
            if layer.has_copy_on(self.load_device):
                layer.hold(self.load_device)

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
        self.model.on_load(self)
        if device_to == CPU or extra_memory < 0:
            self.partially_unload(CPU, math.inf if device_to == CPU else -extra_memory)
            return 0
        loaded = 0
        try:
            for layer in self.model.wanted_layers:
                if not layer.held and loaded + layer.size <= extra_memory:
                    layer.hold(device_to)
                    loaded += layer.size
        except Exception:
            self.partially_unload(CPU, math.inf)  # ComfyUI lists a model only once it has loaded
            raise
        return loaded

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, force_patch_weights: bool = False
    ) -> int:
        freed = 0
        for layer in reversed(self.model.stored_layers()):
            if layer.held and freed < memory_to_free:
                device = layer.weight.device
                layer.release()
                freed += 0 if layer.has_copy_on(device) else layer.size
        return freed

    def unpatch_model(
        self, device_to: torch.device | None = None, unpatch_weights: bool = True
    ) -> None:
        super().unpatch_model(unpatch_weights=False)
        if unpatch_weights:
            self.partially_unload(CPU, math.inf)
            self.model.on_unload()

    def patch_hooks(self, hooks: Any) -> None:
        self.current_hooks = hooks

    def patch_weight_to_device(
        self, key: str, device_to: torch.device | None = None, *_: object, **__: object
    ) -> Tensor:
        """The patched tensor, as fp32. The model keeps its own."""
        layer, name = self._find(key)
        value, patch = layer.unpatched(name, device_to or CPU), self.all_patches().get(key)
        return patch.merge(value) if patch else value

    def all_patches(self) -> dict[str, Patch]:
        """LoRAs, then hooks at their current keyframe, then weight wrappers."""
        hooked = self.get_combined_hook_patches(self.forced_hooks)
        wrappers = self.weight_wrapper_patches
        return {
            key: Patch(
                key, [*self.patches.get(key, ()), *hooked.get(key, ())], wrappers.get(key, ())
            )
            for key in {*self.patches, *hooked, *wrappers}
        }

    def runs_foreign_code(self) -> bool:
        """Whether something other than `patches` can change a result."""
        return bool(
            self.forced_hooks is not None
            or self.injections
            or self.object_patches
            or self.weight_wrapper_patches
        )

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Lend this clone's patches to the model that all clones share."""
        lent: dict[HostLayer, dict[str, Patch]] = {}
        for key, patch in self.all_patches().items():
            layer, name = self._find(key)
            lent.setdefault(layer, {})[name] = patch
        try:
            for layer, patches in lent.items():
                layer.patches = patches
            self.patch_model(load_weights=False)  # object patches and injections
            yield
        finally:
            self.unpatch_model(unpatch_weights=False)
            for layer in lent:
                del layer.patches

    def _find(self, key: str) -> tuple[HostLayer, str]:
        path, _, name = key.rpartition(".")
        layer = self.model.get_submodule(path)
        assert isinstance(layer, HostLayer)
        return layer, name
