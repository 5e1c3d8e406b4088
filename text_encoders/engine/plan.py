"""Where an encode runs and with which arithmetic, and what to try if that fails."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..backends import int8
from ..backends.base import BaseBackend
from ..backends.cpu import CpuBackend
from ..buffers import CPU
from ..cache import keys
from ..cache.keys import Route
from ..cache.prepared import PreparedFile
from ..kernels.int8 import Int8Matrix
from ..kernels.tiled import product_dtype
from ..prompt.notices import Notice
from ..weights import EncoderWeights, Residence, StoredTensor
from .host import Host
from .lineup import Lineup
from .placement import Placement, Working, choose, step_down
from .work import Work
from .working import working_bytes

_PREPARED_AGAIN = Notice(
    "prepared_again", "The prepared int8 weights were damaged or out of date, and were made again."
)
_NO_INT8_ON_GPU = Notice("int8_on_gpu", "int8 is no gain on a GPU")
_MOST_INT8_TRIES = 2  # in one call
_PRODUCT_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.int16: "int16"}


class PreparedFileChanged(Exception):
    """A pass may have read damaged int8 weights, so its results count for nothing."""


@dataclass(frozen=True)
class Plan:
    """Settled before anything is computed."""

    host: Host
    placement: Placement
    working: Working
    notices: tuple[str, ...] = ()
    int8_file: PreparedFile | None = None  # the text model's matrices, if `fast` really runs
    int8_matrices: Mapping[StoredTensor, Int8Matrix] = field(default_factory=dict)  # over that file
    int8_tries: int = 0
    why_no_int8: str | None = None  # if it runs as `balanced` instead
    arithmetic: str = ""  # this and the next are for people
    kernels: str = ""

    @property
    def device(self) -> torch.device:
        return CPU if self.host.gpu is None or self.placement.mode == "cpu" else self.host.gpu

    @property
    def route(self) -> Route:
        return Route(self.host.device_option, self.device != CPU, self.int8_file is not None)

    @contextlib.contextmanager
    def computing(self, residences: Sequence[Residence]) -> Iterator[None]:
        """Surrounds the passes, with the weights where this plan wants them."""
        with contextlib.ExitStack() as stack:
            if self.device.type == "cuda":  # ComfyUI waits for its copies on the current device
                stack.enter_context(torch.cuda.device(self.device))
            if self.device != CPU:
                stack.callback(self.host.carrier.close)
                self.host.hold(self.device, residences, self.placement, self.working)
            stack.enter_context(self.host.computing())
            yield

    def backend(
        self, weights: EncoderWeights, precision: str, after_block: Callable[[], object]
    ) -> BaseBackend:
        host, device = self.host, self.device
        if device != CPU:
            dtype, is_resident = _gpu_dtype(precision, device, host), self.placement.mode == "gpu"
            return host.gpu_backend(
                weights.residence, device, dtype, after_block, host.carrier, is_resident
            )
        common = weights.residence, CPU, product_dtype(precision), after_block
        if precision == "fast" and self.int8_file:
            return int8.Int8Backend(*common, matrices=self.int8_matrices)
        return CpuBackend(*common)

    def check_unchanged(self) -> None:
        if self.int8_file is not None and not self.int8_file.is_intact():
            raise PreparedFileChanged

    def has_fallback(self, error: Exception) -> bool:
        if self.device == CPU:
            return isinstance(error, PreparedFileChanged)
        return self.host.is_out_of_memory(error)

    def noting(self, notice: str) -> "Plan":
        return replace(self, notices=tuple(dict.fromkeys([*self.notices, notice])))


class Planner:
    """Plans for one lineup, whose prepared int8 weights it owns."""

    def __init__(self, lineup: Lineup, prepared_folder: Path) -> None:
        self._lineup, self._weights = lineup, lineup.text.weights
        self._precision, self._folder = lineup.options.precision, prepared_folder
        self._int8_file: PreparedFile | None = None
        # Plans share this one dict, so that emptying it lets go of the mapped file.
        self._int8_matrices: dict[StoredTensor, Int8Matrix] = {}
        self._disk_obstacle: str | None = None  # remembered, since each try can take minutes

    def foresee(self, host: Host) -> list[Route]:
        """The routes that a plan may take, as far as that is known without touching anything."""
        option, routes = host.device_option, []
        if host.gpu is None or option in ("auto", "cpu"):
            is_int8 = self._precision == "fast" and int8.obstacle(self._weights) is None
            routes.append(Route(option, False, is_int8))
        if host.gpu is not None and option != "cpu":
            routes.append(Route(option, True, False))
        return routes

    def settle(self, work: Work, host: Host, failed: Plan | None) -> Plan:
        """The first plan for this work, or the one to follow a plan that `failed`."""
        residences = self._lineup.get_ready(work)
        plan = (
            self._place(work, residences, host)
            if failed is None
            else _fall_back(failed, residences)
        )
        if self._precision == "fast" and work.text.missing():
            plan = self._with_int8(plan)
        return _described(plan, work)

    def _place(self, work: Work, residences: Sequence[Residence], host: Host) -> Plan:
        option, gpu = host.device_option, host.gpu
        if gpu is None:
            plan = Plan(host, choose(option, None), Working(0, 0))
            return plan.noting(host.why_no_gpu()) if option.startswith("gpu") else plan
        working = working_bytes(work, lambda precision: _gpu_dtype(precision, gpu, host))
        return Plan(host, choose(option, host.vram(gpu, residences, working)), working)

    def _with_int8(self, plan: Plan) -> Plan:
        obstacle: str | None = _NO_INT8_ON_GPU if plan.device != CPU else None
        obstacle = obstacle or int8.obstacle(self._weights) or self._disk_obstacle
        if obstacle is None and plan.int8_tries == _MOST_INT8_TRIES:
            obstacle = Notice(
                "int8_changing",
                "its int8 weights in {folder} keep changing",
                folder=str(self._folder),
            )
        if obstacle is None:
            try:
                plan = plan.noting(_PREPARED_AGAIN) if self._open_int8(plan.host) else plan
                plan = replace(plan, int8_file=self._int8_file, int8_matrices=self._int8_matrices)
                return replace(plan, int8_tries=plan.int8_tries + 1)
            except OSError as error:
                obstacle = Notice(
                    "int8_unwritable",
                    "its int8 weights cannot be kept in {folder} ({reason})",
                    folder=str(self._folder),
                    reason=str(error.strerror or error),
                )
                self._disk_obstacle = obstacle
        return replace(plan, why_no_int8=obstacle)

    def _open_int8(self, host: Host) -> bool:
        """Returns whether a file had to be replaced."""
        weights = self._weights
        file = self._int8_file = self._int8_file or PreparedFile(
            self._folder, keys.of_prepared(weights), int8.outlines(weights), weights.mmap
        )
        if self._int8_matrices and file.is_intact():
            return False
        self._int8_matrices.clear()
        is_replaced = False
        if not (file.is_intact() or file.open()):
            is_replaced = file.path.exists()
            with host.progress(len(weights.matrices), "Preparing int8 weights") as advance:
                file.make(int8.prepare(weights, lambda: advance(1)), lambda: advance(0))
        self._int8_matrices.update(int8.matrices(weights, file.tensors))
        return is_replaced


def _gpu_dtype(precision: str, gpu: torch.device, host: Host) -> torch.dtype:
    # Older cards get fp32 rather than fp16, whose range Qwen's largest activations come close to.
    return torch.bfloat16 if precision != "exact" and host.has_bf16(gpu) else torch.float32


def _fall_back(failed: Plan, residences: Sequence[Residence]) -> Plan:
    if failed.device == CPU:  # only the int8 file has to be opened again
        return replace(failed, int8_file=None)
    failed.host.release(residences)
    placement = step_down(failed.placement)
    plan = Plan(failed.host, placement, failed.working, failed.notices)
    return plan.noting(
        Notice(
            "fell_back",
            "Fell back to {mode}: {reason}.",
            mode=placement.mode,
            reason=placement.reason,
        )
    )


def _described(plan: Plan, work: Work) -> Plan:
    share = work.passes()[0][0]
    backend = plan.backend(share.weights, share.precision, lambda: None)
    kind = "int8" if plan.int8_file else _PRODUCT_NAMES[backend.dtype]
    ran_as = "balanced" if plan.why_no_int8 else share.precision
    if share is work.text:
        arithmetic = Notice(
            "arithmetic", "{precision} ({kind} products)", precision=ran_as, kind=kind
        )
    else:
        arithmetic = Notice("products", "{kind} products", kind=kind)
    return replace(plan, arithmetic=arithmetic, kernels=backend.kernels())
