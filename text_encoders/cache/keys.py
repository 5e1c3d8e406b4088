"""Cache keys: digests of all that a value depends on, and so free of any prompt's text."""

import hashlib

import torch
from torch import Tensor

# Raise this with any change to the models or kernels that changes the bits of a result.
ARITHMETIC_VERSION = 2


def digest(*parts: object) -> str:
    """The parts are strings, numbers, None, and lists or tuples of those."""
    return hashlib.sha256(repr((ARITHMETIC_VERSION, parts)).encode()).hexdigest()


def tensor_digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return digest(str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(data.data).hexdigest())
