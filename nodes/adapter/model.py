"""The `cond_stage_model` of our CLIP: core's contract around the combined encoder."""

import contextlib
import logging
import math
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ...text_encoders.combined import CombinedEncoder, Settings
from ...text_encoders.conditioning_file import GLYPHS_KEY
from ...text_encoders.encoding import Encoding
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.kernels.hardware import CPU
from ...text_encoders.prompt import get_target
from ...text_encoders.weights import EncoderWeights, vision_identity, weights_from_state_dict
from .operations import check_formats
from .patcher import GlyphPatcher, ManagedModel
from .patches import patches_digest
from .runtime import HostRuntime
from .tokenizer import GlyphTokenizer, TokenPairs
from .vision import VisionTower

_log = logging.getLogger(__name__)

# Core's names, to which LoRAs map.
PREFIXES = {"qwen": "qwen25_7b.transformer.", "byt5": "byt5_small.transformer."}
_REMEMBERED_DIGESTS = 64


@dataclass(frozen=True)
class Options:
    target: str
    rules: str
    device: str
    settings: Settings


class GlyphTextModel(ManagedModel):
    """Shared by all clones of a CLIP. It moves nothing until a prompt misses the cache."""

    loader_device: torch.device = CPU

    def __init__(self, qwen: EncoderWeights, byt5: EncoderWeights | None, options: Options) -> None:
        super().__init__()
        self.options = options
        self.tokenizer = GlyphTokenizer(options.target, options.rules)
        self._patcher: weakref.ref[GlyphPatcher] | None = None
        self._digests: dict[tuple[uuid.UUID, str], str | None] = {}
        self._recordings: list[list[Encoding]] = []
        self.reset_clip_options()
        self._build(qwen, byt5)

    def _build(self, qwen: EncoderWeights, byt5: EncoderWeights | None) -> None:
        for weights in filter(None, (qwen, byt5)):
            check_formats(weights)
        self.combined = combined = CombinedEncoder(qwen, byt5, self.options.settings)
        self.qwen25_7b = nn.ModuleDict({"transformer": combined.qwen})
        self.byt5_small = combined.byt5 and nn.ModuleDict({"transformer": combined.byt5})
        self.wanted_layers = combined.layers(get_target(self.options.target).layer)
        self.dtypes = {
            layer.weight.dtype for layer in self.wanted_layers if layer.weight.is_floating_point()
        }
        self._vision: GlyphPatcher | None = None
        self._vision_identity: str | None = None

    def encode_token_weights(self, pairs: TokenPairs) -> tuple[Tensor, None, dict[str, Tensor]]:
        [encoding] = self.encode_all([pairs])
        text, extras = for_sampler(encoding)
        return text, None, extras

    def encode_all(self, prompts: Sequence[TokenPairs]) -> list[Encoding]:
        patcher = self._patcher() if self._patcher else None
        if patcher is None:
            raise GlyphEncoderError("Call load_model on the CLIP before using its model directly.")
        requests = [self.tokenizer.request_of(pairs) for pairs in prompts]
        encodings = self.combined.encode(requests, self._layer, HostRuntime(self, patcher))
        for notice in dict.fromkeys(notice for each in encodings for notice in each.notices):
            _log.warning("Glyph Encoder: %s", notice)
        for recording in self._recordings:
            recording.extend(encodings)
        return encodings

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Encoding]]:
        """Collects whole results, of which ComfyUI's calls pass on only a part."""
        self._recordings.append([])
        try:
            yield self._recordings[-1]
        finally:
            self._recordings.pop()

    def set_clip_options(self, options: Mapping[str, Any]) -> None:
        """Only `layer` counts, and only for Qwen. The device is chosen at each encode."""
        layer = options.get("layer", self._layer)
        if not isinstance(layer, int | None):
            raise GlyphEncoderError(f"This CLIP gives one layer at a time, not {layer!r}.")
        # -1 means "skip nothing", yet core then drops the final norm that Qwen-Image needs.
        ends_in_norm = get_target(self.options.target).layer is None
        skips_nothing = layer == -1 and ends_in_norm and self.options.rules != "comfyui"
        self._layer: int | None = None if skips_nothing else layer

    def reset_clip_options(self) -> None:
        self._layer = get_target(self.options.target).layer

    def load_sd(self, state_dict: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
        """Replace the encoder, or both, that a state dict holds. A missing tensor is an error."""
        found = weights_from_state_dict(state_dict, "The state dict", host_formats=True)
        by_kind = {weights.kind: weights for weights in found}
        self._build(
            by_kind.get("qwen", self.combined.qwen_weights),
            by_kind.get("byt5", self.combined.byt5_weights),
        )
        return [], []

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # torch's version would write into the read-only mapping.
        return self.load_sd(state_dict)

    def generate(self, *_: object, **__: object) -> None:
        raise GlyphEncoderError("This CLIP encodes prompts but writes no text. Use Load CLIP.")

    def on_load(self, patcher: GlyphPatcher) -> None:
        self._patcher = weakref.ref(patcher)  # ComfyUI frees a model when its patchers are gone

    def on_unload(self) -> None:
        self.combined.runner.forget()

    def patches_digest(self, patcher: GlyphPatcher, kind: str) -> str | None:
        key = patcher.patches_uuid, kind
        if key not in self._digests:
            if len(self._digests) >= _REMEMBERED_DIGESTS:
                self._digests.clear()
            own = {k: v for k, v in patcher.patches.items() if k.startswith(PREFIXES[kind])}
            self._digests[key] = patches_digest(own)
        return self._digests[key]

    def vision(self, patcher: GlyphPatcher) -> GlyphPatcher:
        """The vision tower's own patcher, built when the first image arrives."""
        qwen = self.combined.qwen_weights
        identity = vision_identity(qwen)  # a GGUF projector may have been replaced
        if self._vision is None or identity != self._vision_identity:
            tower = VisionTower(qwen, self.options.settings.precision)
            self._vision = GlyphPatcher(tower, patcher.load_device, CPU)
            self._vision_identity = identity
        return self._vision

    def release_vision(self) -> None:
        if self._vision is not None:
            self._vision.partially_unload(CPU, math.inf)


def for_sampler(encoding: Encoding) -> tuple[Tensor, dict[str, Tensor]]:
    """Qwen's rows and the extras, where ComfyUI keeps conditioning."""
    device = management.intermediate_device()
    extras = {} if encoding.glyphs is None else {GLYPHS_KEY: encoding.glyphs.to(device)}
    return encoding.text.to(device), extras
