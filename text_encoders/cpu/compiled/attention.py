"""Attention through the compiled kernel where it may run, and through torch's elsewhere.

The kernel is here for its bits, not its speed: a row's result does not depend on how many rows
stand beside it, so a prompt gives the same bits alone and as the prefix of a longer one.
"""

import math

import torch
from torch import Tensor

from ... import buffers
from .. import hardware
from .availability import why_not
from .launch import launch, launch_rows
from .layout import (
    COLUMN_MULTIPLE,
    GROUP_ROWS,
    ROW_MULTIPLE,
    Arithmetic,
    AttentionJob,
    StepAttentionJob,
)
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


def attend_one(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A written token's [1, heads, size], and [key heads, seen, size] of a KV cache."""
    key_heads, seen, size = keys.shape
    grouped, keys, values = (
        query.contiguous().view(1, key_heads, -1, size),
        keys[None],
        values[None],
    )
    is_in_rows = keys.stride() == values.stride() and keys.stride()[2:] == (size, 1)
    if not (is_in_rows and _suits(grouped, keys, values)):
        mixed = torch.nn.functional.scaled_dot_product_attention(grouped, keys, values)
        return mixed.reshape(query.shape)
    (_, heads, _), out = query.shape, query.new_empty(query.shape)
    padded = seen + ROW_MULTIPLE - seen % ROW_MULTIPLE
    scores, group = query.new_empty(heads, padded), heads // key_heads
    job = StepAttentionJob(grouped, keys, values, out, scores, seen, padded, keys.stride(1), group)
    launch_rows("step attention", heads, job, size)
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
