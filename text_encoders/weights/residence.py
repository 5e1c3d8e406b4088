"""Where one model's weights are: in their file, rounded in memory, or copied to a GPU."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .stored import StoredTensor

Derived = TypeVar("Derived")

# Lets two loaders on one file find each other's copies. It owns none: a `Residence` that holds a
# copy also holds the source, so an address cannot be reused while it is listed.
_on_any_gpu: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


class Residence:
    """The one owner of whatever is made from a model's weights. The weights stay as they are."""

    def __init__(
        self, narrow_to: torch.dtype | None = None, matrices: Collection[StoredTensor] = ()
    ) -> None:
        """Those of `matrices` that are plain and wider than `narrow_to` are used as that type."""
        self.narrow_to = narrow_to
        self.wanted: Sequence[StoredTensor] = ()  # what `hold` puts on the GPU
        self._narrowed = {
            each: narrow_to
            for each in matrices
            if narrow_to and each.data.is_floating_point()
            if narrow_to.itemsize < each.data.itemsize
        }
        self._held: dict[StoredTensor, Tensor] = {}
        self._derived: dict[Hashable, Any] = {}

    def derived(self, name: Hashable, make: Callable[[], Derived]) -> Derived:
        """Something in system memory that is made at first use, and lasts as the weights do."""
        if name not in self._derived:
            self._derived[name] = make()
        found: Derived = self._derived[name]
        return found

    def in_memory(self, weight: StoredTensor) -> StoredTensor:
        if (dtype := self._narrowed.get(weight)) is None:
            return weight
        return self.derived(weight, lambda: replace(weight, data=weight.data.to(dtype)))

    def nearest(self, weight: StoredTensor, device: torch.device) -> StoredTensor:
        """The copy on `device` if there is one."""
        copy = self._held.get(weight)
        is_there = copy is not None and copy.device == device
        return replace(weight, data=self._held[weight]) if is_there else self.in_memory(weight)

    @property
    def held_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._held.values())

    @property
    def full_bytes(self) -> int:
        """What is held once all that is wanted is."""
        return sum(map(self._size, {*self.wanted, *self._held}))

    def missing_bytes(self, gpu: torch.device) -> int:
        missing = (each for each in self.wanted if self._key(each, gpu) not in _on_any_gpu)
        return sum(map(self._size, missing))

    def hold(self, gpu: torch.device, budget: float = math.inf) -> int:
        """Copy up to `budget` bytes, and return how many. Another loader's copies cost nothing."""
        copied = 0
        for weight in self.wanted:
            key = self._key(weight, gpu)
            copy = _on_any_gpu.get(key)
            if copy is None and copied + self._size(weight) <= budget:
                copy = _on_any_gpu[key] = self.in_memory(weight).data.to(gpu)
                copied += copy.nbytes
            if copy is not None:
                self._held[weight] = copy
        return copied

    def release(self, amount: float = math.inf) -> int:
        """Drop copies, last block first, until `amount` bytes are free. Nothing is copied back."""
        freed = 0
        while self._held and freed < amount:
            weight = next(reversed(self._held))
            key = self._key(weight, self._held.pop(weight).device)
            freed += 0 if key in _on_any_gpu else self._size(weight)
        return freed

    def _size(self, weight: StoredTensor) -> int:
        return weight.data.numel() * self._narrowed.get(weight, weight.data.dtype).itemsize

    def _key(self, weight: StoredTensor, gpu: torch.device) -> Hashable:
        return weight.data.data_ptr(), weight.shape, self._narrowed.get(weight), gpu
