"""What all clones of one of our CLIPs share."""

import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import comfy.model_management as management
import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.cache.store import DiskStore
from ...text_encoders.encoding import Encoding
from ...text_encoders.engine.engine import Engine
from ...text_encoders.engine.host import Output
from ...text_encoders.engine.status import Status
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.gpu.runner import GpuRunner
from ...text_encoders.options import Options
from ...text_encoders.weights import EncoderWeights, StoredTensor

AnEngine = TypeVar("AnEngine", bound=Engine[Any])

HEAD = "lm_head.weight"
# How trainers have named a decoder's layers. ComfyUI derives a LoRA's keys from the names in
# `state_dict`, so with these in place of "model." it maps theirs too.
_OTHER_STEMS = ("model.language_model.", "model.model.language_model.", "model.model.")


class NotUnderstood(Exception):
    """ComfyUI has built or asked for something that only its own code is known to get right."""


@dataclass
class Visit:
    """One prompt's way through a CLIP, of which ComfyUI's calls pass on only a part."""

    ready: dict[tuple[object, ...], Output] | None = None  # in a batch, by engine, taps and input
    statuses: list[Status] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)  # of the combined encoder


@dataclass(eq=False)
class Shared:
    options: Options  # its target is the `type` of a twin loader
    store: DiskStore | None
    prepared_folder: Path
    reload: Callable[[Options, bool], Any]  # makes the CLIP anew, with or without the cache
    load_stock: Callable[[], Any]  # makes the one that Load CLIP would give
    loader_device: torch.device = CPU
    is_twin: bool = False  # of a stock loader, rather than Glyph CLIP Loader with its `rules`
    engines: list[Engine[Any]] = field(default_factory=list)
    prefixes: dict[EncoderWeights, str] = field(default_factory=dict)  # of their keys in the CLIP
    stored: dict[str, StoredTensor] = field(default_factory=dict)  # all that the files hold
    aliases: dict[str, str] = field(default_factory=dict)  # other keys, for more LoRAs to find
    side: Any = None  # a stock patcher for the weights that are not ours, if there are any
    stock: Any = None  # ComfyUI's own CLIP, once it was needed
    writer: Any = None  # if ComfyUI has built a wrapper around our decoder
    # The clone whose patches count. ComfyUI frees a model when its patchers are gone.
    current: weakref.ref[Any] | None = None
    patch_keys: dict[tuple[uuid.UUID, EncoderWeights], str | None] = field(default_factory=dict)
    visit: Visit | None = None

    def add(self, prefix: str, engine: AnEngine) -> AnEngine:
        self.engines.append(engine)
        self.prefixes[engine.weights] = prefix
        self.keep(prefix, engine.weights)
        for key in (f"{name}.weight" for name in engine.weights.matrices):
            for stem in _OTHER_STEMS if key.startswith("model.") else ():
                self.aliases[prefix + key.replace("model.", stem, 1)] = prefix + key
        return engine

    def keep(self, prefix: str, weights: EncoderWeights) -> None:
        tensors = {**weights.tensors, **weights.unbuilt}
        self.stored |= {prefix + key: each for key, each in tensors.items()}

    def unload_stock(self) -> None:
        """ComfyUI's own copy of the weights must not sit on a card beside ours."""
        if self.stock is not None and self.stock.patcher.loaded_size():
            management.unload_model_and_clones(self.stock.patcher)

    @property
    def patcher(self) -> Any:
        if (patcher := self.current() if self.current else None) is None:
            raise GlyphEncoderError("Call load_model on the CLIP before using its model directly.")
        return patcher

    @property
    def gpu_runners(self) -> list[GpuRunner]:
        return [engine.gpu for engine in self.engines if engine.gpu]
