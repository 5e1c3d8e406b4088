"""Fused attention, whose memory grows with the rows, never with their square.

torch's public function cannot promise that. It takes its plain kernel without a word, and its
`causal_lower_right` reserves 8 bytes of RAM for each score, and is refused by some ROCm builds.
"""

import torch
from torch import Tensor
from torch.backends import cuda

from ..models.runner import Mask

_LAST_QUERY_SEES_LAST_KEY = 2  # the kernel's `CausalFromBottomRight`


def attend_fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, out: Tensor) -> None:
    """As `Runner.attention`, where `has_kernel` says so."""
    # [key heads, rows, heads that share one, size]. The kernel has a path for keys of stride 0.
    split = keys.shape[0], -1
    grouped, out = (torch.unflatten(t, 1, split).transpose(0, 1) for t in (queries, out))
    shared = [t.unsqueeze(2).expand(-1, -1, grouped.shape[2], -1) for t in (keys, values)]
    kind = _LAST_QUERY_SEES_LAST_KEY if mask.is_causal else 0
    mixed = torch.ops.aten._efficient_attention_forward(
        grouped, *shared, None, None, None, None, None, 0.0, kind, window_size=mask.window
    )
    out.copy_(mixed[0])


def may_fuse(gpu: torch.device) -> bool:
    """NVIDIA's memory-efficient kernel is in Windows builds too, for fp32 as for bf16."""
    return gpu.type == "cuda" and not torch.version.hip


def has_kernel(queries: Tensor) -> bool:
    """The answer holds for any others of this type and head size."""
    if not may_fuse(queries.device):
        return False
    heads = queries[None].transpose(1, 2)
    given = cuda.SDPAParams(heads, heads, heads, None, 0.0, False, False)
    return cuda.can_use_efficient_attention(given)
