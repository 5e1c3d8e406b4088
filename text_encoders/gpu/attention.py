"""Attention whose memory grows with the rows, never with their square.

torch's public function cannot promise that. It takes its plain kernel without a word, and its
`causal_lower_right` reserves 8 bytes of RAM for each score, and is refused by some ROCm builds.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

MOST_SCORES = 1 << 24  # at a time, where there is no fused kernel
_LAST_QUERY_SEES_LAST_KEY = 2  # the kernel's `CausalFromBottomRight`


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, out: Tensor, window: int | None
) -> None:
    """As `Runner.attention`. A causal query sees at most `window` keys, its own among them."""
    # [key heads, rows, heads that share one, size]. The kernel has a path for keys of stride 0.
    grouped, out = (torch.unflatten(t, 1, (len(keys), -1)).transpose(0, 1) for t in (queries, out))
    shared = [t[:, :, None].expand(-1, -1, grouped.shape[2], -1) for t in (keys, values)]
    if _has_fused_kernel(grouped, *shared):
        mask = _LAST_QUERY_SEES_LAST_KEY if is_causal else 0
        mixed = torch.ops.aten._efficient_attention_forward(
            grouped, *shared, None, None, None, None, None, 0.0, mask, window_size=window
        )
        out.copy_(mixed[0])
    else:
        _in_steps(grouped, keys.contiguous(), values.contiguous(), is_causal, out, window)


def _has_fused_kernel(*inputs: Tensor) -> bool:
    """NVIDIA's memory-efficient one, which Windows builds have too, for fp32 as for bf16."""
    if not inputs[0].is_cuda or torch.version.hip:
        return False
    q, k, v = (each.transpose(1, 2) for each in inputs)
    return cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False))


def _in_steps(
    grouped: Tensor, keys: Tensor, values: Tensor, is_causal: bool, out: Tensor, window: int | None
) -> None:
    """Heads that share keys become more rows of one head, which every kind of device takes."""
    (key_heads, rows, group, size), total = grouped.shape, keys.shape[1]
    step = max(1, MOST_SCORES // (key_heads * group * total))
    for first in range(0, rows, step):
        some, mask = grouped[:, first : first + step].contiguous(), None
        if is_causal:
            mask = some.new_ones(some.shape[1], total, dtype=torch.bool)
            mask.tril_(before := total - rows + first)
            mask = (mask.triu_(before - window + 1) if window else mask).repeat_interleave(group, 0)
        mixed = functional.scaled_dot_product_attention(
            some.view(1, key_heads, -1, size), keys[None], values[None], mask
        )
        out[:, first : first + step].copy_(mixed.reshape(some.shape))
