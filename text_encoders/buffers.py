"""Large CPU tensors whose memory is used again, block after block.

The allocator gives such memory back to the system as soon as it is free, and touching it anew
took up to a quarter of an encode.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

CPU = torch.device("cpu")

_free_blocks: ContextVar[list[Tensor] | None] = ContextVar("free_blocks", default=None)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Owns the freed memory, which is at most what one block of the model needed."""
    token = _free_blocks.set([])
    try:
        yield
    finally:
        _free_blocks.reset(token)


def like(tensor: Tensor) -> Tensor:
    """Contiguous, whatever the layout of `tensor`."""
    return empty(*tensor.shape, dtype=tensor.dtype, device=tensor.device)


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else like(tensor).copy_(tensor)


def empty(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> Tensor:
    free, size = _free_blocks.get(), math.prod(shape) * dtype.itemsize
    if free is None or device != CPU or not size:
        return torch.empty(shape, dtype=dtype, device=device)
    fitting = [at for at, block in enumerate(free) if size <= block.nbytes <= 2 * size]
    block = free.pop(fitting[0]) if fitting else torch.empty(size, dtype=torch.uint8, device=CPU)
    # torch keeps this array alive for exactly as long as any tensor shares its memory.
    lease = block.numpy()[:size]
    weakref.finalize(lease, free.append, block)
    return torch.from_numpy(lease).view(dtype).view(shape)
