"""What all backends do alike."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import buffers
from ..models.layers import Backend, Branch
from ..weights import Residence, StoredTensor


@dataclass
class BaseBackend(Backend):
    residence: Residence
    device: torch.device
    dtype: torch.dtype  # of products, unless they are int8
    after_block: Callable[[], object] = lambda: None  # reports progress, and may cancel

    @staticmethod
    def obstacle(weight: StoredTensor) -> str | None:
        """Why it cannot multiply this format, to follow the format's name."""
        is_ours = weight.host_state is None
        return None if is_ours else "which only ComfyUI's own operations can expand"

    def kernels(self) -> str:
        """Which kernels multiply, for people, where there is a choice."""
        return ""

    @contextlib.contextmanager
    def fetched(self, weight: StoredTensor) -> Iterator[StoredTensor]:
        """The weight on this backend's device, for the length of one product."""
        yield self.on(weight, self.device)

    def values(self, weight: StoredTensor, device: torch.device) -> Tensor:
        return self.on(weight, device).expand()

    def look_up(self, table: StoredTensor, ids: Tensor) -> Tensor:
        return table.expand(ids)

    def walk(self, blocks: Sequence[Branch], run: Callable[[int, Branch], None]) -> None:
        with buffers.recycling():
            for index, block in enumerate(blocks):
                run(index, block)
                self.after_block()

    def patch_tensor(self, tensor: Tensor) -> Tensor:
        """One of a LoRA's tensors, on this backend's device."""
        return tensor.to(self.device)

    def on(self, weight: StoredTensor, device: torch.device) -> StoredTensor:
        if device == buffers.CPU:
            return self.residence.in_memory(weight)
        return self.residence.sent(weight, device)
