"""The small tables that dequantising weights needs, such as code books."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def constant(make: Callable[..., Tensor], device: torch.device, *arguments: object) -> Tensor:
    """`make(*arguments)`, sent to each device only once. Never write into it."""
    return make(*arguments).to(device)


def look_up(book: Tensor, codes: Tensor) -> Tensor:
    """The entries of a one-dimensional `book` that uint8 `codes` stand for, in their shape."""
    places = codes.to(torch.int32, memory_format=torch.contiguous_format)
    return book.index_select(0, places.view(-1)).view(codes.shape)
