"""The rotation of ComfyUI's `convrot` weights, which mixes each group of neighbouring columns."""

import torch
from torch import Tensor

from .constants import constant

# The matrix is a Kronecker power of a 4 x 4 one. ComfyUI's default is 256.
GROUP_SIZES = (4, 16, 64, 256, 1024)


def rotate(values: Tensor, group: int) -> Tensor:
    """Rotate each row of `values`. Doing so twice gives them back."""
    matrix = constant(_hadamard, values.device, group, values.dtype)
    return (values.reshape(-1, group) @ matrix).view(values.shape)


def _hadamard(size: int, dtype: torch.dtype) -> Tensor:
    """Its entries are powers of two, and so exact in bf16."""
    matrix, factor = torch.ones(1, 1), 0.5 - torch.eye(4).flip(0)
    while len(matrix) < size:
        matrix = torch.kron(matrix, factor)
    return matrix.to(dtype)
