"""Answers a CLIP's calls from the cache, and files what they compute."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import comfy.model_management as management
import comfy.sd
import comfy.sd1_clip
import torch
from comfy.cli_args import args as flags
from comfy.text_encoders import llama
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ...text_encoders.cache import keys
from ...text_encoders.cache.keys import Route
from ...text_encoders.engine.caching import likely_routes, route_taken
from ...text_encoders.engine.status import Status
from ...text_encoders.errors import WeightFileError
from ...text_encoders.files.identity import identify
from ...text_encoders.prompt.notices import Notice
from . import fingerprint
from .devices.host import ComfyHost
from .encoder import Call, LoadedEncoder
from .forward.combined import CombinedModel
from .forward.comfyui import check_finite
from .forward.methods import modules_of, replacing

_METHOD = "encode_token_weights"  # all that a CLIP asks of its model to encode
_NOT_CACHED = (
    "This result is not cached, since another node pack has changed the encoder's code ({name})."
)


class AlreadyCached(BaseException):
    """Leaves a waiting prompt whose result need not be read now."""


class _Opaque(Exception):
    """An argument is of a kind whose effect no digest can cover."""


class CachedCalls:
    """For one call of a CLIP, with all the prompts that it encodes."""

    def __init__(self, clip: Any) -> None:
        self._encoder: LoadedEncoder = clip.encoder
        self._model, self._patcher = clip.cond_stage_model, clip.patcher
        self._model_keys: dict[bool, str | None] = {}  # with and without pictures
        self._route: Route | None = None  # of the running job's own prompt
        self._notices: tuple[str, ...] = ()
        if self._encoder.cache and self._patcher.object_patches:
            self._refuse(next(iter(self._patcher.object_patches)))

    @property
    def is_on(self) -> bool:
        """As far as is known by now."""
        if self._encoder.cache is None or self._patcher.key() is None:
            return False
        return None not in self._model_keys.values()

    @contextlib.contextmanager
    def encoding(self, call: Call) -> Iterator[None]:
        """Below ComfyUI's `CLIP`, so the model has its options, and hooks are added as usual."""
        is_combined = isinstance(self._model, CombinedModel)  # which caches its two parts itself
        if is_combined or not self.is_on:
            call.statuses.append(Status(notices=() if is_combined else self._notices))
            yield
            return
        cached = functools.partial(self._encoded, call, getattr(self._model, _METHOD))
        with replacing(self._model, _METHOD, cached):
            yield

    def generated(self, call: Call, given: object, generate: Callable[[], Any]) -> Any:
        """`given` holds all arguments of `CLIP.generate`."""
        if not self.is_on:
            return generate()
        self._model.reset_clip_options()  # as `generate` will
        # ComfyUI's own copy may generate, whose classes the combined model does not have.
        code = comfy.sd.CLIP.generate, comfy.sd1_clip.SDClipModel, llama.BaseGenerate, llama.Llama2_
        return self._answer(call, self._key(given, *code), generate)

    def _encoded(self, call: Call, encode: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        def checked() -> Any:
            result = encode(*given, **named)
            if call.modules:  # our own models check their results themselves
                check_finite(result, call)
            return result

        return self._answer(call, self._key((given, named)), checked)

    def _answer(self, call: Call, key: str | None, compute: Callable[[], Any]) -> Any:
        encoder, cache, host = self._encoder, self._encoder.cache, ComfyHost(self._encoder)
        if key is None or cache is None:
            call.statuses.append(Status(notices=self._notices))
            return compute()
        for stamp in encoder.stamps:
            stamp.check_unchanged()
        routes = likely_routes(host, encoder.engines)
        if call.is_ahead and not call.ready and cache.has(key, routes):
            raise AlreadyCached
        if not (call.is_ahead or call.ready) and (found := cache.get(key, routes)):
            [[result, extras]], _ = found
            call.statuses.append(Status(hits=(encoder.name,)))
            return _placed(result, extras["on_cpu"])
        result = compute()
        route = route_taken(host, call.statuses)
        self._route = self._route or route
        # A waiting prompt that found the GPU too full may fare better in its own job.
        if route == self._route or not call.is_ahead:
            on_cpu = [not isinstance(it, Tensor) or it.is_cpu for it in tree_leaves(result)]
            cache.put(key, route, [[result, {"on_cpu": on_cpu}]])
        return result

    def _key(self, arguments: object, *code: object) -> str | None:
        tensors: list[Tensor] = []
        try:
            described = _describe(arguments, tensors)
            sees = bool(tensors)
            if sees not in self._model_keys:
                self._model_keys[sees] = None
                self._model_keys[sees] = self._model_key(sees, code)
        except fingerprint.ForeignCode as name:
            self._refuse(str(name))
            return None
        except (_Opaque, WeightFileError):  # the call itself will say what is wrong with a file
            return None
        model = self._model_keys[sees]
        return model and keys.digest(model, described, [*map(keys.of_tensor, tensors)])

    def _refuse(self, name: str) -> None:
        self._notices = (Notice("not_cached", _NOT_CACHED, name=name),)

    def _model_key(self, sees: bool, code: tuple[object, ...]) -> str:
        """The towers count only for a prompt with a picture or a sound, which opens them."""
        encoder, model = self._encoder, self._model
        sources = [*encoder.towers, *filter(None, [encoder.projector])]
        towers = [each.identity() for each in sources] if sees else []
        unread = set() if sees else {it for each in encoder.towers for it in each.modules()}
        modules = () if isinstance(model, CombinedModel) else modules_of(model)
        read = (each for each in modules if each not in unread)
        return keys.digest(
            [identify(each.title, each.stamps) for each in encoder.files],
            towers,
            encoder.options,
            encoder.has_rules,
            sorted(name for name, it in vars(flags).items() if it and name.endswith("_text_enc")),
            self._patcher.key(),
            fingerprint.of_modules(read, *code),
        )


def _describe(value: object, tensors: list[Tensor]) -> object:
    """Its tensors are added to the list."""
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_describe(each, tensors) for each in value]
    if isinstance(value, Mapping):
        return tuple((_describe(key, tensors), _describe(it, tensors)) for key, it in value.items())
    if isinstance(value, numbers.Integral):
        return int(value)
    if type(value) in (Tensor, torch.nn.Parameter):
        assert isinstance(value, Tensor)
        tensors.append(value)
        return ...
    raise _Opaque


def _placed(result: Any, on_cpu: list[bool]) -> Any:
    """With its tensors where ComfyUI's model leaves them."""
    (leaves, structure), device = tree_flatten(result), management.intermediate_device()
    pairs = zip(leaves, on_cpu, strict=True)
    return tree_unflatten([it if stays else it.to(device) for it, stays in pairs], structure)
