"""Our `CLIP`."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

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
from . import builtin, gathering, generating
from .ahead.choice import waiting_prompts
from .caching import CachedCalls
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


class _Tokenized(NamedTuple):
    """The last prompt, until it is encoded."""

    tokens: Any
    text: str
    again: Callable[["GlyphCLIP", str], Any]  # tokenizes another text with the same pictures


class GlyphCLIP(Builtin):  # type: ignore[misc, valid-type]
    _tokenized: _Tokenized | None = None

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
        again = functools.partial(GlyphCLIP._tokenize, word_ids=return_word_ids, given=given)
        self._tokenized = _Tokenized(again(self, text), text, again)
        return self._tokenized.tokens

    def _tokenize(self, text: str, word_ids: bool, given: dict[str, Any]) -> Any:
        if not self.encoder.has_rules or isinstance(self.patcher.model, CombinedModel):
            return super().tokenize(text, word_ids, **given)
        return rules.tokenize(super().tokenize, text, word_ids, self.encoder.options, given)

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
        calls, started = CachedCalls(self), time.perf_counter()
        each = [functools.partial(self._encode, calls, encode, tokens) for tokens in prompts]
        has_keyframes = self.patcher.forced_hooks is not None and self.use_clip_schedule
        self.patcher.make_current()
        if len(prompts) > 1 and not has_keyframes:
            made = gathering.encode_batch(self.encoder, each)
        elif len(prompts) == 1 and (waiting := self._waiting(calls, encode, prompts[0])):
            own, count = gathering.encode_with_waiting(self.encoder, each[0], _is_miss, waiting)
            seconds = time.perf_counter() - started
            made = [
                replace(
                    own, status=own.status and replace(own.status, ahead=count, seconds=seconds)
                )
            ]
        else:
            made = [one(Call(self.encoder)) for one in each]
        reports.log(made)
        status.record(made, self.encoder.options.target)
        return made

    def _waiting(
        self, calls: CachedCalls, encode: Encode, tokens: TokenPairs
    ) -> Iterator[gathering.Waiting] | None:
        """What the queue will ask of this CLIP, if it pays to encode that now."""
        last, self._tokenized = self._tokenized, None
        if last is None or last.tokens is not tokens:
            return None

        def encoded(text: str, call: Call) -> bool:
            return _is_miss(self._encode(calls, encode, last.again(self, text), call))

        return waiting_prompts(calls, self.encoder, last.text, tokens, encoded)

    def _encode(self, calls: CachedCalls, encode: Encode, tokens: TokenPairs, call: Call) -> Report:
        started = time.perf_counter()
        with self._calling(call), calls.encoding(call), self._cropping(tokens):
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
        def write(clip: Any, checked: TokenPairs) -> Any:
            return Builtin.generate(clip, checked, do_sample, max_length, *arguments, **options)

        encoder, started, self._tokenized = self.encoder, time.perf_counter(), None
        check_can_write(self.patcher.model, encoder)
        self.patcher.make_current()
        call, given = Call(encoder), (tokens, do_sample, max_length, arguments, options)
        generate = functools.partial(self._generate, write, tokens, max_length, call)
        is_random = do_sample and _seed_of(arguments, options) is None
        ids = generate() if is_random else CachedCalls(self).generated(call, given, generate)
        state = self._status_of(call, started)
        reports.log_notices(state.notices)
        if state.hits or not state.cached:  # ComfyUI's own copy has no status
            status.record([Report([], None, state, state.notices)], encoder.options.target)
        return ids

    def _generate(
        self, write: Callable[[Any, TokenPairs], Any], tokens: TokenPairs, most: int, call: Call
    ) -> Any:
        encoder = self.encoder
        if encoder.generator is not None:
            tokens = encoder.generator.checked(tokens, most)
        if isinstance(self.patcher.model, CombinedModel):  # ComfyUI built no model to generate with
            return builtin.generate(self, lambda clip: write(clip, tokens))
        return generating.generate(self, call, lambda clip: write(clip, tokens))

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
        module = "" if self.encoder.has_rules else type(self.patcher.model).__module__
        seconds = max(state.seconds, time.perf_counter() - started)
        return replace(state, seconds=seconds, built_for=module.rpartition(".")[2])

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


def _is_miss(report: Report) -> bool:
    return report.status is not None and not report.status.cached


def _seed_of(arguments: Sequence[Any], options: dict[str, Any]) -> object:
    """Of a call of `generate` with these after its first three arguments."""
    names = [*inspect.signature(Builtin.generate).parameters][4:]
    return (dict(zip(names, arguments, strict=False)) | options).get("seed")


def _merged_dtype(stored: StoredTensor) -> torch.dtype:
    """The file's own type, unless that is too coarse to hold a LoRA's small changes."""
    dtype = stored.data.dtype
    return dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
