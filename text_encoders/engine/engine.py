"""The four steps that every model takes, whoever asks."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from ..cache import keys
from ..cache.keys import Route
from ..cache.memory import MemoryCache
from ..cache.store import DiskStore
from ..cpu.int8_weights import PreparedFileChanged, ran_as_balanced
from ..cpu.runner import CpuRunner
from ..errors import WeightFileError
from ..families import Taps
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

Item = TypeVar("Item")


class Input(Protocol):
    @property
    def key(self) -> str:
        """Covers all of it that changes its result."""

    @property
    def length(self) -> int:
        """In rows."""

    def answer(self, result: Tensor) -> Tensor:
        """What the caller gets of a stored result: a copy, into which it may write."""


AnInput = TypeVar("AnInput", bound=Input)


@dataclass
class Call:
    """One call of `encode`."""

    taps: Taps
    overlay: Overlay
    key: str | None  # of all that its inputs have in common
    is_batch: bool = False
    results: dict[str, Tensor] = field(default_factory=dict)  # by their inputs' keys
    computed: dict[str, Status] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    failures: int = 0  # of the prepared int8 weights


class Engine(Generic[AnInput]):
    """Each kind of model says how it runs a pass."""

    title: str  # what the status calls the model
    memory_bytes = 0  # how much of its results to keep in memory too
    also_reads: Sequence[StoredTensor] = ()  # matrices beside the blocks'

    def __init__(
        self, model: Model[Any], precision: str, store: DiskStore | None, prepared_folder: Path
    ) -> None:
        self.model = model
        self.weights: Weights = model.weights
        self.precision, self.store = precision, store
        self.cpu = CpuRunner(model.weights, precision, prepared_folder)
        self.gpu: GpuRunner | None = None
        self.memory = MemoryCache[tuple[str, str, Route], Tensor](self.memory_bytes)

    def encode(self, inputs: Sequence[AnInput], taps: Taps, host: Host) -> list[Output]:
        """Look up, place, run, store."""
        started, overlay = time.perf_counter(), host.overlay(self.weights)
        self.weights.check_unchanged()
        key = keys.of_model(self.weights, overlay.key, self.precision, taps)
        call = Call(taps, overlay, key, is_batch=len(inputs) > 1)
        missing = self._look_up(call, inputs, self._likely_routes(host))
        placement = None
        while missing:
            runner, placement, working = self._place(call, missing, host, failed=placement)
            route = Route(host.device_option, runner is self.gpu, runner.matmul_dtype == torch.int8)
            try:
                if missing := self._look_up(call, missing, [route]):  # it may be an unlikely one
                    self._run_and_store(call, missing, host, runner, placement, working, route)
            except PreparedFileChanged:
                call.failures += 1
            except Exception as error:
                if not (isinstance(runner, GpuRunner) and runner.is_out_of_memory(error)):
                    raise
            missing = [each for each in missing if each.key not in call.results]
        common = Status(time.perf_counter() - started, notices=tuple(dict.fromkeys(call.notices)))
        hit = Status(hits=(self.title,))
        return [
            Output(
                each.answer(call.results[each.key]),
                Status.of_all([call.computed.get(each.key, hit), common]),
            )
            for each in inputs
        ]

    def run(self, inputs: Sequence[AnInput], call: Call, runner: Runner) -> list[Tensor]:
        """One pass. It must `check` whatever it gives back or keeps."""
        raise NotImplementedError

    def rows_of(self, input_: AnInput, runner: Runner) -> int:
        """How many it adds to a pass."""
        return input_.length

    def row_bytes(self, inputs: Sequence[AnInput], call: Call, runner: Runner) -> int:
        """The memory that each row takes throughout a pass."""
        return 4 * self.weights.size["width"] * (4 + len(call.taps.blocks))

    def check(self, results: Iterable[Tensor]) -> None:
        self.weights.check_unchanged()
        if self.cpu.int8:
            self.cpu.int8.check_unchanged()
        if not all(result.isfinite().all() for result in results):
            raise not_finite(self.weights.name)

    def _likely_routes(self, host: Host) -> list[Route]:
        """As far as that is known without touching anything. The likeliest is first."""
        option, int8, routes = host.device_option, self.cpu.int8, []
        if host.gpu is not None and option != "cpu":
            routes.append(Route(option, True, False))
        if not routes or option == "auto":
            routes.append(Route(option, False, int8 is not None and int8.obstacle() is None))
        return routes

    def _look_up(
        self, call: Call, inputs: Sequence[AnInput], routes: Sequence[Route]
    ) -> list[AnInput]:
        """Returns each distinct input that still has no result."""
        distinct = {each.key: each for each in inputs}
        packings = (True, False) if call.is_batch else (False,)
        for key in distinct if call.key else ():
            assert call.key is not None
            if (found := self.memory.get((call.key, key, routes[0]))) is not None:
                call.results[key] = found
            elif self.store is not None:
                names = (keys.of_result(call.key, key, r, p) for r in routes for p in packings)
                if entry := next(filter(None, map(self.store.get, dict.fromkeys(names))), None):
                    call.results[key] = entry["result"]
        return [each for key, each in distinct.items() if key not in call.results]

    def _place(
        self, call: Call, inputs: Sequence[AnInput], host: Host, failed: Placement | None
    ) -> tuple[Runner, Placement, Working]:
        """The first place for these inputs, or the one to follow a placement that `failed`."""
        option, working = host.device_option, Working(0, 0)
        placement = failed or choose(option, None)
        if host.gpu is None and option.startswith("gpu"):
            call.notices.append(host.why_no_gpu())
        if host.gpu is not None and option != "cpu" and not (failed and failed.mode == "cpu"):
            gpu = self.gpu = host.gpu_runner(self.model, self.precision, self.gpu)
            gpu.want(call.taps.blocks[-1], self.also_reads)
            rows = max(
                sum(self.rows_of(each, gpu) for each in some)
                for some in self._passes(inputs, host, gpu)
            )
            working = gpu.working_bytes(rows, self.row_bytes(inputs, call, gpu))
            if failed:
                gpu.release()
                placement = step_down(failed, not failed.keeps and gpu.evict_others() > 0)
                text, mode = "Fell back to {mode}: {reason}.", placement.mode
                call.notices.append(Notice("fell_back", text, mode=mode, reason=placement.reason))
            else:
                placement = choose(option, gpu.vram(working))
            if placement.mode != "cpu":
                return gpu, placement, working
        if self.cpu.int8:
            call.notices += self.cpu.int8.open(host.progress, call.failures)
        return self.cpu, placement, working

    def _run_and_store(
        self,
        call: Call,
        inputs: Sequence[AnInput],
        host: Host,
        runner: Runner,
        placement: Placement,
        working: Working,
        route: Route,
    ) -> None:
        passes = self._passes(inputs, host, runner)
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
                is_packed = len(some) > 1 and not runner.is_repeatable
                for each, result in zip(some, self.run(some, call, runner), strict=True):
                    call.results[each.key], call.computed[each.key] = result, status
                    if call.key and not is_packed:
                        self.memory.put((call.key, each.key, route), result, result.nbytes)
                    if call.key and self.store is not None:
                        name = keys.of_result(call.key, each.key, route, is_packed)
                        self.store.put(name, {"result": result.contiguous()})

    def _passes(self, inputs: Sequence[AnInput], host: Host, runner: Runner) -> list[list[AnInput]]:
        return list(pack(inputs, lambda each: self.rows_of(each, runner), host.batch_rows))

    def _status(self, runner: Runner, placement: Placement) -> Status:
        kind, is_fast = _DTYPE_NAMES[runner.matmul_dtype], self.precision == "fast"
        precision = "balanced" if is_fast and kind != "int8" else self.precision
        text = "{precision} ({kind} products)"
        arithmetic = Notice("arithmetic", text, precision=precision, kind=kind)
        notices = (ran_as_balanced(_INT8_IS_FOR_CPUS),) if is_fast and runner is self.gpu else ()
        return Status(0, placement, arithmetic, runner.kernels, (), notices, kind == "fp32")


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
