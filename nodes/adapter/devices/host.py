"""ComfyUI's answers to an engine: its memory management, patches, progress bar and cancel."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import comfy.memory_management
import comfy.model_management as management
import comfy.utils

from ....text_encoders.buffers import CPU
from ....text_encoders.engine.engine import Input
from ....text_encoders.engine.host import Encodes, Host, Output
from ....text_encoders.engine.status import Status
from ....text_encoders.families import Taps
from ....text_encoders.gpu.runner import GpuRunner
from ....text_encoders.models.layers import Model
from ....text_encoders.models.runner import Advance, Overlay
from ....text_encoders.prompt.notices import Notice
from ....text_encoders.weights import Weights
from ..encoder import Call, LoadedEncoder
from ..weights import formats
from ..weights.patcher import GlyphPatcher
from . import dynamic
from .borrowing import BorrowingRunner, lender_on
from .gpu import ComfyGpuRunner, can_read, let_go_of
from .job import passes_in_job

_log = logging.getLogger(__name__)


class ComfyHost(Host):
    """Lasts for one call, on the current clone."""

    obstacle = staticmethod(formats.obstacle)

    def __init__(self, encoder: LoadedEncoder) -> None:
        self._encoder = encoder
        self._patcher: GlyphPatcher = encoder.patcher
        options, device = encoder.options, self._patcher.load_device
        if device != encoder.loader_device:  # SelectCLIPDevice overruled the loader
            on_gpu = "auto" if options.device_option == "cpu" else options.device_option
            options = replace(options, device_option="cpu" if device == CPU else on_gpu)
        call = Call.on(encoder)
        super().__init__(options, None if device == CPU else device, bool(call and call.is_batch))
        self.generation = call.generation if call else None
        self._passes: dict[Weights, int] = {}

    def overlay(self, weights: Weights) -> Overlay:
        return self._patcher.overlay(weights)

    def gpu_runner(self, model: Model[Any], precision: str, last: GpuRunner | None) -> GpuRunner:
        assert self.gpu is not None
        encoder, lender = self._encoder, lender_on(self.gpu, self._encoder)
        own = dynamic.PagingRunner if dynamic.is_on(self.gpu) else ComfyGpuRunner
        kind = own if lender is None else BorrowingRunner
        if not (type(last) is kind and last and (last.device.index or 0) == (self.gpu.index or 0)):
            last = kind(model, precision, self.gpu)
        assert isinstance(last, ComfyGpuRunner)
        last.patcher = weakref.ref(self._patcher)
        if isinstance(last, BorrowingRunner):
            last.borrow_from(lender, encoder.matrices)
        return last

    def passes_in_job(self, weights: Weights, own: int) -> int:
        if self.gpu is not None and weights not in self._passes:
            self._passes[weights] = passes_in_job(self._encoder, weights)
        return self._passes.get(weights, 1) + own - 1

    def why_no_gpu(self) -> str:
        gpu = management.get_torch_device()
        if gpu == CPU or can_read(gpu, self._encoder.stored.values()):
            return super().why_no_gpu()
        return Notice(
            "gpu_lacks_format",
            "This GPU cannot read this file's number format, so the CPU was used. "
            "Use an fp16 or GGUF file.",
        )

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        try:
            with self._patcher.injected():
                yield
        finally:
            if comfy.memory_management.aimdo_enabled and not (self.gpu and dynamic.is_on(self.gpu)):
                let_go_of(stored.data for stored in self._encoder.stored.values())

    @contextlib.contextmanager
    def progress(self, total: int, label: str | None = None) -> Iterator[Advance]:
        if label is not None:
            _log.info("Glyph Encoder: %s. This happens once for a file.", label)
        bar = comfy.utils.ProgressBar(total)

        def advance(steps: int) -> None:
            management.throw_exception_if_processing_interrupted()
            if steps:
                bar.update(steps)

        yield advance

    def submit(self, engine: Encodes, inputs: Sequence[Input], taps: Taps) -> list[Output]:
        """Encode now, or together with what other prompts ask of this engine."""
        call = Call.on(self._encoder)
        if call is None or call.ready is None:
            outputs = engine.encode(inputs, taps, self)
        else:
            outputs = call.gathered(engine, inputs, taps)
        if outputs:
            self.record(next((o for o in outputs if not o.status.cached), outputs[0]).status)
        return outputs

    def is_ready(self, engine: Encodes, inputs: Sequence[Input], taps: Taps) -> bool:
        call = Call.on(self._encoder)
        return call is not None and call.is_ready(engine, inputs, taps)

    def record(self, status: Status) -> None:
        if call := Call.on(self._encoder):
            call.statuses.append(status)
