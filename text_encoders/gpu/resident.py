"""The copies of one model's weights that stay on one GPU."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..buffers import CPU
from ..weights import StoredTensor
from ..weights.constants import constant
from .upload import Uploader, aligned

# Lets two loaders on one file find each other's copies. It owns none: whoever holds a copy also
# holds the source, so an address cannot be reused while it is listed.
_on_any_gpu: WeakValueDictionary[Hashable, StoredTensor] = WeakValueDictionary()
_sizes: WeakKeyDictionary[StoredTensor, int] = WeakKeyDictionary()


class ResidentWeights:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self.copies: dict[StoredTensor, StoredTensor] = {}
        # Copies of single tensors, such as a LoRA's. An entry lasts no longer than its tensor.
        self.patch_copies: Any = WeakIdKeyDictionary()

    @property
    def size(self) -> int:
        return size_of(self.copies) + self._patch_bytes

    def missing_bytes(self, weights: Iterable[StoredTensor]) -> int:
        absent = (each for each in weights if each not in self.copies)
        return size_of(each for each in absent if self._key(each) not in _on_any_gpu)

    def hold(self, weights: Iterable[StoredTensor], budget: float, uploader: Uploader) -> None:
        """Copy up to `budget` bytes. Another loader's copies cost nothing."""
        absent = [each for each in weights if each not in self.copies]
        vectors = [it for it in absent if len(it.shape) == 1 and self._key(it) not in _on_any_gpu]
        if vectors and size_of(vectors) <= budget:
            for weight, data in zip(vectors, self._send_together(vectors, uploader), strict=True):
                self.copies[weight] = _on_any_gpu[self._key(weight)] = weight.with_parts([data])
            budget -= size_of(vectors)
        for weight in (each for each in absent if each not in self.copies):
            copy = _on_any_gpu.get(self._key(weight))
            if copy is None and size_of([weight]) <= budget:
                parts = (uploader.send(part, self._gpu) for part in parts_to_send(weight))
                copy = _on_any_gpu[self._key(weight)] = over(weight, parts)
                budget -= size_of([weight])
            if copy is not None:
                self.copies[weight] = copy

    def release(self, amount: float = math.inf) -> int:
        """Drop copies, last block first, until `amount` bytes are free. Nothing is copied back."""
        freed = 0
        if amount > 0:
            freed = self._patch_bytes
            self.patch_copies.clear()
        while self.copies and freed < amount:
            weight = self.copies.popitem()[0]
            freed += self.missing_bytes([weight])
        return freed

    def _send_together(self, vectors: list[StoredTensor], uploader: Uploader) -> Sequence[Tensor]:
        """A model has some hundred, and each copy costs more than its bytes."""
        parts = [part for each in vectors for part in parts_to_send(each)]
        gaps = [constant(torch.zeros, CPU, aligned(it.nbytes) // 4 - len(it)) for it in parts]
        pieces = [each for pair in zip(parts, gaps, strict=True) for each in pair]
        sent = uploader.send(torch.cat(pieces), self._gpu)
        return torch.split(sent, [*map(len, pieces)])[::2]

    @property
    def _patch_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.patch_copies.values())

    def _key(self, weight: StoredTensor) -> Hashable:
        return weight.data.data_ptr(), weight.shape, self._gpu


def parts_to_send(weight: StoredTensor) -> list[Tensor]:
    """Norms and biases go as fp32. A lone number stays behind: a kernel takes it by value."""
    if len(weight.shape) == 1:
        return [weight.data.float()]
    return [part for part in weight.parts if part.ndim]


def over(weight: StoredTensor, copies: Iterator[Tensor]) -> StoredTensor:
    """The weight over the next few copies, which are of what `parts_to_send` gives."""
    return weight.with_parts([next(copies) if part.ndim else part for part in weight.parts])


def size_of(weights: Iterable[StoredTensor]) -> int:
    """Their bytes on a GPU."""
    return sum(_sizes.get(each) or _sizes.setdefault(each, _size(each)) for each in weights)


def _size(weight: StoredTensor) -> int:
    is_vector = len(weight.shape) == 1
    return 4 * weight.shape[0] if is_vector else sum(p.nbytes for p in parts_to_send(weight))
