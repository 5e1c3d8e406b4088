"""ComfyUI's answers to the engine: its memory management, patches, progress bar and cancel."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import comfy.model_management as management
import comfy.utils
import torch
from torch import Tensor

from ...text_encoders.backends.base import BaseBackend
from ...text_encoders.buffers import CPU
from ...text_encoders.engine.host import Advance, Host
from ...text_encoders.engine.placement import Vram
from ...text_encoders.families import Family
from ...text_encoders.models.layers import Backend
from ...text_encoders.weights import EncoderWeights, Residence
from . import vision
from .backends import ComfyGpuBackend, WithHostFormats
from .patcher import GlyphPatcher
from .patches import WithPatches

_log = logging.getLogger(__name__)

_ROOM_FACTOR = 1.1  # load_models_gpu makes room for this many times a model's size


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
        return WithPatches(WithHostFormats(backend), patches)

    def vram(self, gpu: torch.device, missing: int, working: int) -> Vram:
        # `to_hold` is what load_models_gpu asks for, so with that much free it evicts nothing.
        # The patcher's own get_free_memory would count the pages of dynamic models as free.
        to_stream = working + management.extra_reserved_memory()
        to_hold = missing * _ROOM_FACTOR + max(to_stream, management.minimum_inference_memory())
        return Vram(int(management.get_free_memory(gpu)), int(to_hold) + 1, int(to_stream))

    def hold(self, gpu: torch.device, residences: Sequence[Residence], working: int) -> None:
        # What another loader has put there counts as loaded, so that no room is made for it.
        for residence in residences:
            residence.hold(gpu, budget=0)
        management.load_models_gpu([self._patcher], memory_required=working)

    def empty_cache(self) -> None:
        management.soft_empty_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return bool(management.is_oom(error))

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return self._patcher.injected()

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
