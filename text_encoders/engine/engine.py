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
from ..errors import NotFinite
from ..families import Taps
from ..files.read_ahead import reading_ahead
from ..files.residency import is_in_memory
from ..gpu.runner import GpuRunner
from ..gpu.trial import try_out
from ..models.layers import Model
from ..models.runner import Overlay, Runner
from ..placement import Failure, Placement, Working
from ..prompt.notices import Notice
from ..weights import StoredTensor, Weights
from .host import Host, Output
from .placing import Attempts, Place, expects_gpu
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
    may_generate = True  # if not, it is placed as for an encode even while text is generated

    def __init__(self, model: Model[Any], precision: str, prepared_folder: Path) -> None:
        self.model, self.precision = model, precision
        self.weights: Weights = model.weights
        self.cpu = CpuRunner(model.weights, precision, prepared_folder)
        self.gpu: GpuRunner | None = None
        self._gpu_failures: list[Failure] = []  # errors that another placement then did not have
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
        missing, generation = _distinct(inputs), host.generation if self.may_generate else None
        if ahead:
            self._try_ahead(call, missing, _distinct([*inputs, *ahead])[len(missing) :], host)
        attempts = Attempts(host, self._gpu_failures, generation)
        while missing := [each for each in missing if each.key not in call.outputs]:
            place = self._place(call, missing, (), host, attempts)
            try:
                self._run(call, missing, (), host, place)
            except PreparedFileChanged:
                call.failures += 1
            except Exception as error:
                if not attempts.may_follow(place, error):
                    raise
                for each in missing:  # a GPU may report an error only after its results
                    call.outputs.pop(each.key, None)
        attempts.succeeded()
        seconds, self._int8_notices = time.perf_counter() - started, []
        common = Status(seconds, notices=tuple(dict.fromkeys([*attempts.notices, *call.notices])))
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

    def expects_gpu(self, host: Host) -> bool:
        return expects_gpu(host, self._gpu_failures)

    def is_at_hand(self, host: Host) -> bool:
        """Whether a pass would fetch no weights, from the disk or over the bus."""
        if self.expects_gpu(host):
            return self.gpu is not None and not self.gpu.missing_bytes()
        return self._depth > 0 and is_in_memory(self._read_by_cpu())

    def prepare_int8(self, host: Host, failures: int = 0) -> bool:
        """Returns whether the CPU will multiply in int8."""
        if self.cpu.int8:
            self._int8_notices += self.cpu.int8.open(host.progress, failures)
        return self.cpu.matmul_dtype == torch.int8

    def _try_ahead(
        self, call: Call, inputs: Sequence[AnInput], ahead: Sequence[AnInput], host: Host
    ) -> None:
        """Once, and only where `inputs` would run alone, so that no result depends on `ahead`."""
        attempts = Attempts(host, self._gpu_failures, None)
        runner = self._place(call, inputs or ahead[:1], (), host, attempts).gpu or self.cpu
        rows = _AHEAD_ROWS_ON_CPU if runner is self.cpu else _AHEAD_ROWS_ON_GPU
        rows = min(rows, _AHEAD_BYTES // Engine.row_bytes(self, inputs, call, runner))
        taken = []
        for each in ahead:
            if (own := self.rows_of(each, runner)) <= rows:
                taken.append(each)
                rows -= own
        if not taken:
            return
        place = self._place(call, inputs, taken, host, attempts)
        if (place.gpu or self.cpu) is runner:
            with contextlib.suppress(Exception):  # it will recur in the job that it belongs to
                self._run(call, inputs, taken, host, place)

    def _place(
        self,
        call: Call,
        inputs: Sequence[AnInput],
        ahead: Sequence[AnInput],
        host: Host,
        attempts: Attempts,
    ) -> Place:
        def prepare() -> tuple[GpuRunner, Working]:
            gpu = self.gpu = host.gpu_runner(self.model, self.precision, self.gpu)
            gpu.want(call.taps.blocks[-1], self.also_reads)
            return gpu, max(
                gpu.working_bytes(self.rows_in(some, gpu), self.row_bytes(some, call, gpu))
                for some in self._passes(inputs, ahead, host, gpu)
            )

        own = len(self._passes(inputs, ahead, host, self.cpu))
        # The job's other prompts are the first that are taken ahead.
        place = attempts.next(prepare, own if ahead else host.passes_in_job(self.weights, own))
        if place.gpu is None:
            self.prepare_int8(host, call.failures)
            call.notices += self._int8_notices
        return place

    def _run(
        self,
        call: Call,
        inputs: Sequence[AnInput],
        ahead: Sequence[AnInput],
        host: Host,
        place: Place,
    ) -> None:
        (placement, gpu, working), runner = place, place.gpu or self.cpu
        passes, self._depth = self._passes(inputs, ahead, host, runner), call.taps.blocks[-1]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.weights.reading())
            reached = stack.enter_context(
                reading_ahead(gpu.from_disk() if gpu else self._read_by_cpu())
            )
            if gpu:
                stack.enter_context(gpu.placed(placement, working, reached))
                try_out(gpu)
            else:
                stack.callback(setattr, runner, "on_read", runner.on_read)
                runner.on_read = reached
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

    def _read_by_cpu(self) -> list[Tensor]:
        """In the last pass, in the order of their use."""
        int8 = self.cpu.int8.matrices if self.cpu.int8 else {}
        read = [*self.weights.read_up_to(self._depth), *self.also_reads]
        parts = ([int8[it].values] if it in int8 else it.parts for it in read if len(it.shape) > 1)
        return [part for some in parts for part in some]

    def _status(self, runner: Runner, placement: Placement) -> Status:
        kind, is_fast = _DTYPE_NAMES[runner.matmul_dtype], self.precision == "fast"
        precision = "balanced" if is_fast and kind != "int8" else self.precision
        text = "{precision} ({kind})"
        arithmetic = Notice("arithmetic", text, precision=precision, kind=kind)
        notices: tuple[str, ...] = ()
        if isinstance(runner, GpuRunner):
            notices = (*runner.card.notices, *[ran_as_balanced(_INT8_IS_FOR_CPUS)] * is_fast)
        status = Status(0, placement, arithmetic, runner.kernels, (), notices, kind == "fp32")
        return replace(status, is_int8=kind == "int8")


def _distinct(inputs: Sequence[AnInput]) -> list[AnInput]:
    return list({each.key: each for each in inputs}.values())


def is_finite(tensor: Tensor) -> bool:
    """A sum needs no memory, and no sound model's values come near an overflow."""
    return bool(tensor.sum(dtype=torch.float32).isfinite())


def not_finite(name: str) -> NotFinite:
    return NotFinite(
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
