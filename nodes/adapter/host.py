"""ComfyUI's answers to the engine: its memory management, patches, progress bar and cancel."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import comfy.utils
import torch
from comfy.cli_args import args as flags
from torch import Tensor

from ...text_encoders.backends.base import BaseBackend
from ...text_encoders.backends.carriers import Carrier, PinnedCarrier
from ...text_encoders.buffers import CPU
from ...text_encoders.engine.host import Advance, Host
from ...text_encoders.engine.placement import Placement, Working, choose
from ...text_encoders.families import Family
from ...text_encoders.models.layers import Backend
from ...text_encoders.prompt.notices import Notice
from ...text_encoders.weights import EncoderWeights, Residence
from . import dynamic, vision
from .backends import ComfyGpuBackend, WithHostFormats, let_go_of
from .patcher import GlyphPatcher
from .patches import WithPatches

_log = logging.getLogger(__name__)

_NOTHING = 0.1  # bytes to load. ComfyUI takes 0 to mean everything


class ComfyHost(Host):
    """Lasts for one call, on one clone."""

    gpu_backend = ComfyGpuBackend
    obstacle = staticmethod(WithHostFormats.obstacle)

    def __init__(self, patcher: GlyphPatcher, device_option: str) -> None:
        super().__init__(device_option, None if patcher.load_device == CPU else patcher.load_device)
        self._patcher = patcher

    def patches(self, family: Family) -> str | None:
        return self._patcher.key_of_patches(family)

    def wrap(self, backend: BaseBackend) -> Backend:
        stored = self._patcher.model.stored
        patches = {stored[key]: patch for key, patch in self._patcher.all_patches().items()}
        return WithPatches(WithHostFormats(backend), patches, backend.patch_tensor)

    def why_no_gpu(self) -> str:
        # Apple's GPUs have no fp8, and ComfyUI then gives the CLIP to the CPU.
        gpu, dtypes = management.get_torch_device(), self._patcher.model.dtypes
        if gpu == CPU or all(management.supports_cast(gpu, dtype) for dtype in dtypes):
            return super().why_no_gpu()
        return Notice(
            "gpu_lacks_format",
            "This GPU cannot read this file's number format, so the CPU was used. "
            "Use an fp16 or GGUF file.",
        )

    def has_bf16(self, gpu: torch.device) -> bool:
        return bool(management.should_use_bf16(gpu))

    @functools.cached_property
    def carrier(self) -> Carrier:
        assert self.gpu is not None
        may_pin = dynamic.has_copy_streams(self.gpu) and not flags.disable_pinned_memory
        own = PinnedCarrier() if may_pin else Carrier()
        return dynamic.DynamicCarrier(own) if dynamic.is_on(self.gpu) else own

    def missing_bytes(self, gpu: torch.device, residences: Sequence[Residence]) -> int:
        paged = sum(cargo.patcher.loaded_size() for cargo in self._cargoes(gpu, residences))
        return max(0, super().missing_bytes(gpu, residences) - paged)

    def spare_bytes(self, gpu: torch.device) -> int:
        # A dynamic model's pages are not spare. It gives them up for working memory, on demand.
        return max(0, int(management.get_free_memory(gpu) - management.extra_reserved_memory()))

    def hold(
        self,
        gpu: torch.device,
        residences: Sequence[Residence],
        placement: Placement,
        working: Working,
    ) -> None:
        makes_room = self.device_option == placement.mode == "gpu"
        if isinstance(self.carrier, dynamic.DynamicCarrier):
            cargoes = self._cargoes(gpu, residences)
            _load(cargoes, makes_room, placement, working)
            self.carrier.take_on(cargoes)
            if placement.keeps:
                _enlist(self._patcher)
                for residence in residences:
                    residence.hold(gpu, send=self.carrier.send, matrices=False)
            return
        ours = [_enlist(self._patcher)] if placement.keeps else []
        if makes_room:
            needed = self.vram(gpu, residences, working).to_hold
            management.free_memory(needed + management.extra_reserved_memory(), gpu, ours)
            placement = choose("auto", self.vram(gpu, residences, working))  # all that fits now
        super().hold(gpu, residences, placement, working)

    def release(self, residences: Sequence[Residence]) -> None:
        for residence in residences:
            for cargo in dynamic.owned_by(residence).values():
                cargo.leave()
        super().release(residences)

    def _cargoes(self, gpu: torch.device, residences: Sequence[Residence]) -> list[dynamic.Cargo]:
        is_on = dynamic.is_on(gpu)
        return [dynamic.Cargo.of(each, gpu) for each in residences if is_on and each.wanted]

    def empty_cache(self) -> None:
        management.soft_empty_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return bool(management.is_oom(error))

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with self._patcher.injected():
                yield
        finally:
            if comfy.memory_management.aimdo_enabled and not (self.gpu and dynamic.is_on(self.gpu)):
                let_go_of(stored.data for stored in self._patcher.model.stored.values())

    @contextlib.contextmanager
    def progress(self, total: int, label: str | None = None) -> Iterator[Advance]:
        if label is not None:
            _log.info("Glyph Encoder: %s. This happens once for a file.", label)
        bar = comfy.utils.ProgressBar(total)

        def advance(steps: int) -> None:
            management.throw_exception_if_processing_interrupted()
            if steps:
                bar.update(steps)

        yield advance

    def embed_image(self, image: Tensor, tower: EncoderWeights, backend: Backend) -> Tensor:
        tower.check_formats(self.obstacle)
        return vision.embed_image(image, tower, backend)


def _load(
    cargoes: Sequence[dynamic.Cargo], makes_room: bool, placement: Placement, working: Working
) -> None:
    """Loading a dynamic model copies nothing yet. It sets who loses pages to whom."""
    if placement.keeps and all(cargo.is_whole for cargo in cargoes):
        return  # it would take a good part of a resident encode's time
    if makes_room:
        patchers = [cargo.patcher for cargo in cargoes]
        management.load_models_gpu(patchers, memory_required=working.resident)
        return
    for cargo in cargoes:
        _enlist(cargo.patcher)
        if placement.keeps:
            cargo.give_way()
        else:
            cargo.leave()


def _enlist(patcher: comfy.model_patcher.ModelPatcher) -> Any:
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
