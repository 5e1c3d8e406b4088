"""The steps between matmuls. Their inputs must have passed `takes_rows`.

Each kernel replaces several of torch's calls, whose overhead no second thread can share. It also
gives a row the same bits wherever it stands, which torch's activations do not.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ... import buffers
from .. import hardware
from .availability import why_not
from .launch import launch_rows, prepare
from .layout import ROW_MULTIPLE, Arithmetic, GateJob, NormJob, RopeJob


def takes_rows(*tensors: Tensor) -> bool:
    for each in tensors:
        is_plain = each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
        if not (is_plain and each.numel() and each.shape[-1] % ROW_MULTIPLE == 0):
            return False
    return why_not() is None


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, columns = buffers.like(x), x.shape[-1]
    _check(weight.shape == (columns,))
    launch_rows("norm", x.numel() // columns, NormJob(x, weight, out, columns), epsilon)
    return out


def norm_for(shape: torch.Size, weight: Tensor, epsilon: float) -> Callable[[Tensor], Tensor]:
    """`rms_norm` for many inputs of one shape."""
    _check(weight.shape == shape[-1:])
    arithmetic = Arithmetic(torch.float32, hardware.vector_lanes())
    run = prepare("norm", arithmetic, shape[:-1].numel(), NormJob(0, 0, 0, shape[-1]), epsilon)

    def norm(x: Tensor) -> Tensor:
        _check(x.is_cpu and x.shape == shape and x.dtype == torch.float32)
        run(x.contiguous(), weight, out := weight.new_empty(shape))
        return out

    return norm


def rope(heads: Tensor, rotations: Tensor, out: Tensor) -> Tensor:
    (rows, count, size), (row_stride, head_stride, last_stride) = heads.shape, out.stride()
    _check(rotations.shape == (rows, 1, 2, 2, size // 2))
    _check((out.shape, out.dtype, out.is_cpu, last_stride) == (heads.shape, heads.dtype, True, 1))
    launch_rows("rope", rows, RopeJob(heads, rotations, out, count, size, row_stride, head_stride))
    return out


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    columns = gates.shape[-1]
    _check(gates.shape == values.shape)
    launch_rows("gate", gates.numel() // columns, GateJob(gates, values, columns), activation)
    return gates


def _check(fits: bool) -> None:
    """The kernels get bare addresses, so no later step would notice a mistake."""
    if not fits:
        raise ValueError("These tensors do not fit each other.")
