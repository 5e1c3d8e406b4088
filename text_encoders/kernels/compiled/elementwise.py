"""Copies, sums and multiples of tensors, with torch's bits. As kernels they can be recorded."""

import functools

import torch
from torch import Tensor

from ... import buffers
from .availability import why_not
from .launch import launch_rows
from .layout import CombineJob


def copy(out: Tensor, source: Tensor) -> Tensor:
    """`out.copy_(source)`"""
    return out if _combined("copy", out, source, source) else out.copy_(source)


def add(out: Tensor, other: Tensor) -> Tensor:
    """`out.add_(other)`"""
    return out if _combined("add", out, out, other) else out.add_(other)


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    """`x * factor`, contiguous. `factor` is one number, or one for each column."""
    out = buffers.like(x)
    factors = factor if isinstance(factor, Tensor) else filled(x.shape[-1], factor)
    return out if _combined("multiply", out, x, factors) else torch.mul(x, factor, out=out)


@functools.lru_cache(maxsize=128)
def filled(count: int, number: float) -> Tensor:
    """fp32 [count], which is shared: do not write."""
    return torch.full((count,), number, dtype=torch.float32, device=buffers.CPU)


def _combined(operation: str, out: Tensor, left: Tensor, right: Tensor) -> bool:
    """Whether the kernel could do it."""
    if not (out.is_cpu and 1 <= out.ndim <= 3 and out.numel() and why_not() is None):
        return False
    shape = (1, 1, *out.shape)[-3:]
    strides: list[int] = []
    for each in (out, left, right):
        *outer, last = each.expand(shape).stride()
        if not (each.is_cpu and each.dtype == torch.float32 and (last == 1 or shape[2] == 1)):
            return False
        strides += outer
    job = CombineJob(out, left, right, *shape[1:], *strides)
    launch_rows("combine", shape[0] * shape[1], job, operation)
    return True
