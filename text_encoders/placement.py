"""Where an encode runs: a pure policy."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .prompt.notices import Notice

_GB = 1e9


class Working(NamedTuple):
    """The VRAM that passes take beside the weights that stay there, in bytes."""

    resident: int
    streaming: int


@dataclass(frozen=True)
class Vram:
    """Bytes that no model has, and that each way of using the GPU would take of them."""

    free: int
    to_hold: int
    to_stream: int
    held: int = 0  # the encoder's weights that are there already


@dataclass(frozen=True)
class Placement:
    mode: str  # "gpu" (resident), "gpu_streamed" or "cpu"
    reason: str
    keeps: float = 0  # how many bytes of weights may stay on the GPU
    makes_room: bool = False  # whether other models may be unloaded for them


def choose(option: str, vram: Vram | None) -> Placement:
    """The placement for a `device` option. `vram` is None where there is no GPU to use.

    `auto` tries the GPU however full it looks, since dynamic VRAM gives pages back on demand.
    """
    if vram is None and option != "cpu":
        return Placement("cpu", Notice("no_gpu", "no GPU is available to the encoder"))
    if vram is None or option != "auto":
        reason = Notice("as_requested", "as requested")
        return Placement(option, reason, math.inf if option == "gpu" else 0, option == "gpu")
    free = f"{vram.free / _GB:.1f}"
    if vram.free >= vram.to_hold:
        reason = Notice("fits", "the encoder fits: {free} GB of VRAM is free", free=free)
        return Placement("gpu", reason, math.inf)
    keeps = max(0, vram.held + vram.free - vram.to_stream)
    reason = Notice(
        "streams",
        "{free} GB of VRAM is free, and {keeps} GB of the encoder can stay",
        free=free,
        keeps=f"{keeps / _GB:.1f}",
    )
    return Placement("gpu_streamed", reason, keeps)


def step_down(placement: Placement, has_more_room: bool) -> Placement:
    """What to try after `placement` ran out of VRAM."""
    reason = Notice("out_of_vram", "{mode} ran out of VRAM", mode=placement.mode)
    return Placement("gpu_streamed" if placement.keeps or has_more_room else "cpu", reason)
