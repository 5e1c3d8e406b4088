"""Where an encode runs and with which arithmetic, and what to try if that fails."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..backends import int8
from ..backends.base import BaseBackend
from ..backends.cpu import CpuBackend
from ..buffers import CPU
from ..cache import keys
from ..cache.keys import Route
from ..cache.prepared import PreparedFile
from ..kernels.hardware import product_dtype
from ..weights import EncoderWeights, Residence
from .host import Host
from .lineup import Lineup
from .placement import Placement, choose, step_down, working_bytes
from .work import Work

_PREPARED_AGAIN = "The prepared int8 weights were damaged or out of date, and were made again."
_MOST_INT8_TRIES = 2  # in one call


class PreparedFileChanged(Exception):
    """A pass may have read damaged int8 weights, so its results count for nothing."""


@dataclass(frozen=True)
class Plan:
    """Settled before anything is computed."""

    host: Host
    placement: Placement
    working_bytes: int
    notices: tuple[str, ...] = ()
    int8_file: PreparedFile | None = None  # the text model's matrices, if `fast` really runs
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
        if self.placement.mode == "gpu":
            self.host.hold(self.device, residences, self.working_bytes)
        with self.host.computing():
            yield

    def backend(
        self, weights: EncoderWeights, precision: str, after_block: Callable[[], object]
    ) -> BaseBackend:
        common = weights.residence, self.device, product_dtype(precision, self.device), after_block
        if precision == "fast" and (file := self.int8_file):
            return int8.Int8Backend(*common, matrices=int8.matrices(weights, file.tensors))
        return CpuBackend(*common) if self.device == CPU else self.host.gpu_backend(*common)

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
        plan = _place(work, residences, host) if failed is None else _fall_back(failed, residences)
        if self._precision == "fast" and work.text.missing():
            plan = self._with_int8(plan)
        return _described(plan, work)

    def _with_int8(self, plan: Plan) -> Plan:
        obstacle = "int8 is no gain on a GPU" if plan.device != CPU else None
        obstacle = obstacle or int8.obstacle(self._weights) or self._disk_obstacle
        if obstacle is None and plan.int8_tries == _MOST_INT8_TRIES:
            obstacle = f"its int8 weights in {self._folder} keep changing"
        if obstacle is None:
            try:
                plan = plan.noting(_PREPARED_AGAIN) if self._open_int8(plan.host) else plan
                return replace(plan, int8_file=self._int8_file, int8_tries=plan.int8_tries + 1)
            except OSError as error:
                reason = error.strerror or error
                obstacle = f"its int8 weights cannot be kept in {self._folder} ({reason})"
                self._disk_obstacle = obstacle
        return replace(plan, why_no_int8=obstacle)

    def _open_int8(self, host: Host) -> bool:
        """Returns whether a file had to be replaced."""
        weights = self._weights
        file = self._int8_file = self._int8_file or PreparedFile(
            self._folder, keys.of_prepared(weights), int8.outlines(weights), weights.mmap
        )
        if file.is_intact() or file.open():
            return False
        existed = file.path.exists()
        with host.progress(len(weights.matrices), "Preparing int8 weights") as advance:
            file.make(int8.prepare(weights, lambda: advance(1)), lambda: advance(0))
        return existed


def _place(work: Work, residences: Sequence[Residence], host: Host) -> Plan:
    working = working_bytes(max(sum(job.rows for job in jobs) for _, jobs in work.passes()))
    option, gpu = host.device_option, host.gpu
    vram = None
    if gpu is not None:
        vram = host.vram(gpu, sum(each.missing_bytes(gpu) for each in residences), working)
    plan = Plan(host, choose(option, vram), working)
    if gpu is None and option.startswith("gpu"):
        return plan.noting(f"Device {option} needs a GPU, so the CPU was used.")
    return plan


def _fall_back(failed: Plan, residences: Sequence[Residence]) -> Plan:
    if failed.device == CPU:  # only the int8 file has to be opened again
        return replace(failed, int8_file=None)
    for residence in residences:
        residence.release()
    failed.host.empty_cache()
    placement = step_down(failed.placement)
    plan = Plan(failed.host, placement, failed.working_bytes, failed.notices)
    return plan.noting(f"Fell back to {placement.mode}: {placement.reason}.")


def _described(plan: Plan, work: Work) -> Plan:
    share = work.passes()[0][0]
    backend = plan.backend(share.weights, share.precision, lambda: None)
    kind = "int8" if plan.int8_file else "fp32" if backend.dtype == torch.float32 else "bf16"
    ran_as = "balanced" if plan.why_no_int8 else share.precision
    arithmetic = f"{ran_as} ({kind} products)" if share is work.text else f"{kind} products"
    return replace(plan, arithmetic=arithmetic, kernels=backend.kernels())
