"""Our `CLIP`."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from ...text_encoders.files.identity import unchanged
from ...text_encoders.prompt import TARGETS
from ...text_encoders.weights import StoredTensor, saved_entries
from . import builtin
from .devices.host import ComfyHost, Deferred
from .encoder import Call, LoadedEncoder
from .forward.combined import CombinedModel
from .forward.comfyui import check_finite
from .forward.generation import check_can_write
from .forward.methods import replacing
from .reporting import reports, status
from .reporting.reports import Report
from .tokens import rules
from .tokens.tokenizer import TokenPairs
from .weights.patcher import GlyphPatcher

Builtin = comfy.sd.CLIP
Encode = Callable[[Any, TokenPairs], Conditioning]  # one of ComfyUI's methods, on this CLIP


class GlyphCLIP(Builtin):  # type: ignore[misc, valid-type]
    @classmethod
    def around(cls, model: Any, tokenizer: object, encoder: LoadedEncoder) -> "GlyphCLIP":
        vars(model).update(glyph=encoder, dtypes=getattr(model, "dtypes", set()))
        # ComfyUI's constructor loads a model at once if it starts out on its load device.
        devices = {"load_device": CPU, "offload_device": CPU, "initial_device": "nowhere"}
        target = SimpleNamespace(params={}, clip=lambda **_: model, tokenizer=lambda **_: tokenizer)
        clip = cls(target, model_options=devices, disable_dynamic=True)
        made = clip.patcher
        clip.patcher = GlyphPatcher(model, encoder.loader_device, CPU)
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
    def encoder(self) -> LoadedEncoder:
        return self.patcher.encoder

    def clone(self, disable_dynamic: bool = False) -> "GlyphCLIP":
        clone = GlyphCLIP(no_init=True)
        for name, value in vars(super().clone(disable_dynamic)).items():
            setattr(clone, name, value)
        return clone

    def tokenize(self, text: str, return_word_ids: bool = False, **given: Any) -> Any:
        if not self.encoder.has_rules or isinstance(self.patcher.model, CombinedModel):
            return super().tokenize(text, return_word_ids, **given)
        return rules.tokenize(super().tokenize, text, return_word_ids, self.encoder.options, given)

    def clip_layer(self, layer_idx: int | None) -> None:
        """-1 means "skip nothing", yet ComfyUI then drops the final norm that Qwen-Image needs."""
        options = self.encoder.options
        keeps_norm = options.rules != "comfyui" and TARGETS[options.target].taps.normed
        super().clip_layer(None if layer_idx == -1 and keeps_norm else layer_idx)

    def load_model(self, tokens: object = None) -> GlyphPatcher:
        """Make this clone the current one. Our weights go to a GPU only after a cache miss."""
        if self.patcher.load_device == CPU and self.patcher not in management.loaded_models():
            management.load_models_gpu([self.patcher])  # moves nothing; "free memory" finds it
        self.patcher.make_current()
        return self.patcher

    def encode_from_tokens(
        self, tokens: TokenPairs, return_pooled: bool | str = False, return_dict: bool = False
    ) -> Any:
        if Call.on(self.encoder):
            return super().encode_from_tokens(tokens, return_pooled, return_dict)

        def encode(clip: Any, tokens: TokenPairs) -> Conditioning:
            found = Builtin.encode_from_tokens(clip, tokens, return_pooled, return_dict=True)
            return [[found.pop("cond"), found]]

        [[rows, extras]] = self.encode_together([tokens], encode)[0].conditioning
        if return_dict:
            return {"cond": rows, **extras}
        return (rows, extras["pooled_output"]) if return_pooled else rows

    def encode_from_tokens_scheduled(
        self, tokens: TokenPairs, *arguments: Any, **options: Any
    ) -> Conditioning:
        def encode(clip: Any, tokens: TokenPairs) -> Conditioning:
            found: Conditioning = Builtin.encode_from_tokens_scheduled(
                clip, tokens, *arguments, **options
            )
            return found

        return self.encode_together([tokens], encode)[0].conditioning

    def encode_together(
        self, prompts: Sequence[TokenPairs], encode: Encode = Builtin.encode_from_tokens_scheduled
    ) -> list[Report]:
        """Each prompt runs until it needs an engine, and again once all that wait are computed."""
        has_keyframes = self.patcher.forced_hooks is not None and self.use_clip_schedule
        ready: dict[Any, Any] | None = {} if len(prompts) > 1 and not has_keyframes else None
        done: dict[int, Report] = {}
        while len(done) < len(prompts):
            waiting: dict[tuple[Any, Any], list[Any]] = defaultdict(list)
            for number, tokens in enumerate(prompts):
                try:
                    call = Call(self.encoder, ready)
                    done[number] = done.get(number) or self._encode(tokens, encode, call)
                except Deferred as deferred:
                    waiting[deferred.engine, deferred.taps] += deferred.inputs
            for (engine, taps), inputs in waiting.items():
                assert ready is not None
                outputs = engine.encode(inputs, taps, ComfyHost(self.encoder))
                ready |= {(engine, taps, i.key): o for i, o in zip(inputs, outputs, strict=True)}
        made = [done[number] for number in range(len(prompts))]
        reports.log(made)
        status.record(made, self.encoder.options.target)
        return made

    def _encode(self, tokens: TokenPairs, encode: Encode, call: Call) -> Report:
        started = time.perf_counter()
        with self._calling(call), self._cropping(tokens):
            conditioning = encode(self, tokens)
        read, state = rules.tokens_of(tokens), self._status_of(call, started)
        if call.encodings:  # with scheduled hooks ComfyUI's method drops the lettering
            device = management.intermediate_device()
            pairs = zip(conditioning, call.encodings, strict=False)
            conditioning = [
                [rows, each.conditioning(device)[0][1] | extras] for (rows, extras), each in pairs
            ]
            return Report(conditioning, call.encodings[-1].tokens, state)
        if call.modules:  # our own models check their results themselves
            check_finite(conditioning, call)
        if read is None:
            return Report(conditioning, None, state, state.notices)
        return Report(conditioning, replace(read, notices=[*read.notices, *state.notices]), state)

    def generate(
        self,
        tokens: TokenPairs,
        do_sample: bool = True,
        max_length: int = 256,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        def write(clip: Any) -> Any:
            return Builtin.generate(clip, tokens, do_sample, max_length, *arguments, **options)

        model, encoder, started = self.patcher.model, self.encoder, time.perf_counter()
        check_can_write(model, encoder)
        if encoder.generator is not None:
            tokens = encoder.generator.checked(tokens, max_length)
        self.patcher.make_current()
        is_assembled = not isinstance(model, CombinedModel)
        if not is_assembled or builtin.generates_better(self, ComfyHost(encoder).gpu):
            return write(builtin.clone_of(self))
        with self._calling(Call(encoder)) as call:
            ids = write(self)
        reports.log_notices(self._status_of(call, started).notices)
        return ids

    @contextlib.contextmanager
    def _calling(self, call: Call) -> Iterator[Call]:
        self.patcher.make_current()
        with call.entered(), self.patcher.injected():
            yield call

    def _cropping(self, tokens: TokenPairs) -> contextlib.AbstractContextManager[None]:
        model = self.cond_stage_model
        if (end := rules.template_end(model, tokens)) is None:
            return contextlib.nullcontext()
        method = functools.partial(model.encode_token_weights, template_end=end)
        return replacing(model, "encode_token_weights", method)

    def _status_of(self, call: Call, started: float) -> Status:
        state = Status.of_all([*call.statuses, Status(notices=tuple(self.encoder.notices))])
        return replace(state, seconds=max(state.seconds, time.perf_counter() - started))

    def state_dict_for_saving(self) -> dict[str, Tensor]:
        """Every tensor of the source files, built or not, with patches merged."""
        patched = self.patcher.all_patches()
        state: dict[str, Tensor] = {**self.tokenizer.state_dict()}  # some files hold a vocabulary
        with unchanged(self.encoder.stamps):
            for key, stored in self.encoder.stored.items():
                if key in patched:
                    state[key] = self.patcher.patch_weight_to_device(key).to(_merged_dtype(stored))
                else:
                    state.update(saved_entries(key, stored))
        return state

    get_sd = state_dict_for_saving


def _merged_dtype(stored: StoredTensor) -> torch.dtype:
    """The file's own type, unless that is too coarse to hold a LoRA's small changes."""
    dtype = stored.data.dtype
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
