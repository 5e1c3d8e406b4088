"""The order in which llama.cpp keeps the value heads of Qwen3.5's linear attention."""

from typing import NamedTuple

import torch
from torch import Tensor


class HeadOrder(NamedTuple):
    """A model has the heads that share a key side by side. The file deals them out in turn.

    The matrix stays as it is: moving its rows would copy it, and two heads' columns share a block.
    """

    axis: int  # of the weight: 0 for its outputs, 1 for its inputs
    start: int  # of the first head, along that axis
    keys: int  # how many key heads there are
    size: int  # of a head

    def as_in_model(self, tensor: Tensor, axis: int) -> Tensor:
        return self._transposed(tensor, axis, (-1, self.keys, self.size))

    def as_in_file(self, tensor: Tensor, axis: int) -> Tensor:
        return self._transposed(tensor, axis, (self.keys, -1, self.size))

    def _transposed(self, tensor: Tensor, axis: int, shape: tuple[int, int, int]) -> Tensor:
        before, heads = tensor.tensor_split([self.start], axis)
        moved = torch.unflatten(heads, axis, shape).transpose(axis, axis + 1).reshape(heads.shape)
        return torch.cat([before, moved], axis) if self.start else moved
