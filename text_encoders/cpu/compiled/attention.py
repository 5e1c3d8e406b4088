"""Attention through the compiled kernel where it may run, and through torch's elsewhere.

The kernel is here for its bits, not its speed: a row's result does not depend on how many rows
stand beside it, so a prompt gives the same bits alone and as the beginning of a longer one.
"""

import math

import torch
from torch import Tensor

from ... import buffers
from .. import hardware
from .availability import why_not
from .launch import launch
from .layout import COLUMN_MULTIPLE, GROUP_ROWS, Arithmetic, AttentionJob
from .operands import pack


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Queries, keys and values [1, heads, n, size], and an additive [1, heads or 1, n, keys]."""
    if not _suits(queries, keys, values):
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)

    (_, heads, rows, size), seen = queries.shape, keys.shape[2]
    arithmetic = Arithmetic(torch.float32, hardware.vector_lanes())
    workers = torch.get_num_threads()
    padded = math.ceil(seen / arithmetic.panel_tokens) * arithmetic.panel_tokens
    scaled = torch.mul(keys[0].transpose(0, 1), size**-0.5, out=buffers.empty(seen, heads, size))
    padded_mask = buffers.empty(mask.shape[1], rows, padded)
    padded_mask[..., :seen], padded_mask[..., seen:] = mask[0], -math.inf
    values = values if values.stride(3) == 1 else buffers.contiguous(values)
    out = buffers.like(queries)
    job = AttentionJob(
        queries=buffers.contiguous(queries),
        packed_keys=pack(scaled.flatten(1), padded, arithmetic),
        values=values,
        mask=padded_mask,
        out=out,
        scratch=buffers.empty(workers, GROUP_ROWS, padded),
        heads=heads,
        mask_heads=mask.shape[1],
        rows=rows,
        keys=seen,
        padded_keys=padded,
        size=size,
        head_stride=values.stride(1),
        value_stride=values.stride(2),
    )
    launch("attention", arithmetic, workers, job)
    return out


def _suits(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    batch, heads, _, size = queries.shape
    return (
        all(
            each.device == buffers.CPU and each.dtype == torch.float32 and each.numel()
            for each in (queries, keys, values)
        )
        and keys.shape == values.shape == (batch, heads, keys.shape[2], size)
        and (batch, size % COLUMN_MULTIPLE) == (1, 0)
        and why_not() is None
    )
