"""The GPU runner under ComfyUI's model management."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import torch
from comfy.cli_args import args as flags
from torch import Tensor

from ....text_encoders.files import working_set
from ....text_encoders.gpu.runner import GpuRunner
from ....text_encoders.gpu.upload import PinnedUploader, Uploader
from ....text_encoders.placement import Placement, Working
from ....text_encoders.weights import StoredTensor

_NOTHING = 0.1  # bytes to load. ComfyUI takes 0 to mean everything
_EVERYTHING = 1e30


class ComfyGpuRunner(GpuRunner):
    patcher: weakref.ref[comfy.model_patcher.ModelPatcher]  # through which ComfyUI can evict it

    def has_bf16(self) -> bool:
        return bool(management.should_use_bf16(self.device))

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        return management.is_oom(error) or GpuRunner.is_out_of_memory(error)

    def spare_bytes(self) -> int:
        # A dynamic model's pages are not spare. It gives them up for working memory, on demand.
        free = management.get_free_memory(self.device)
        return max(0, int(free - management.extra_reserved_memory()))

    def new_uploader(self) -> Uploader:
        may_pin = has_copy_streams(self.device) and not flags.disable_pinned_memory
        return PinnedUploader() if may_pin else Uploader()

    def hold(self, placement: Placement, working: Working) -> None:
        if placement.keeps:
            enlist(self.patcher())
        if placement.makes_room:
            self.make_room(self.vram(working).to_hold, self.patcher(), is_for_weights=True)
            placement = replace(placement, keeps=self.vram(working).keepable)
        super().hold(placement, working)
        self.borrow(placement, working)

    def hold_vectors(self) -> None:
        """For a runner whose matrices ComfyUI keeps."""
        enlist(self.patcher())
        vectors = (weight for weight in self.wanted if len(weight.shape) == 1)
        self.resident.hold(vectors, math.inf, self._uploader)

    def borrow(self, placement: Placement, working: Working, kept: Any = None) -> None:
        """Dynamic models give up working memory on demand, and the others must be asked."""
        if placement.borrows:
            is_all = placement.borrows == math.inf
            self.make_room(_EVERYTHING if is_all else working.streaming, kept, is_all)

    def make_room(self, size: float, kept: Any, is_for_weights: bool = False) -> None:
        """Until so many bytes are free, ComfyUI moves models off the GPU, but not `kept`."""
        entries = management.current_loaded_models
        ours = [each for each in entries if kept is not None and kept.is_clone(each.model)]
        on_demand = comfy.memory_management.aimdo_enabled and not is_for_weights
        needed = size + management.extra_reserved_memory()
        management.free_memory(needed, self.device, ours, for_dynamic=on_demand)

    def release(self) -> None:
        self.resident.release()
        management.soft_empty_cache()


def is_memory_error(error: Exception) -> bool:
    """Of a GPU or of the CPU, for which torch has no type."""
    return ComfyGpuRunner.is_out_of_memory(error) or "can't allocate memory" in str(error)


def can_read(gpu: torch.device, weights: Iterable[StoredTensor]) -> bool:
    """Apple's GPUs have no fp8."""
    return all(management.supports_cast(gpu, dtype) for dtype in matrix_types(weights))


def matrix_types(weights: Iterable[StoredTensor]) -> set[torch.dtype]:
    """The floating-point types that a device must support."""
    return {w.data.dtype for w in weights if len(w.shape) > 1 and w.data.is_floating_point()}


def has_copy_streams(gpu: torch.device) -> bool:
    is_allowed = management.NUM_STREAMS > 0 and management.device_supports_non_blocking(gpu)
    return gpu.type == "cuda" and bool(is_allowed)


def let_go_of(tensors: Iterable[Tensor]) -> None:
    """ComfyUI sizes its pinned memory by what is available, and does this for its own files."""
    if not flags.disable_mmap:
        working_set.let_go(tensors)


def enlist(patcher: comfy.model_patcher.ModelPatcher) -> Any:
    """Put a model on ComfyUI's list, from which it can be evicted, and return its entry.

    `load_models_gpu` would do so too. But it first unloads other models, and for one that is not
    dynamic it also takes away their pinned memory, to make room for pins that we never use.
    """
    for entry in management.current_loaded_models:
        if entry.device == patcher.load_device and patcher.is_clone(entry.model):
            patcher.partially_load(patcher.load_device, _NOTHING)
            return entry
    entry = management.LoadedModel(patcher)
    entry.model_load(_NOTHING)
    entry.currently_used = False  # or a ControlNet's preprocessing would load all of it again
    management.current_loaded_models.insert(0, entry)
    return entry
