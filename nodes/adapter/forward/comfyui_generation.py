"""Generate Text with ComfyUI's own decoder on our weights, for a model that we lack."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ....text_encoders.cache import keys
from ....text_encoders.cpu.stepping import StepRunner
from ....text_encoders.engine.status import Status
from ....text_encoders.engine.writing import Stopwatch
from ..encoder import Call, NotUnderstood
from ..weights.mapped import MappedWeight
from .comfyui import RunnerReader
from .methods import original, replacing
from .prefill import Prefill, new_caches


class ComfyGenerator:
    """For the `generate` of one of ComfyUI's transformers, whose keys have the `prefix`."""

    def __init__(self, reader: RunnerReader, prefix: str) -> None:
        self._reader, self._prefix, self.prefill = reader, prefix, Prefill()

    def generate(self, transformer: Any, /, *given: Any, **named: Any) -> Any:
        generate = functools.partial(self._generate, transformer)
        return self._reader.run(self._prefix, transformer, generate, *given, **named)

    def _generate(self, transformer: Any, /, *given: Any, **named: Any) -> Any:
        call, generate = Call.on(self._reader.encoder), original(transformer, "generate")
        assert call is not None
        signature = inspect.signature(generate)
        arguments = signature.bind(*given, **named).arguments
        is_chosen = "execution_dtype" in signature.parameters.keys() - arguments.keys()
        if is_chosen and call.encoder.options.precision == "exact":  # ComfyUI would take bf16
            named["execution_dtype"] = torch.float32
        if "embeds" not in arguments:
            return generate(*given, **named)
        watch = Stopwatch(arguments["embeds"].shape[-2])
        with contextlib.ExitStack() as stack:
            if isinstance(call.row_runner, StepRunner):
                weights = (getattr(it, "stored", None) for it in transformer.model.parameters())
                stack.enter_context(call.row_runner.merging(filter(None, weights)))
            stack.enter_context(_small_weights_read(transformer.model))
            ids = None
            if self.prefill.cuts(transformer, arguments):
                with contextlib.suppress(NotUnderstood), self._reading(transformer, watch, True):
                    ids = generate(*given, **named)
            if ids is None:
                with self._reading(transformer, watch, False):
                    ids = generate(*given, **named)
        call.statuses.append(Status(generation=watch.notice(len(ids))))
        return ids

    @contextlib.contextmanager
    def _reading(self, transformer: Any, watch: Stopwatch, is_cut: bool) -> Iterator[None]:
        """The decoder's first call has the prompt."""
        decoder, capacity = transformer.model, 0
        forward, is_first = decoder.forward, True

        def init_kv_cache(batch: int, rows: int, *given: Any, **named: Any) -> Any:
            nonlocal capacity
            capacity = rows | 1  # unlike any other length of a cache's tensors
            return new_caches(transformer, batch, capacity, *given, **named)

        def read(*given: Any, **named: Any) -> Any:
            nonlocal is_first
            if not is_first:
                return forward(*given, **named)
            is_first, reused = False, 0
            if is_cut and capacity:
                context = self._context(named["embeds"].dtype)
                result, reused = self.prefill.read(decoder, forward, named, capacity, context)
            else:
                result = forward(*given, **named)
            watch.end_prompt(reused)
            return result

        with contextlib.ExitStack() as stack:
            stack.enter_context(replacing(decoder, "forward", read))
            if is_cut:
                stack.enter_context(replacing(transformer, "init_kv_cache", init_kv_cache))
            yield

    def _context(self, dtype: object) -> str | None:
        """All but the rows that shapes a kept state."""
        runner, patches = self._reader.runner, self._reader.encoder.patcher.key()
        assert runner is not None
        model = None if patches is None else keys.digest(patches, str(dtype), str(runner.device))
        return keys.of_context(model, runner.matmul_dtype, runner.rounding_traits)


@contextlib.contextmanager
def _small_weights_read(decoder: nn.Module) -> Iterator[None]:
    """Plain tensors for norms and the like. Each use of a mapped one takes 0.1 ms of a token."""
    slots = [
        (held, name, weight)
        for layer in decoder.modules()
        if not isinstance(layer, nn.Linear | nn.Embedding) and not hasattr(layer, "experts")
        for held in (layer._parameters, layer._buffers)
        for name, weight in held.items()
        if isinstance(weight, MappedWeight) and weight.stored is not None
    ]
    try:
        for held, name, weight in slots:
            held[name] = weight.clone()  # type: ignore[assignment]
        yield
    finally:
        for held, name, weight in slots:
            held[name] = weight  # type: ignore[assignment]
