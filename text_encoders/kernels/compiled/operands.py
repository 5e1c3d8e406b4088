"""Gets the two sides of a product ready. The caller has checked their sizes."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ... import buffers
from .. import hardware
from .layout import Arithmetic, MeasureJob, PackJob, QuantizeJob, RotateJob, RoundJob


class Rounded(NamedTuple):
    """Tokens, rotated if the weights are, and as whole numbers if the products are."""

    values: Tensor  # [tokens, columns]
    starts: Tensor  # int32 [padded tokens], from which each sum begins
    scales: Tensor  # fp32 [padded tokens]


def round_tokens(x: Tensor, padded_tokens: int, arithmetic: Arithmetic, rotation: int) -> Rounded:
    from . import engine

    x, dtype = x.float().contiguous(), arithmetic.dtype
    (tokens, columns), (starts, scales) = x.shape, _zeros_and_ones(padded_tokens)
    if rotation and dtype != torch.int8:
        source, x = x, buffers.like(x)
        engine.kernel("rotate", arithmetic, rotation).run(tokens, RotateJob(source, x, columns))
    if dtype.is_floating_point:
        return Rounded(x, starts, scales)
    levels, scales = buffers.empty(tokens, columns, dtype=dtype), scales.clone()
    if dtype == torch.int8:
        starts = starts.clone()
        job = QuantizeJob(x, levels, scales, starts, columns)
        engine.kernel("quantize", arithmetic, rotation).run(tokens, job)
    else:
        engine.kernel("round", arithmetic).run(tokens, RoundJob(x, 0, scales, columns, levels))
    return Rounded(levels, starts, scales)


def pack(x: Tensor, padded_tokens: int, arithmetic: Arithmetic) -> Tensor:
    """Contiguous fp32 or integers [tokens, columns], laid out as the kernels read it."""
    from . import engine

    tokens, columns = x.shape
    packed = buffers.empty(padded_tokens, columns, dtype=arithmetic.dtype)
    steps = columns // arithmetic.per_word // arithmetic.lanes
    engine.kernel("pack", arithmetic).run(steps, PackJob(x, packed, tokens, padded_tokens, columns))
    return packed


def int16_steps(data: Tensor, columns: int, element: str, block_scales: Tensor | int) -> Tensor:
    """fp32 [rows]: what one level of each row stands for."""
    from . import engine

    steps = torch.empty(len(data), dtype=torch.float32, device=buffers.CPU)
    job = MeasureJob(data, block_scales, steps, columns)
    arithmetic = Arithmetic(torch.int16, hardware.vector_lanes())
    engine.kernel("measure", arithmetic, element).run(len(data), job)
    return steps


@functools.lru_cache(maxsize=64)
def _zeros_and_ones(count: int) -> tuple[Tensor, Tensor]:
    ones = torch.ones(count, dtype=torch.float32, device=buffers.CPU)
    return torch.zeros_like(ones, dtype=torch.int32), ones
