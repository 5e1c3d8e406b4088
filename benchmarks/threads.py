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
_LONGEST_VIEW = 20  # microseconds; a quicker call on a large tensor has touched none of it


def shares(qwen: Path, byt5: Path, precision: str, threads: int) -> tuple[float, float]:
    """The share of the time that only one thread can use, and the most that `threads` can gain.

    The profiler's own time counts as serial, and the memory's bandwidth as unlimited. It wants a
    process of its own.
    """
    from ..text_encoders.kernels.compiled.engine import Kernel

    torch.set_num_threads(1)
    run, in_kernels = Kernel.run, []

    def timed(kernel: Kernel, steps: int, job: object) -> None:
        in_kernels.append(seconds_of(lambda: run(kernel, steps, job)))

    encoder = TextEncoder.load(qwen, byt5, precision=precision, device="cpu")
    encoder.encode(['A "first" prompt'])
    prompt = prompts.usual()
    with (
        mock.patch.object(Kernel, "run", timed),
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled,
    ):
        total = seconds_of(lambda: encoder.encode([prompt]))
    pieces = [(sum(in_kernels), threads)]
    for call in profiled.events():
        shapes = [shape for shape in call.input_shapes if all(type(n) is int for n in shape)]
        ways = min(threads, math.ceil(max(map(math.prod, shapes), default=0) / _GRAIN))
        if ways > 1 and call.self_cpu_time_total > _LONGEST_VIEW:
            pieces.append((call.self_cpu_time_total / 1e6, ways))
    serial = total - sum(seconds for seconds, _ in pieces)
    return serial / total, total / (serial + sum(seconds / ways for seconds, ways in pieces))
