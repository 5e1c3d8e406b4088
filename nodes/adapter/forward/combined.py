"""Our combined encoder as a `cond_stage_model`: for Hunyuan, and what this ComfyUI cannot build."""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ....text_encoders.combined import CombinedEncoder
from ....text_encoders.errors import GlyphEncoderError
from ....text_encoders.families import GLYPH_BYT5, Taps
from ....text_encoders.prompt import like_comfyui
from ....text_encoders.weights import EncoderWeights
from ..devices.host import ComfyHost
from ..encoder import Call, LoadedEncoder
from ..tokens.tokenizer import DualTokenizer, Sections, TokenPairs


class _WrappedQwen(nn.Module):
    """Qwen, at the place and with the method that other packs hook in the built-in encoder."""

    def __init__(self, owner: "CombinedModel") -> None:
        super().__init__()
        self.transformer = nn.ModuleDict({"model": owner.encoder.text.model})
        self._uncropped = weakref.WeakMethod(owner.encode_uncropped)

    def encode_token_weights(self, sections: Sections) -> tuple[Tensor, None, dict[str, Tensor]]:
        encode = self._uncropped()
        assert encode is not None
        return encode(sections), None, {}


class CombinedModel(nn.Module):
    def __init__(
        self, text: EncoderWeights, glyphs: EncoderWeights | None, loaded: LoadedEncoder
    ) -> None:
        super().__init__()
        self.glyph, self.tokenizer = loaded, DualTokenizer(loaded.options, text.family.token_key)
        # A second encoder stops ComfyUI from mapping kohya's keys, so an idle one is not shown.
        glyphs = glyphs if self.tokenizer.target.reads_lettering else None
        self.encoder = CombinedEncoder(
            text, glyphs, loaded.options, loaded.cache, loaded.prepared_folder
        )
        self._taps: Taps | None = None
        loaded.keep(text.family.prefix, loaded.add(self.encoder.text).weights)
        setattr(self, text.family.comfy_name, _WrappedQwen(self))
        if self.encoder.glyphs:
            byt5 = loaded.add(self.encoder.glyphs).model
            setattr(self, GLYPH_BYT5.comfy_name, nn.ModuleDict({"transformer": byt5}))

    def encode_token_weights(self, pairs: TokenPairs) -> tuple[Tensor, None, dict[str, Tensor]]:
        tokens, name = self.tokenizer.tokens_of(pairs), self.tokenizer.clip_name
        [encoding] = self.encoder.encode([tokens], ComfyHost(self.glyph), self._taps)
        if hook := self.glyph.patcher.object_patches.get(f"{name}.encode_token_weights"):
            rows = hook(pairs[name])[0][:, tokens.crop :][:, : encoding.text.shape[1]]
            encoding = replace(encoding, text=rows.cpu())
        if call := Call.on(self.glyph):
            call.encodings.append(encoding)
        [[text, extras]] = encoding.conditioning(management.intermediate_device())
        return text, extras.pop("pooled_output"), extras

    def encode_uncropped(self, sections: Sections) -> Tensor:
        """A row for every token, which is what a hook on Qwen expects."""
        prompts = (self.tokenizer.tokens_of({self.tokenizer.clip_name: [s]}) for s in sections)
        whole = [replace(each, crop=0) for each in prompts]
        rows = [
            nn.functional.pad(each.text, (0, 0, 0, each.tokens.ending.dropped))
            for each in self.encoder.encode(whole, ComfyHost(self.glyph), self._taps)
        ]
        return torch.cat(rows, dim=1).to(management.intermediate_device())

    def set_clip_options(self, options: Mapping[str, Any]) -> None:
        """Only `layer` counts, and only for Qwen. The device is chosen at each encode."""
        if "layer" in options:
            layer, blocks = options["layer"], len(self.encoder.text.model.layers)
            if not isinstance(layer, int | None):
                raise GlyphEncoderError(f"This CLIP gives one layer at a time, not {layer!r}.")
            self._taps = like_comfyui.taps_of_layer(layer, blocks, self.tokenizer.target)

    def reset_clip_options(self) -> None:
        self._taps = None
