"""Runs a kernel. The compiler, and with it llvmlite, is imported when the first is needed."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from .. import hardware
from .layout import Arithmetic, job_numbers


def launch(name: str, arithmetic: Arithmetic, steps: int, job: object, *options: object) -> None:
    """Share `range(steps)` among the threads. Each set of `options` is compiled once."""
    kernel, numbers = _compiler().kernel(name, arithmetic, *options), job_numbers(job)
    kernel.run(steps, numbers.buffer_info()[0])


def prepare(
    name: str, arithmetic: Arithmetic, steps: int, job: object, *options: object
) -> Callable[..., None]:
    """The same, to be run many times with other tensors in the job's first fields."""
    kernel, numbers = _compiler().kernel(name, arithmetic, *options), job_numbers(job)
    address = numbers.buffer_info()[0]

    def run(*tensors: Tensor, _kept_alive: object = job) -> None:
        for at, tensor in enumerate(tensors):
            numbers[at] = tensor.data_ptr()
        numbers[-1] = 0  # the tasks that are taken
        kernel.run(steps, address)

    return run


def launch_rows(name: str, rows: int, job: object, *options: object) -> None:
    """The same for a kernel that goes through rows of fp32."""
    launch(name, Arithmetic(torch.float32, hardware.vector_lanes()), rows, job, *options)


@functools.cache
def _compiler() -> ModuleType:
    from . import compiler

    return compiler
