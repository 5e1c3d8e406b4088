"""Our `CLIP`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from torch import Tensor

from ...text_encoders.buffers import CPU
from ...text_encoders.conditioning_file import Conditioning
from ...text_encoders.engine.result import Encoding
from ...text_encoders.weights import StoredTensor, saved_entries
from .generation import load_writer
from .model import GlyphTextModel
from .patcher import GlyphPatcher
from .tokenizer import TokenPairs


class GlyphCLIP(comfy.sd.CLIP):
    cond_stage_model: GlyphTextModel

    @classmethod
    def around(cls, model: GlyphTextModel, load_device: torch.device) -> "GlyphCLIP":
        target = SimpleNamespace(
            params={}, clip=lambda **_: model, tokenizer=lambda **_: model.tokenizer
        )
        # The stock constructor loads a model at once if it starts out on its load device.
        devices = {"load_device": load_device, "offload_device": CPU, "initial_device": "nowhere"}
        clip = cls(target, model_options=devices, disable_dynamic=True)
        stock = clip.patcher
        clip.patcher = GlyphPatcher(model, stock.load_device, CPU)
        clip.patcher.is_clip, clip.patcher.hook_mode = stock.is_clip, stock.hook_mode
        model.loader_device = stock.load_device
        clip.patcher.make_current()
        return clip

    @property
    def patcher(self) -> GlyphPatcher:
        return self._patcher

    @patcher.setter
    def patcher(self, patcher: GlyphPatcher) -> None:
        # SelectCLIPDevice swaps in a patcher that has a new model.
        assert isinstance(patcher.model, GlyphTextModel)
        self._patcher, self.cond_stage_model = patcher, patcher.model

    def clone(self, disable_dynamic: bool = False) -> "GlyphCLIP":
        clone = GlyphCLIP(no_init=True)
        for name, value in vars(super().clone(disable_dynamic)).items():
            setattr(clone, name, value)
        return clone

    def load_model(self, tokens: object = None) -> GlyphPatcher:
        """Make this clone the current one. Weights go to a GPU only after a cache miss."""
        self.patcher.make_current()
        if self.patcher.load_device == CPU and self.patcher not in management.loaded_models():
            management.load_models_gpu([self.patcher])  # moves nothing; "free memory" finds it
        return self.patcher

    def encode_from_tokens_scheduled(
        self, tokens: TokenPairs, *arguments: Any, **options: Any
    ) -> Conditioning:
        # With scheduled hooks the stock method drops the extras, and so the lettering.
        with self.cond_stage_model.recording() as encodings:
            stock = super().encode_from_tokens_scheduled(tokens, *arguments, **options)
        device = management.intermediate_device()
        return [
            [text, {**encoding.conditioning(device)[0][1], **details}]
            for (text, details), encoding in zip(stock, encodings, strict=True)
        ]

    def encode_together(self, prompts: Sequence[TokenPairs]) -> list[tuple[Conditioning, Encoding]]:
        """Each prompt's conditioning and its details, from one visit to the encoder."""
        model = self.cond_stage_model
        if self.patcher.forced_hooks is not None and self.use_clip_schedule:
            return [self._encode_keyframes(tokens) for tokens in prompts]
        model.reset_clip_options()
        if self.layer_idx is not None:
            model.set_clip_options({"layer": self.layer_idx})
        self.load_model()
        results = []
        for encoding in model.encode_all(prompts):
            [[text, extras]] = encoding.conditioning(management.intermediate_device())
            results.append(([[text, self.add_hooks_to_dict(extras)]], encoding))
        return results

    def _encode_keyframes(self, tokens: TokenPairs) -> tuple[Conditioning, Encoding]:
        with self.cond_stage_model.recording() as encodings:
            return self.encode_from_tokens_scheduled(tokens), encodings[-1]

    def generate(self, tokens: TokenPairs, *arguments: Any, **options: Any) -> Any:
        model = self.cond_stage_model
        if model.writer is None:
            weights, target = model.engine.lineup.text.weights, model.tokenizer.target
            model.writer = load_writer(weights, target, self.patcher.load_device)
        writer = model.writer
        if self.patcher.patches:
            writer = writer.clone()
            writer.patcher.patches_uuid = self.patcher.patches_uuid
            writer.patcher.patches = {
                key: list(patch.records) for key, patch in self.patcher.all_patches().items()
            }
        # Its tokenizer has options that only writing uses, such as `thinking`.
        if call := getattr(tokens[model.tokenizer.clip_name][0], "call", None):
            tokens = writer.tokenize(call[0], **call[1])
        return writer.generate(tokens, *arguments, **options)

    def state_dict_for_saving(self) -> dict[str, Tensor]:
        """Every tensor of the source files, built or not, with patches merged."""
        patched = self.patcher.all_patches()
        state: dict[str, Tensor] = {}
        for weights in (model.weights for model in self.cond_stage_model.engine.lineup.models):
            weights.check_unchanged()
            for name, stored in {**weights.tensors, **weights.unbuilt}.items():
                key = weights.family.prefix + name
                if key in patched:
                    state[key] = self.patcher.patch_weight_to_device(key).to(_merged_dtype(stored))
                else:
                    state.update(saved_entries(key, stored))
        return state

    get_sd = state_dict_for_saving  # what CLIPSave calls in ComfyUI 0.18


def _merged_dtype(stored: StoredTensor) -> torch.dtype:
    """The file's own type, unless that is too coarse to hold a LoRA's small changes."""
    dtype = stored.data.dtype
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
