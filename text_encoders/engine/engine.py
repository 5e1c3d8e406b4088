"""The steps that every model takes, whoever asks: place it, and run its passes."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from ..cache import keys
from ..cpu.int8_weights import PreparedFileChanged, ran_as_balanced
from ..cpu.runner import CpuRunner
from ..errors import WeightFileError
from ..families import Taps
from ..files.residency import is_in_memory
from ..gpu.runner import GpuRunner
from ..models.layers import Model
from ..models.runner import Overlay, Runner
from ..placement import Placement, Working, choose, step_down
from ..prompt.notices import Notice
from ..weights import StoredTensor, Weights
from .host import Host, Output
from .status import Status

_DTYPE_NAMES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.int16: "int16",
    torch.int8: "int8",
}
_CHECK_SECONDS = 0.5  # so long may a program that wants to rewrite the file wait for us to let go
_INT8_IS_FOR_CPUS = Notice("int8_on_gpu", "its int8 kernels are for the CPU")
# What may join a pass for waiting jobs. So many rows take about as long as a slow disk or bus.
_AHEAD_ROWS_ON_CPU, _AHEAD_ROWS_ON_GPU = 1024, 8192
_AHEAD_BYTES = 1_000_000_000

Item = TypeVar("Item")


class Input(Protocol):
    @property
    def key(self) -> str:
        """Covers all of it that changes its result."""

    @property
    def length(self) -> int:
        """In rows."""


AnInput = TypeVar("AnInput", bound=Input)


@dataclass
class Call:
    """One call of `encode`."""

    taps: Taps
    overlay: Overlay
    key: str | None  # of all that its inputs have in common
    is_batch: bool = False  # if not, each input must get the bits that it would get alone
    outputs: dict[str, Output] = field(default_factory=dict)  # by their inputs' keys
    notices: list[str] = field(default_factory=list)
    failures: int = 0  # of the prepared int8 weights


class Engine(Generic[AnInput]):
    """Each kind of model says how it runs a pass."""

    title: str  # what the status calls the model
    also_reads: Sequence[StoredTensor] = ()  # matrices beside the blocks'

    def __init__(self, model: Model[Any], precision: str, prepared_folder: Path) -> None:
        self.model, self.precision = model, precision
        self.weights: Weights = model.weights
        self.cpu = CpuRunner(model.weights, precision, prepared_folder)
        self.gpu: GpuRunner | None = None
        self._depth = 0  # of the last pass
        self._int8_notices: list[str] = []  # for the next call

    def encode(self, inputs: Sequence[AnInput], taps: Taps, host: Host) -> list[Output]:
        """Each output's rows are the caller's own, to write into."""
        outputs, given = self.encode_with(inputs, (), taps, host), set[str]()
        found = []
        for each in inputs:
            rows, status = outputs[each.key]
            found.append(Output(rows.clone() if each.key in given else rows, status))
            given.add(each.key)
        return found

    def encode_with(
        self, inputs: Sequence[AnInput], ahead: Sequence[AnInput], taps: Taps, host: Host
    ) -> dict[str, Output]:
        """The outputs by their inputs' keys, also for those of `ahead` that could share a pass."""
        started, overlay = time.perf_counter(), host.overlay(self.weights)
        self.weights.check_unchanged()
        key = keys.of_model(self.weights, overlay.key, self.precision, taps)
        call = Call(taps, overlay, key, host.is_batch)
        missing, placement = _distinct(inputs), None
        if ahead:
            self._try_ahead(call, missing, _distinct([*inputs, *ahead])[len(missing) :], host)
        while missing := [each for each in missing if each.key not in call.outputs]:
            runner, placement, working = self._place(call, missing, (), host, failed=placement)
            try:
                self._run(call, missing, (), host, runner, placement, working)
            except PreparedFileChanged:
                call.failures += 1
            except Exception as error:
                if not (isinstance(runner, GpuRunner) and runner.is_out_of_memory(error)):
                    raise
        seconds, self._int8_notices = time.perf_counter() - started, []
        common = Status(seconds, notices=tuple(dict.fromkeys(call.notices)))
        return {
            name: Output(rows, Status.of_all([status, common]))
            for name, (rows, status) in call.outputs.items()
        }

    def run(self, inputs: Sequence[AnInput], call: Call, runner: Runner) -> list[Tensor]:
        """One pass. It must `check` whatever it gives back or keeps."""
        raise NotImplementedError

    def rows_of(self, input_: AnInput, runner: Runner) -> int:
        """How many it adds to a pass."""
        return input_.length

    def rows_in(self, inputs: Sequence[AnInput], runner: Runner) -> int:
        """How many a pass has."""
        return sum(self.rows_of(each, runner) for each in inputs)

    def row_bytes(self, inputs: Sequence[AnInput], call: Call, runner: Runner) -> int:
        """The memory that each row takes throughout a pass."""
        return 4 * self.weights.size["width"] * (4 + len(call.taps.blocks))

    def check(self, results: Iterable[Tensor]) -> None:
        self.weights.check_unchanged()
        if self.cpu.int8:
            self.cpu.int8.check_unchanged()
        if not all(map(is_finite, results)):
            raise not_finite(self.weights.name)

    def is_at_hand(self, host: Host) -> bool:
        """Whether a pass would fetch no weights, from the disk or over the bus."""
        if host.gpu is not None and host.device_option != "cpu":
            return self.gpu is not None and not self.gpu.missing_bytes()
        int8 = self.cpu.int8.matrices if self.cpu.int8 else {}
        read = self.weights.read_up_to(self._depth) if self._depth else ()
        return bool(read) and is_in_memory(
            [int8[each].values if each in int8 else each.data for each in read]
        )

    def prepare_int8(self, host: Host, failures: int = 0) -> bool:
        """Returns whether the CPU will multiply in int8."""
        if self.cpu.int8:
            self._int8_notices += self.cpu.int8.open(host.progress, failures)
        return self.cpu.matmul_dtype == torch.int8

    def _try_ahead(
        self, call: Call, inputs: Sequence[AnInput], ahead: Sequence[AnInput], host: Host
    ) -> None:
        """Once, and only where `inputs` would run alone, so that no result depends on `ahead`."""
        runner, _, _ = self._place(call, inputs or ahead[:1], (), host, failed=None)
        rows = _AHEAD_ROWS_ON_CPU if runner is self.cpu else _AHEAD_ROWS_ON_GPU
        rows = min(rows, _AHEAD_BYTES // Engine.row_bytes(self, inputs, call, runner))
        taken = []
        for each in ahead:
            if (own := self.rows_of(each, runner)) <= rows:
                taken.append(each)
                rows -= own
        if not taken:
            return
        place = self._place(call, inputs, taken, host, failed=None)
        if place[0] is runner:
            with contextlib.suppress(Exception):  # it will recur in the job that it belongs to
                self._run(call, inputs, taken, host, *place)

    def _place(
        self,
        call: Call,
        inputs: Sequence[AnInput],
        ahead: Sequence[AnInput],
        host: Host,
        failed: Placement | None,
    ) -> tuple[Runner, Placement, Working]:
        """The first place for these inputs, or the one to follow a placement that `failed`."""
        option, working = host.device_option, Working(0, 0)
        placement = failed or choose(option, None)
        if host.gpu is None and option.startswith("gpu"):
            call.notices.append(host.why_no_gpu())
        if host.gpu is not None and option != "cpu" and not (failed and failed.mode == "cpu"):
            gpu = self.gpu = host.gpu_runner(self.model, self.precision, self.gpu)
            gpu.want(call.taps.blocks[-1], self.also_reads)
            working = max(
                gpu.working_bytes(self.rows_in(some, gpu), self.row_bytes(some, call, gpu))
                for some in self._passes(inputs, ahead, host, gpu)
            )
            if failed:
                gpu.release()
                placement = step_down(failed, not failed.keeps and gpu.evict_others() > 0)
                text, mode = "Fell back to {mode}: {reason}.", placement.mode
                call.notices.append(Notice("fell_back", text, mode=mode, reason=placement.reason))
            else:
                placement = choose(option, gpu.vram(working))
            if placement.mode != "cpu":
                return gpu, placement, working
        self.prepare_int8(host, call.failures)
        call.notices += self._int8_notices
        return self.cpu, placement, working

    def _run(
        self,
        call: Call,
        inputs: Sequence[AnInput],
        ahead: Sequence[AnInput],
        host: Host,
        runner: Runner,
        placement: Placement,
        working: Working,
    ) -> None:
        passes, self._depth = self._passes(inputs, ahead, host, runner), call.taps.blocks[-1]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.weights.reading())
            if isinstance(runner, GpuRunner):
                stack.enter_context(runner.placed(placement, working))
            stack.enter_context(host.computing())
            stack.enter_context(torch.no_grad())
            advance = stack.enter_context(host.progress(len(passes) * call.taps.blocks[-1]))
            checked = time.monotonic()

            def after(steps: int) -> None:
                nonlocal checked
                advance(steps)
                if time.monotonic() - checked >= _CHECK_SECONDS:
                    self.weights.check_unchanged()
                    checked = time.monotonic()

            stack.enter_context(runner.running(call.overlay, after))
            status = self._status(runner, placement)
            for some in passes:
                is_packed = call.is_batch and len(some) > 1 and not runner.is_repeatable
                for each, rows in zip(some, self.run(some, call, runner), strict=True):
                    call.outputs[each.key] = Output(rows, replace(status, is_packed=is_packed))

    def _passes(
        self, inputs: Sequence[AnInput], ahead: Sequence[AnInput], host: Host, runner: Runner
    ) -> list[list[AnInput]]:
        passes = list(pack(inputs, lambda each: self.rows_of(each, runner), host.batch_rows))
        *others, last = passes or [[]]
        return [*others, [*last, *ahead]]

    def _status(self, runner: Runner, placement: Placement) -> Status:
        kind, is_fast = _DTYPE_NAMES[runner.matmul_dtype], self.precision == "fast"
        precision = "balanced" if is_fast and kind != "int8" else self.precision
        text = "{precision} ({kind} products)"
        arithmetic = Notice("arithmetic", text, precision=precision, kind=kind)
        notices = (ran_as_balanced(_INT8_IS_FOR_CPUS),) if is_fast and runner is self.gpu else ()
        status = Status(0, placement, arithmetic, runner.kernels, (), notices, kind == "fp32")
        return replace(status, is_int8=kind == "int8")


def _distinct(inputs: Sequence[AnInput]) -> list[AnInput]:
    return list({each.key: each for each in inputs}.values())


def is_finite(tensor: Tensor) -> bool:
    """A sum needs no memory, and no sound model's values come near an overflow."""
    return bool(tensor.sum(dtype=torch.float32).isfinite())


def not_finite(name: str) -> WeightFileError:
    return WeightFileError(
        f"{name} gave NaN or infinite values. Remove any LoRA from this encoder and try again; if "
        "that does not help, the file is damaged: download it again."
    )


def pack(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """In order, as many at a time as stay within the limit. One that exceeds it goes alone."""
    packed: list[Item] = []
    size = 0
    for item in items:
        if packed and size + size_of(item) > limit:
            yield packed
            packed, size = [], 0
        packed.append(item)
        size += size_of(item)
    if packed:
        yield packed
