"""Where one model's weights are: in their file, rounded in memory, or copied to a GPU."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .stored import StoredTensor

Derived = TypeVar("Derived")
Send = Callable[[Tensor, torch.device], Tensor]

# Lets two loaders on one file find each other's copies. It owns none: a `Residence` that holds a
# copy also holds the source, so an address cannot be reused while it is listed.
_on_any_gpu: WeakValueDictionary[Hashable, StoredTensor] = WeakValueDictionary()


def _send_plainly(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)


class Residence:
    """The one owner of whatever is made from a model's weights. The weights stay as they are."""

    def __init__(
        self, narrow_to: torch.dtype | None = None, matrices: Collection[StoredTensor] = ()
    ) -> None:
        """Those of `matrices` that are plain and wider than `narrow_to` are used as that type."""
        self.narrow_to = narrow_to
        self.wanted: Sequence[StoredTensor] = ()  # what `hold` puts on the GPU
        # A LoRA's tensors, and their copies on the GPU. An entry lasts no longer than its LoRA.
        self.patch_copies: Any = WeakIdKeyDictionary()
        self._narrowed = {
            each: narrow_to
            for each in matrices
            if narrow_to and each.data.is_floating_point()
            if narrow_to.itemsize < each.data.itemsize
        }
        self._held: dict[StoredTensor, StoredTensor] = {}
        self._derived: dict[Hashable, Any] = {}

    def derived(self, name: Hashable, make: Callable[[], Derived]) -> Derived:
        """Something that is made at first use, and lasts as the weights do."""
        if name not in self._derived:
            self._derived[name] = make()
        found: Derived = self._derived[name]
        return found

    def in_memory(self, weight: StoredTensor) -> StoredTensor:
        """Narrowed if a flag says so. Norms and biases are fp32, as every backend uses them."""
        dtype = torch.float32 if len(weight.shape) == 1 else self._narrowed.get(weight)
        if dtype is None:
            return weight
        return self.derived(weight, lambda: replace(weight, data=weight.data.to(dtype)))

    def to_send(self, weight: StoredTensor) -> list[Tensor]:
        """What a GPU needs of a weight. A lone number stays behind: a kernel takes it by value."""
        return [part for part in self.in_memory(weight).parts if part.ndim]

    def over(self, weight: StoredTensor, copies: Iterator[Tensor]) -> StoredTensor:
        """The weight over the next few copies, which are of what `to_send` gives."""
        return weight.with_parts([next(copies) if part.ndim else part for part in weight.parts])

    def sent(
        self, weight: StoredTensor, gpu: torch.device, send: Send = _send_plainly
    ) -> StoredTensor:
        return self.over(weight, (send(part, gpu) for part in self.to_send(weight)))

    def held(self, weight: StoredTensor, device: torch.device) -> StoredTensor | None:
        copy = self._held.get(weight)
        return copy if copy and copy.data.device == device else None

    def size(self, weight: StoredTensor) -> int:
        """Its bytes on a GPU."""
        if narrow := self._narrowed.get(weight):  # known without rounding it
            return weight.data.numel() * narrow.itemsize
        return sum(part.nbytes for part in self.to_send(weight))

    @property
    def held_bytes(self) -> int:
        return sum(map(self.size, self._held)) + self._patch_bytes

    @property
    def full_bytes(self) -> int:
        """What is held once all that is wanted is."""
        return sum(map(self.size, {*self.wanted, *self._held})) + self._patch_bytes

    def missing_bytes(self, gpu: torch.device) -> int:
        missing = (each for each in self.wanted if self._key(each, gpu) not in _on_any_gpu)
        return sum(map(self.size, missing))

    def hold(
        self,
        gpu: torch.device,
        budget: float = math.inf,
        send: Send = _send_plainly,
        matrices: bool = True,
    ) -> int:
        """Copy up to `budget` bytes, and return how many. Another loader's copies cost nothing."""
        copied = 0
        for weight in self.wanted:
            key, is_asked = self._key(weight, gpu), matrices or len(weight.shape) == 1
            copy = _on_any_gpu.get(key)
            if copy is None and is_asked and copied + self.size(weight) <= budget:
                copy = _on_any_gpu[key] = self.sent(weight, gpu, send)
                copied += self.size(weight)
            if copy is not None:
                self._held[weight] = copy
        return copied

    def release(self, amount: float = math.inf) -> int:
        """Drop copies, last block first, until `amount` bytes are free. Nothing is copied back."""
        freed = 0
        if amount > 0:
            freed = self._patch_bytes
            self.patch_copies.clear()
        while self._held and freed < amount:
            weight = next(reversed(self._held))
            key = self._key(weight, self._held.pop(weight).data.device)
            freed += 0 if key in _on_any_gpu else self.size(weight)
        return freed

    @property
    def _patch_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.patch_copies.values())

    def _key(self, weight: StoredTensor, gpu: torch.device) -> Hashable:
        return weight.data.data_ptr(), weight.shape, self._narrowed.get(weight), gpu
