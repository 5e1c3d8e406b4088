"""How much of an encode can be shared among threads, from a profile of it on one."""

import math
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from ..text_encoders.library import TextEncoder
from . import prompts
from .measuring import seconds_of

_GRAIN = 32768  # torch gives each thread at least this many elements of a tensor
_LONGEST_VIEW = 50  # microseconds; a quicker call on a large tensor has touched none of it


def shares(
    qwen: Path, byt5: Path | None, target: str, precision: str, threads: int
) -> tuple[float, float]:
    """The share of the time that only one thread can use, and the most that `threads` can gain.

    The memory's bandwidth counts as unlimited. It wants a process of its own.
    """
    torch.set_num_threads(1)
    encoder = TextEncoder.load(qwen, byt5, target, precision=precision, device="cpu")
    _seconds(encoder, 0)
    total, in_kernels = min(_seconds(encoder, number) for number in (1, 2, 3))
    # The profiler slows each call down, so it only tells how the large calls compare with kernels.
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled:
        pace = in_kernels / _seconds(encoder, 4)[1]
    pieces = [(in_kernels, threads)]
    for call in profiled.events():
        shapes = [shape for shape in call.input_shapes if all(type(n) is int for n in shape)]
        ways = min(threads, math.ceil(max(map(math.prod, shapes), default=0) / _GRAIN))
        if ways > 1 and call.self_cpu_time_total > _LONGEST_VIEW:
            pieces.append((call.self_cpu_time_total / 1e6 * pace, ways))
    serial = total - sum(seconds for seconds, _ in pieces)
    return serial / total, total / (serial + sum(seconds / ways for seconds, ways in pieces))


def _seconds(encoder: TextEncoder, number: int) -> tuple[float, float]:
    """Those of a prompt that begins like no other, and how many of them the kernels took."""
    from ..text_encoders.kernels.compiled.engine import Kernel

    prompt = prompts.usual().replace("A ", f"{number} ", 1).replace("Her", f"{number}er")
    run, in_kernels = Kernel.run, []

    def timed(kernel: Kernel, steps: int, job: object) -> None:
        in_kernels.append(seconds_of(lambda: run(kernel, steps, job)))

    with mock.patch.object(Kernel, "run", timed):
        return seconds_of(lambda: encoder.encode([prompt])), sum(in_kernels)
