"""Our `CLIP`."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import comfy.model_management as management
import comfy.sd
import torch
from torch import Tensor

from ...text_encoders.buffers import CPU
from ...text_encoders.conditioning_file import Conditioning
from ...text_encoders.engine.status import Status
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.files.identity import unchanged
from ...text_encoders.prompt import TARGETS
from ...text_encoders.weights import StoredTensor, saved_entries
from . import mending, reports, status, stock, writing
from .combined import CombinedModel
from .host import ComfyHost, Deferred
from .patcher import GlyphPatcher
from .reports import Report
from .shared import Shared, Visit
from .tokenizer import TokenPairs

_log = logging.getLogger(__name__)

Stock = comfy.sd.CLIP
Encode = Callable[[Any, TokenPairs], Conditioning]  # one of the stock methods, on any CLIP


class GlyphCLIP(Stock):  # type: ignore[misc, valid-type]
    @classmethod
    def around(cls, model: Any, tokenizer: object, shared: Shared) -> "GlyphCLIP":
        dtypes = set(getattr(model, "dtypes", ())).union(*(w.dtypes for w in shared.prefixes))
        vars(model).update(glyph=shared, dtypes=dtypes)
        model.register_state_dict_post_hook(_add_aliases)
        writing.take_over(model, shared)
        # The stock constructor loads a model at once if it starts out on its load device.
        devices = {
            "load_device": shared.loader_device,
            "offload_device": CPU,
            "initial_device": "nowhere",
        }
        target = SimpleNamespace(params={}, clip=lambda **_: model, tokenizer=lambda **_: tokenizer)
        clip = cls(target, model_options=devices, disable_dynamic=True)
        made = clip.patcher
        clip.patcher = GlyphPatcher(model, shared.loader_device, CPU)
        clip.patcher.is_clip, clip.patcher.hook_mode = made.is_clip, made.hook_mode
        clip.patcher.make_current()
        return clip

    @property
    def patcher(self) -> GlyphPatcher:
        return self._patcher

    @patcher.setter
    def patcher(self, patcher: GlyphPatcher) -> None:
        old = vars(self).get("_patcher")
        if old is not None and old.model is not patcher.model:  # as SelectCLIPDevice may give it
            self.cond_stage_model = patcher.model
        self._patcher = patcher

    @property
    def shared(self) -> Shared:
        return self.patcher.shared

    def clone(self, disable_dynamic: bool = False) -> "GlyphCLIP":
        clone = GlyphCLIP(no_init=True)
        for name, value in vars(super().clone(disable_dynamic)).items():
            setattr(clone, name, value)
        return clone

    def tokenize(self, text: str, return_word_ids: bool = False, **given: Any) -> Any:
        if self.shared.is_twin or isinstance(self.patcher.model, CombinedModel):
            return super().tokenize(text, return_word_ids, **given)
        return mending.tokenize(super().tokenize, text, return_word_ids, self.shared.options, given)

    def clip_layer(self, layer_idx: int | None) -> None:
        """-1 means "skip nothing", yet ComfyUI then drops the final norm that Qwen-Image needs."""
        options = self.shared.options
        is_mended = options.rules != "comfyui" and TARGETS[options.target].taps.normed
        super().clip_layer(None if layer_idx == -1 and is_mended else layer_idx)

    def load_model(self, tokens: object = None) -> GlyphPatcher:
        """Make this clone the current one. Our weights go to a GPU only after a cache miss."""
        self.patcher.load_side()
        if self.patcher.load_device == CPU and self.patcher not in management.loaded_models():
            management.load_models_gpu([self.patcher])  # moves nothing; "free memory" finds it
        self.patcher.make_current()
        return self.patcher

    def encode_from_tokens(
        self, tokens: TokenPairs, return_pooled: bool | str = False, return_dict: bool = False
    ) -> Any:
        if self.shared.visit is not None:
            return super().encode_from_tokens(tokens, return_pooled, return_dict)

        def encode(clip: Any, tokens: TokenPairs) -> Conditioning:
            found = Stock.encode_from_tokens(clip, tokens, return_pooled, return_dict=True)
            return [[found.pop("cond"), found]]

        [[rows, extras]] = self.encode_together([tokens], encode)[0].conditioning
        if return_dict:
            return {"cond": rows, **extras}
        return (rows, extras["pooled_output"]) if return_pooled else rows

    def encode_from_tokens_scheduled(
        self, tokens: TokenPairs, *arguments: Any, **options: Any
    ) -> Conditioning:
        def encode(clip: Any, tokens: TokenPairs) -> Conditioning:
            found: Conditioning = Stock.encode_from_tokens_scheduled(
                clip, tokens, *arguments, **options
            )
            return found

        return self.encode_together([tokens], encode)[0].conditioning

    def encode_together(
        self, prompts: Sequence[TokenPairs], encode: Encode = Stock.encode_from_tokens_scheduled
    ) -> list[Report]:
        """Each prompt runs until it needs an engine, and again once all that wait are computed."""
        has_keyframes = self.patcher.forced_hooks is not None and self.use_clip_schedule
        ready: dict[Any, Any] | None = {} if len(prompts) > 1 and not has_keyframes else None
        done: dict[int, Report] = {}
        while len(done) < len(prompts):
            waiting: dict[tuple[Any, Any], list[Any]] = defaultdict(list)
            for number, tokens in enumerate(prompts):
                try:
                    done[number] = done.get(number) or self._visit(tokens, encode, Visit(ready))
                except Deferred as deferred:
                    waiting[deferred.engine, deferred.taps] += deferred.inputs
            for (engine, taps), inputs in waiting.items():
                assert ready is not None
                outputs = engine.encode(inputs, taps, ComfyHost(self.shared))
                ready |= {(engine, taps, i.key): o for i, o in zip(inputs, outputs, strict=True)}
        made = [done[number] for number in range(len(prompts))]
        reports.log(made)
        status.record(made, self.shared.options.target)
        return made

    def _visit(self, tokens: TokenPairs, encode: Encode, visit: Visit) -> Report:
        shared, started = self.shared, time.perf_counter()
        outer, shared.visit = shared.visit, visit
        try:
            self.patcher.make_current()
            with self.patcher.injected(), mending.cropping(self.cond_stage_model, tokens):
                conditioning = encode(self, tokens)
        except Exception as error:
            twin, notice = self._twin_after(error)
            with mending.cropping(twin.cond_stage_model, tokens):
                return Report(encode(twin, tokens), mending.tokens_of(tokens), None, [notice])
        finally:
            shared.visit = outer
        read, state = mending.tokens_of(tokens), Status.of_all(visit.statuses)
        state = replace(state, seconds=max(state.seconds, time.perf_counter() - started))
        if visit.encodings:  # with scheduled hooks the stock method drops the lettering
            device = management.intermediate_device()
            pairs = zip(conditioning, visit.encodings, strict=False)
            conditioning = [
                [rows, each.conditioning(device)[0][1] | extras] for (rows, extras), each in pairs
            ]
            return Report(conditioning, visit.encodings[-1].tokens, state)
        if read is None:
            return Report(conditioning, None, state, state.notices)
        return Report(conditioning, replace(read, notices=[*read.notices, *state.notices]), state)

    def _twin_after(self, error: Exception) -> tuple[Any, str]:
        """ComfyUI's own CLIP and the notice of it, if that may get past this error."""
        is_plain = isinstance(error, GlyphEncoderError) or management.is_oom(error)
        if is_plain or isinstance(self.patcher.model, CombinedModel):
            raise error
        reason = stock.reason_of(error)
        try:
            return stock.twin_of(self), stock.runs_on_comfyui(reason)
        except GlyphEncoderError as refusal:
            raise GlyphEncoderError(
                f"Glyph Encoder cannot go on, since {reason}. {refusal}"
            ) from error

    def generate(
        self,
        tokens: TokenPairs,
        do_sample: bool = True,
        max_length: int = 256,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        def write(clip: Any, tokens: TokenPairs) -> Any:
            return Stock.generate(clip, tokens, do_sample, max_length, *arguments, **options)

        if (writer := self.shared.writer) is None:
            weights = next(iter(self.shared.prefixes))
            if weights.family.name == "qwen" or weights.family.rope is None:
                raise writing.cannot_write(weights)
            return write(stock.twin_of(self), tokens)
        tokens = writer.checked(tokens, max_length)
        self.patcher.make_current()
        if stock.writes_better(self, ComfyHost(self.shared).gpu):
            return write(stock.twin_of(self), tokens)
        try:
            with self.patcher.injected():
                return write(self, tokens)
        except Exception as error:
            twin, notice = self._twin_after(error)
        _log.warning("Glyph Encoder: %s", notice)
        return write(twin, tokens)

    def state_dict_for_saving(self) -> dict[str, Tensor]:
        """Every tensor of the source files, built or not, with patches merged."""
        shared, patched = self.shared, self.patcher.all_patches()
        state: dict[str, Tensor] = shared.side.model_state_dict_for_saving() if shared.side else {}
        state |= self.tokenizer.state_dict()  # Wan's and LTX's vocabulary is in their file
        with unchanged([stamp for weights in shared.prefixes for stamp in weights.stamps]):
            for key, stored in shared.stored.items():
                if key in patched:
                    state[key] = self.patcher.patch_weight_to_device(key).to(_merged_dtype(stored))
                else:
                    state.update(saved_entries(key, stored))
        return state

    get_sd = state_dict_for_saving


def _add_aliases(model: Any, state: dict[str, Tensor], prefix: str, _: object) -> None:
    aliases = model.glyph.aliases.items()
    state.update({prefix + a: state[prefix + key] for a, key in aliases if prefix + key in state})


def _merged_dtype(stored: StoredTensor) -> torch.dtype:
    """The file's own type, unless that is too coarse to hold a LoRA's small changes."""
    dtype = stored.data.dtype
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
