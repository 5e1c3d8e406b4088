"""Fused attention, whose memory grows with the rows, never with their square.

torch's public function cannot promise that. It takes its plain kernel without a word, and its
`causal_lower_right` reserves 8 bytes of RAM for each score, and is refused by some ROCm builds.
"""

import torch
from torch import Tensor
from torch.backends import cuda

from ..models.runner import Mask

_LAST_QUERY_SEES_LAST_KEY = 2  # the kernel's `CausalFromBottomRight`


def attend_fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, out: Tensor) -> bool:
    """As `Runner.attention`. Returns False, with nothing done, where there is no such kernel."""
    # [key heads, rows, heads that share one, size]. The kernel has a path for keys of stride 0.
    grouped, out = (torch.unflatten(t, 1, (len(keys), -1)).transpose(0, 1) for t in (queries, out))
    shared = [t[:, :, None].expand(-1, -1, grouped.shape[2], -1) for t in (keys, values)]
    if not _has_kernel(grouped, *shared):
        return False
    kind = _LAST_QUERY_SEES_LAST_KEY if mask.is_causal else 0
    mixed = torch.ops.aten._efficient_attention_forward(
        grouped, *shared, None, None, None, None, None, 0.0, kind, window_size=mask.window
    )
    out.copy_(mixed[0])
    return True


def may_fuse(gpu: torch.device) -> bool:
    """NVIDIA's memory-efficient kernel is in Windows builds too, for fp32 as for bf16."""
    return gpu.type == "cuda" and not torch.version.hip


def _has_kernel(*inputs: Tensor) -> bool:
    if not may_fuse(inputs[0].device):
        return False
    q, k, v = (each.transpose(1, 2) for each in inputs)
    return cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False))
