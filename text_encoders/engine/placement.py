"""Where an encode runs: a pure policy."""

from dataclasses import dataclass

_GB = 1e9
_NEXT_STEP_DOWN = {"gpu": "gpu_streamed", "gpu_streamed": "cpu"}


@dataclass(frozen=True)
class Vram:
    """Bytes that are free now, and that each way of using the GPU would take of them."""

    free: int
    to_hold: int
    to_stream: int


@dataclass(frozen=True)
class Placement:
    mode: str  # "gpu" (resident), "gpu_streamed" or "cpu"
    reason: str


def choose(option: str, vram: Vram | None) -> Placement:
    """The placement for a `device` option. `vram` is None where there is no GPU to use."""
    if vram is None and option != "cpu":
        return Placement("cpu", "no GPU is available to the encoder")
    if vram is None or option != "auto":
        return Placement(option, "as requested")
    free = f"{vram.free / _GB:.1f} GB of VRAM is free"
    if vram.free >= vram.to_hold:
        return Placement("gpu", f"the encoder fits: {free}")
    if vram.free >= vram.to_stream:
        return Placement("gpu_streamed", f"{free}, and staying takes {vram.to_hold / _GB:.1f} GB")
    return Placement("cpu", f"{free}, and streaming takes {vram.to_stream / _GB:.1f} GB")


def step_down(placement: Placement) -> Placement:
    """What to try after `placement` ran out of VRAM."""
    return Placement(_NEXT_STEP_DOWN[placement.mode], f"{placement.mode} ran out of VRAM")


def working_bytes(rows: int) -> int:
    """An estimate of a pass's VRAM beside resident weights, at the published size.

    The constant is two copy buffers of the largest matrix (136 MB each as bf16), a tile being
    expanded, and a piece of the feed-forward layer. A row is about a dozen fp32 vectors of 3584.
    """
    return 800_000_000 + rows * 170_000
