"""ComfyUI's answers to the encoder: its memory management, patches, progress bar and cancel."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import comfy.model_management as management
import comfy.utils
import torch
from torch import Tensor

from ...text_encoders.cache.keys import digest, tensor_digest
from ...text_encoders.kernels.hardware import CPU
from ...text_encoders.models.layers import StoredLayer
from ...text_encoders.placement import Vram
from ...text_encoders.runtime import Advance, Runtime
from ...text_encoders.weights import vision_identity
from .patcher import GlyphPatcher

if TYPE_CHECKING:
    from .model import GlyphTextModel

_log = logging.getLogger(__name__)

_ROOM_FACTOR = 1.1  # load_models_gpu makes room for this many times a model's size


class HostRuntime(Runtime):
    """Lasts for one call, on one clone."""

    def __init__(self, model: "GlyphTextModel", patcher: GlyphPatcher) -> None:
        gpu = None if patcher.load_device == CPU else patcher.load_device
        device = model.options.device
        if patcher.load_device != model.loader_device:  # SelectCLIPDevice overruled the loader
            device = "cpu" if gpu is None else "auto" if device == "cpu" else device
        super().__init__(device, gpu)
        self._model, self._patcher = model, patcher
        self._resident = False

    def patches(self, kind: str) -> str | None:
        if self._patcher.runs_foreign_code():
            return None
        return self._model.patches_digest(self._patcher, kind)

    def vram(self, gpu: torch.device, missing: int, working: int) -> Vram:
        # `to_hold` is what load_models_gpu asks for, so with that much free it evicts nothing.
        # The patcher's own get_free_memory would count the pages of dynamic models as free.
        to_stream = working + management.extra_reserved_memory()
        to_hold = missing * _ROOM_FACTOR + max(to_stream, management.minimum_inference_memory())
        return Vram(int(management.get_free_memory(gpu)), int(to_hold) + 1, int(to_stream))

    def hold(self, gpu: torch.device, layers: Sequence[StoredLayer], working: int) -> None:
        self._model.wanted_layers = layers
        self._patcher.adopt_shared_copies()
        # Loading detaches whichever clone is listed, and with it this one's injections.
        with self._patcher.use_ejected():
            management.load_models_gpu([self._patcher], memory_required=working)
        self._resident = True

    def release(self, layers: Sequence[StoredLayer]) -> None:
        self._resident = False
        for layer in self._model.stored_layers():
            layer.release()
        self._model.release_vision()
        management.soft_empty_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return bool(management.is_oom(error))

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return self._patcher.patched()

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

    def image_key(self, image: Tensor) -> str | None:
        identity = vision_identity(self._model.combined.qwen_weights)
        return identity and digest(identity, tensor_digest(image))

    def embed_image(self, image: Tensor, device: torch.device) -> Tensor:
        tower = self._model.vision(self._patcher)
        if self._resident:
            tower.adopt_shared_copies()
            vram = self.vram(device, tower.model_size() - tower.loaded_size(), 0)
            if vram.free >= vram.to_hold:  # otherwise it streams
                management.load_models_gpu([tower])
        embeddings: Tensor = tower.model(image, device)
        return embeddings
