"""The steps between products, through a compiled kernel where one may run and torch elsewhere.

Each kernel replaces several of torch's calls, whose overhead no second thread can share. It also
gives a row the same bits wherever it stands, which torch's activations do not.
"""

from typing import Literal

import torch
from torch import Tensor

from ... import buffers
from .availability import why_not
from .launch import launch_rows
from .layout import ROW_MULTIPLE, GateJob, NormJob, RopeJob


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension."""
    if not x.is_cpu:  # one kernel
        return torch.nn.functional.rms_norm(x, weight.shape, weight, epsilon)
    out, columns = buffers.like(x), x.shape[-1]
    if _suits(x, weight) and weight.shape == (columns,):
        launch_rows("norm", x.numel() // columns, NormJob(x, weight, out, columns), epsilon)
        return out
    scale = torch.rsqrt(torch.mul(x, x, out=out).mean(dim=-1, keepdim=True) + epsilon)
    return torch.mul(x, scale, out=out).mul_(weight)


def rope(heads: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    """Rotate `heads` [rows, heads, size] into `out`. `RopeJob` describes the angles."""
    (rows, count, size), (row_stride, head_stride, last_stride) = heads.shape, out.stride()
    if (
        _suits(heads, cos, sin)
        and (cos.shape, sin.shape) == ((rows, 1, size), (rows, 1, size // 2))
        and (out.shape, out.dtype, out.is_cpu, last_stride) == (heads.shape, heads.dtype, True, 1)
    ):
        job = RopeJob(heads, cos, sin, out, count, size, row_stride, head_stride)
        launch_rows("rope", rows, job)
        return
    torch.mul(heads, cos, out=out)
    (low, high), (new_low, new_high) = heads.chunk(2, dim=-1), out.chunk(2, dim=-1)
    new_low.addcmul_(high, sin, value=-1)
    new_high.addcmul_(low, sin)


def gate(gates: Tensor, values: Tensor, activation: Literal["silu", "gelu"]) -> Tensor:
    """`activation(gates) * values`, written over `gates`. GELU has its tanh form."""
    if _suits(gates, values) and gates.shape == values.shape:
        columns = gates.shape[-1]
        launch_rows("gate", gates.numel() // columns, GateJob(gates, values, columns), activation)
        return gates
    if activation == "silu":
        torch.ops.aten.silu_(gates)
    else:
        torch.ops.aten.gelu_(gates, approximate="tanh")
    return gates.mul_(values)


def _suits(*tensors: Tensor) -> bool:
    for each in tensors:
        is_plain = each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
        if not (is_plain and each.numel() and each.shape[-1] % ROW_MULTIPLE == 0):
            return False
    return why_not() is None
