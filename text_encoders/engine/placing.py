"""Gathers the facts for `placement.choose`, and keeps account of what a GPU has got wrong."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..errors import NotFinite
from ..gpu.card import card_of
from ..gpu.runner import GpuRunner
from ..placement import (
    Facts,
    Failure,
    Generation,
    Placement,
    Vram,
    Working,
    choose,
    fell_back,
    foresee,
)
from .host import Host

# What torch raises for a GPU that fails, or that lacks an operation or a number type.
_GPU_ERRORS = (RuntimeError, TypeError, NotFinite)
_LAST_TRY = Placement("gpu", "", is_plain=True)

Prepare = Callable[[], tuple[GpuRunner, Working]]  # the runner and its needs. Not for the CPU


class Place(NamedTuple):
    placement: Placement
    gpu: GpuRunner | None = None
    working: Working = Working(0, 0)


class Attempts:
    """Those of one call of an engine."""

    def __init__(
        self, host: Host, remembered: list[Failure], generation: Generation | None
    ) -> None:
        self._host, self._remembered, self._generation = host, remembered, generation
        self._failures: list[Failure] = []
        self._failed: GpuRunner | None = None
        self.notices: list[str] = []

    def next(self, prepare: Prepare, passes: int) -> Place:
        host, failed, self._failed = self._host, self._failed, None
        if host.gpu is None and host.device_option.startswith("gpu"):
            self.notices = [host.why_no_gpu()]
        if failed:
            with contextlib.suppress(RuntimeError):  # after some errors every call raises
                failed.release()
        try:
            place = self._chosen(functools.cache(prepare), passes)
        except RuntimeError as error:  # it does not even tell how much VRAM is free
            assert host.gpu is not None
            self._failures.append(Failure(_LAST_TRY, card_of(host.gpu).describe(error)))
            place = self._chosen(prepare, passes)
        if self._failures:
            self.notices = [fell_back(place.placement)]
        return place

    def may_follow(self, place: Place, error: Exception) -> bool:
        """Whether another attempt may succeed, after this one has ended with an error."""
        if (gpu := place.gpu) is None:
            return False
        if failure := failure_of(place.placement, error, gpu.device, gpu.is_out_of_memory(error)):
            self._failures.append(failure)
            self._failed = gpu
        return failure is not None

    def succeeded(self) -> None:
        """So the errors were the GPU's, and not the file's. VRAM may be free next time."""
        self._remembered += (each for each in self._failures if each.cause)

    def _chosen(self, prepare: Prepare, passes: int) -> Place:
        def vram() -> Vram:
            gpu, working = prepare()
            return gpu.vram(working)

        host = self._host
        failures = [*self._remembered, *self._failures, *_found_by_trial(host)]
        asked = None if host.gpu is None else vram
        placement = choose(Facts(host.device_option, asked, failures, passes, self._generation))
        return Place(placement) if placement.mode == "cpu" else Place(placement, *prepare())


def expects_gpu(host: Host, remembered: Sequence[Failure]) -> bool:
    failures = [*remembered, *_found_by_trial(host)]
    return foresee(host.device_option, host.gpu is not None, failures).mode != "cpu"


def failure_of(
    placement: Placement, error: Exception, gpu: torch.device, is_out_of_memory: bool
) -> Failure | None:
    """None for an error that no GPU causes."""
    if is_out_of_memory:
        return Failure(placement)
    if not isinstance(error, _GPU_ERRORS):
        return None
    cause = "it gave NaN or infinite values" if isinstance(error, NotFinite) else error
    return Failure(placement, card_of(gpu).describe(cause))


def _found_by_trial(host: Host) -> list[Failure]:
    fault = host.gpu is not None and host.device_option != "cpu" and card_of(host.gpu).fault
    return [Failure(_LAST_TRY, fault)] if fault else []
