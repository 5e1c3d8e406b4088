"""What the engine asks of the program around it. ComfyUI's adapter overrides these answers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..families import Taps
from ..gpu.runner import GpuRunner
from ..models.layers import Model
from ..models.runner import Advance, Overlay
from ..options import Options
from ..placement import Generation
from ..prompt.notices import Notice
from ..weights import StoredTensor, Weights
from .status import Status


class Output(NamedTuple):
    rows: Tensor
    status: Status


class Encodes(Protocol):
    """An engine."""

    def encode(self, inputs: Sequence[Any], taps: Taps, host: "Host") -> list[Output]: ...


class Host:
    """Lasts for one call."""

    def __init__(self, options: Options, gpu: torch.device | None, is_batch: bool = False) -> None:
        self.device_option, self.batch_rows = options.device_option, options.batch_tokens
        self.gpu = gpu
        self.is_batch = is_batch  # whether prompts may share matmuls, where that moves their bits
        self.generation: Generation | None = None  # while text is generated

    @staticmethod
    def obstacle(weight: StoredTensor) -> str | None:
        """Why its overlay cannot dequantise this format, to follow the format's name."""
        is_ours = weight.host_state is None
        return None if is_ours else "which only ComfyUI's own operations can dequantise"

    def submit(self, engine: Encodes, inputs: Sequence[Any], taps: Taps) -> list[Output]:
        """How a caller's inputs reach an engine. A host may gather several callers' first."""
        return engine.encode(inputs, taps, self)

    def is_ready(self, engine: Encodes, inputs: Sequence[Any], taps: Taps) -> bool:
        """Whether it has gathered them, and already holds what `submit` will give."""
        return False

    def record(self, status: Status) -> None:
        """Is told of each model's part in a prompt."""

    def overlay(self, weights: Weights) -> Overlay:
        return Overlay()

    def gpu_runner(self, model: Model[Any], precision: str, last: GpuRunner | None) -> GpuRunner:
        """One for this host's GPU. It may be the `last` one, with the weights that it holds."""
        assert self.gpu is not None
        return last if last and last.device == self.gpu else GpuRunner(model, precision, self.gpu)

    def passes_in_job(self, weights: Weights, own: int) -> int:
        """How many are known to need these weights, with this call's `own`, if room can be made."""
        return 1

    def why_no_gpu(self) -> str:
        """The notice for someone who asked for the GPU by name."""
        text = "Device {option} needs a GPU, so the CPU was used."
        return Notice("needs_gpu", text, option=self.device_option)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the passes. A call that the cache answers never enters it."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def progress(self, total: int, label: str | None = None) -> Iterator[Advance]:
        """Yields a function to call with the steps done since the last call. It may cancel."""
        with tqdm(total=total, desc=label, disable=label is None, delay=1) as bar:
            yield bar.update
