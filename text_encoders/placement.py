"""Where an encode runs, and what follows if it fails there. `choose` alone decides, from facts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .prompt.notices import Notice

_GB = 1e9
# Bytes a second, of PCIe 3.0 x16 or a laptop's 4.0 x8, and of two channels of DDR4.
_BUS_RATE, _RAM_RATE = 12e9, 40e9
# Keeping the weights sends them once, and as much of the diffusion model again when it returns.
_PASSES_WORTH_KEEPING = 3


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

    @property
    def keepable(self) -> float:
        """How many bytes of the weights may stay, if no other model moves."""
        is_roomy = self.free >= self.to_hold
        return math.inf if is_roomy else max(0, self.held + self.free - self.to_stream)


@dataclass(frozen=True)
class Generation:
    """Of a text that is to be generated. Each of its tokens reads every weight."""

    weight_bytes: int
    card_bytes: int  # that weights may take if every other model leaves
    suits_comfyui: bool  # whether ComfyUI's own encoder could do it, on the GPU
    needs_preparing: bool  # whether our GPU runner would unpack or merge weights for each token
    failure: "Failure | None" = None  # if it has tried


@dataclass(frozen=True)
class Placement:
    # "gpu" (resident), "gpu_streamed" or "cpu". To generate text also "comfyui": its own encoder.
    mode: str
    reason: str
    keeps: float = 0  # how many bytes of weights may stay on the GPU
    makes_room: bool = False  # whether other models may be unloaded for them
    borrows: float = 0  # bytes of working memory that other models must give up
    is_plain: bool = False  # whether every step is left to plain torch


class Failure(NamedTuple):
    placement: Placement
    cause: str | None = None  # None if it ran out of VRAM


@dataclass(frozen=True)
class Facts:
    option: str  # the loader's `device`
    vram: Callable[[], Vram] | None  # None without a GPU. Asking touches it
    failures: Sequence[Failure] = ()  # those that are remembered, and then this call's
    passes: int = 1  # how many the running job is known to make, with this one
    generation: Generation | None = None


def choose(facts: Facts) -> Placement:
    """`auto` tries the GPU however full it looks, since working memory can be borrowed."""
    as_requested = Notice("as_requested", "as requested")
    if facts.option == "cpu":
        return Placement("cpu", as_requested)
    if facts.vram is None:
        return Placement("cpu", Notice("no_gpu", "no GPU is available to the encoder"))
    if placement := _to_generate(facts):
        return placement
    errors = [each for each in facts.failures if each.cause]
    if errors and errors[-1].placement.is_plain:
        return Placement("cpu", _reason_after(errors[-1]))
    if crowded := [each for each in facts.failures if not each.cause]:
        placement = _with_less_vram(crowded[-1], facts.vram)
    elif facts.generation and facts.option == "auto":
        reason = Notice("generates_on_gpu", "the encoder fits the GPU, where tokens are quickest")
        placement = Placement("gpu", reason, math.inf, makes_room=True)
    elif facts.option == "gpu":
        placement = Placement("gpu", as_requested, math.inf, makes_room=True)
    elif facts.option == "gpu_streamed":
        placement = _streamed(as_requested, facts.vram())
    else:
        placement = _beside_others(facts.vram(), facts.passes)
    if errors and placement.mode != "cpu":
        text = "in plain torch, since {reason}"
        reason = Notice("in_plain_torch", text, reason=_reason_after(errors[-1]))
        return replace(placement, reason=reason, is_plain=True)
    return placement


def foresee(
    option: str, has_gpu: bool, failures: Sequence[Failure], generation: Generation | None = None
) -> Placement:
    """Without touching the GPU, so "gpu" may turn out to be "gpu_streamed"."""
    return choose(
        Facts(option, (lambda: Vram(0, 0, 0)) if has_gpu else None, failures, 1, generation)
    )


def _beside_others(vram: Vram, passes: int) -> Placement:
    free = f"{vram.free / _GB:.1f}"
    if vram.keepable == math.inf:
        reason = Notice("fits", "the encoder fits: {free} GB of VRAM is free", free=free)
        return Placement("gpu", reason, math.inf)
    if passes >= _PASSES_WORTH_KEEPING:
        reason = Notice("many_prompts", "this job has several prompts, so other models make room")
        return Placement("gpu", reason, math.inf, makes_room=True)
    if (lacking := vram.to_stream - vram.free - vram.held) > 0:
        text = "the GPU is full, so {size} GB of VRAM is borrowed from other models to work in"
        return _streamed(Notice("borrows", text, size=f"{max(lacking / _GB, 0.1):.1f}"), vram)
    text = "{free} GB of VRAM is free, and {keeps} GB of the encoder can stay"
    reason = Notice("streams", text, free=free, keeps=f"{vram.keepable / _GB:.1f}")
    return Placement("gpu_streamed", reason, vram.keepable)


def _streamed(reason: str, vram: Vram) -> Placement:
    return Placement("gpu_streamed", reason, borrows=max(0, vram.to_stream - vram.free - vram.held))


def _with_less_vram(failure: Failure, vram: Callable[[], Vram]) -> Placement:
    """First without keeping weights, then alone on the GPU, and only then on the CPU."""
    last, reason = failure.placement, _reason_after(failure)
    if last.keeps:
        return _streamed(reason, vram())
    if last.borrows < math.inf:
        text = "{reason}, so other models had to leave the GPU"
        return Placement("gpu_streamed", Notice("alone", text, reason=reason), borrows=math.inf)
    return Placement("cpu", reason)


def _to_generate(facts: Facts) -> Placement | None:
    """None if our GPU runner is to do it."""
    if (text := facts.generation) is None:
        return None
    failure, overflow = text.failure, max(0, text.weight_bytes - text.card_bytes)
    is_quicker = overflow / _BUS_RATE < text.weight_bytes / _RAM_RATE
    if text.suits_comfyui and not failure and (is_quicker or facts.option != "auto"):
        words = "ComfyUI's own encoder generates text most quickly on a GPU"
        return Placement("comfyui", Notice("generates_with_comfyui", words))
    if facts.option != "auto":
        return None
    if failure:
        return Placement("cpu", _reason_after(failure))
    if not (text.suits_comfyui or text.needs_preparing or overflow or facts.failures):
        return None
    if overflow:
        words = "{size} GB of the encoder does not fit the GPU, and would be sent for every token"
        return Placement("cpu", Notice("generates_on_cpu", words, size=f"{overflow / _GB:.1f}"))
    if facts.failures:
        return Placement("cpu", _reason_after(facts.failures[-1]))
    words = "ComfyUI's own encoder cannot be used, and the CPU is quicker for each token"
    return Placement("cpu", Notice("generates_without_comfyui", words))


def _reason_after(failure: Failure) -> str:
    if failure.cause:
        return Notice("gpu_failed", "the GPU failed: {cause}", cause=failure.cause)
    return Notice("out_of_vram", "{mode} ran out of VRAM", mode=failure.placement.mode)


def fell_back(placement: Placement) -> str:
    text = "Fell back to {mode}: {reason}."
    return Notice("fell_back", text, mode=placement.mode, reason=placement.reason)
