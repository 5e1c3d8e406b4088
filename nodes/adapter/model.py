"""The `cond_stage_model` of our CLIP: core's contract around the engine."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import shorten
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.engine import Engine
from ...text_encoders.engine.lineup import Lineup
from ...text_encoders.engine.result import Encoding
from ...text_encoders.engine.work import Request
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.families import GLYPH_BYT5, Taps
from ...text_encoders.prompt import like_comfyui
from ...text_encoders.prompt.reports import left_out_lines
from ...text_encoders.weights import weights_from_state_dict
from . import status
from .host import ComfyHost
from .patcher import GlyphPatcher, ManagedModel
from .tokenizer import GlyphTokenizer, Sections, TokenPairs

_log = logging.getLogger(__name__)

_LONGEST_LOG_LINE = 300
# Trainers name Qwen's layers as transformers does. ComfyUI derives a LoRA's keys from the names in
# `state_dict`, so with these in place of "model." it maps theirs too.
_OTHER_STEMS = ("model.language_model.", "model.model.language_model.")


class _WrappedQwen(nn.Module):
    """Qwen, at the place and with the method that other packs hook in the built-in encoder."""

    def __init__(self, owner: "GlyphTextModel") -> None:
        super().__init__()
        self.transformer = owner.engine.lineup.text
        self._uncropped = weakref.WeakMethod(owner.encode_uncropped)

    def encode_token_weights(self, sections: Sections) -> tuple[Tensor, None, dict[str, Tensor]]:
        encode = self._uncropped()
        assert encode is not None
        return encode(sections), None, {}


class GlyphTextModel(ManagedModel):
    """Shared by all clones of a CLIP. It moves nothing until a prompt misses the cache."""

    loader_device: torch.device = CPU

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.tokenizer = GlyphTokenizer(engine.lineup.options, engine.lineup.text.weights.family)
        self._recordings: list[list[Encoding]] = []
        self._taps: Taps | None = None
        self._adopt(engine)

    def _adopt(self, engine: Engine) -> None:
        """Show the engine's layers under the built-in encoder's names."""
        self.engine, models = engine, engine.lineup.models
        family = engine.lineup.text.weights.family
        self.writer: Any = None  # ComfyUI's own CLIP, once text has been generated
        setattr(self, family.comfy_name, _WrappedQwen(self))
        # A second encoder stops ComfyUI from mapping kohya's keys, so an idle one is not shown.
        if engine.lineup.glyphs and self.tokenizer.target.reads_lettering:
            shown = nn.ModuleDict({"transformer": engine.lineup.glyphs})
            setattr(self, GLYPH_BYT5.comfy_name, shown)
        self.aliases = {
            family.prefix + key.replace("model.", stem, 1): family.prefix + key
            for key in (f"{name}.weight" for name in engine.lineup.text.weights.matrices)
            for stem in (_OTHER_STEMS if family.tower else ())
        }
        self.stored = {
            model.weights.family.prefix + key: stored
            for model in models
            for key, stored in model.weights.tensors.items()
        }
        wanted = (each.data for residence in engine.lineup.residences for each in residence.wanted)
        self.dtypes = {data.dtype for data in wanted if data.is_floating_point()}

    def state_dict(self, *arguments: Any, prefix: str = "", **options: Any) -> Any:
        state = super().state_dict(*arguments, prefix=prefix, **options)
        state.update({prefix + alias: state[prefix + key] for alias, key in self.aliases.items()})
        return state

    def encode_token_weights(self, pairs: TokenPairs) -> tuple[Tensor, None, dict[str, Tensor]]:
        [encoding] = self.encode_all([pairs])
        [[text, extras]] = encoding.conditioning(management.intermediate_device())
        return text, extras.pop("pooled_output"), extras

    def encode_all(self, prompts: Sequence[TokenPairs]) -> list[Encoding]:
        encodings = self._encode([self.tokenizer.request_of(pairs) for pairs in prompts])
        name = self.tokenizer.clip_name
        if hook := self._patcher().object_patches.get(f"{name}.encode_token_weights"):
            for at, (pairs, each) in enumerate(zip(prompts, encodings, strict=True)):
                rows = hook(pairs[name])[0][:, each.tokens.crop :][:, : each.text.shape[1]]
                encodings[at] = replace(each, text=rows.cpu())
        for notice in dict.fromkeys(notice for each in encodings for notice in each.notices):
            _log.warning("Glyph Encoder: %s", notice)
        for each in encodings:  # a stock node has no report
            if left_out := left_out_lines(each.tokens):
                _log.info("Glyph Encoder: %s", shorten(" ".join(left_out), _LONGEST_LOG_LINE))
        for recording in self._recordings:
            recording.extend(encodings)
        status.record(encodings)
        return encodings

    def encode_uncropped(self, sections: Sections) -> Tensor:
        """A row for every token, which is what a hook on Qwen expects."""
        requests = [self.tokenizer.request_of({self.tokenizer.clip_name: [s]}) for s in sections]
        whole = [Request(replace(each.tokens, crop=0), each.images, True) for each in requests]
        rows = [
            nn.functional.pad(each.text, (0, 0, 0, each.tokens.ending.dropped))
            for each in self._encode(whole)
        ]
        return torch.cat(rows, dim=1).to(management.intermediate_device())

    def _patcher(self) -> GlyphPatcher:
        patcher = self.current() if self.current else None
        if patcher is None:
            raise GlyphEncoderError("Call load_model on the CLIP before using its model directly.")
        return patcher

    def _encode(self, requests: Sequence[Request]) -> list[Encoding]:
        patcher, option = self._patcher(), self.engine.lineup.options.device_option
        if patcher.load_device != self.loader_device:  # SelectCLIPDevice overruled the loader
            option = "cpu" if patcher.load_device == CPU else "auto" if option == "cpu" else option
        return self.engine.encode(requests, ComfyHost(patcher, option), self._taps)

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
        if "layer" in options:
            layer, blocks = options["layer"], len(self.engine.lineup.text.blocks)
            if not isinstance(layer, int | None):
                raise GlyphEncoderError(f"This CLIP gives one layer at a time, not {layer!r}.")
            target, rules = self.tokenizer.target, self.tokenizer.rules
            self._taps = like_comfyui.taps_of_layer(layer, blocks, target, rules)

    def reset_clip_options(self) -> None:
        self._taps = None

    def load_sd(self, state_dict: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
        """Replace the encoder, or both, that a state dict holds. A missing tensor is an error."""
        old = self.engine
        loaded = {model.weights.family: model.weights for model in old.lineup.models}
        before = old.lineup.text.weights
        target = replace(self.tokenizer.target, families=(before.family,))
        for weights in weights_from_state_dict(state_dict, "The state dict", target):
            weights.check_formats(ComfyHost.obstacle)
            loaded[weights.family] = weights
        text = loaded[before.family].narrowed(before.residence.narrow_to)
        lineup = Lineup(text, loaded.get(GLYPH_BYT5), old.lineup.options)
        self._adopt(Engine(lineup, old.store, old.prepared_folder))
        return [], []

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # torch's version would write into the read-only mapping.
        return self.load_sd(state_dict)
