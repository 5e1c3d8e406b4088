"""Large CPU tensors whose memory is used again, block after block.

The allocator gives such memory back to the system as soon as it is free, and touching it anew
took up to a quarter of an encode.
"""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CPU = torch.device("cpu")
_LEAST_BYTES = 1 << 16  # the allocator itself reuses less, and more quickly

# Each block of memory, and the array through which it was last lent. No callback marks a block as
# free, because Python drops a Ctrl-C that arrives inside one.
_Blocks = list[tuple[NDArray[np.uint8], weakref.ref[NDArray[np.uint8]]]]
# By size. Sizes are powers of two, or attention's growing buffers would each need a new block.
_blocks: ContextVar[defaultdict[int, _Blocks] | None] = ContextVar("blocks", default=None)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Owns the memory, which is at most what one block of the model needed."""
    token = _blocks.set(defaultdict(list))
    try:
        yield
    finally:
        _blocks.reset(token)


def like(tensor: Tensor) -> Tensor:
    """Contiguous, whatever the layout of `tensor`."""
    return empty(*tensor.shape, dtype=tensor.dtype, device=tensor.device)


def contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else like(tensor).copy_(tensor)


def empty(*shape: int, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> Tensor:
    by_size, size = _blocks.get(), math.prod(shape) * dtype.itemsize
    if by_size is None or device != CPU or size < _LEAST_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    rounded = 1 << (size - 1).bit_length()
    blocks = by_size[rounded]
    for at in reversed(range(len(blocks))):  # the last that was lent may still be in the cache
        if blocks[at][1]() is None:
            block = blocks.pop(at)[0]
            break
    else:
        block = torch.empty(rounded, dtype=torch.uint8, device=CPU).numpy()
    # torch keeps this array alive for exactly as long as any tensor shares its memory.
    lease = block[:size]
    tensor = torch.frombuffer(lease, dtype=dtype)
    blocks.append((block, weakref.ref(lease)))
    return tensor.view(*shape)
