"""Products on a GPU. What is not held there arrives a block at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..models.layers import Branch, Embedding, Layer
from ..weights import StoredTensor
from .base import BaseBackend
from .carriers import Carrier

_TILE_BYTES = 140_000_000  # of expanded weights: the largest matrix of Qwen2.5-VL-7B, as bf16
_TILE_ROWS = 128  # nvfp4's scales lie in groups of this many rows
_UNPACKING_BYTES = 5  # for each weight of a GGUF or nvfp4 tile, beside the result


@dataclass
class GpuBackend(BaseBackend):
    carrier: Carrier = field(default_factory=Carrier)
    is_resident: bool = False  # whether a LoRA's tensors stay on the GPU too

    def __post_init__(self) -> None:
        if self.device.index is None:  # ComfyUI says "mps", and its tensors say "mps:0"
            self.device = torch.empty(0, device=self.device).device
        # What is on the GPU for the block that is running, if one is.
        self._lent: dict[StoredTensor, StoredTensor] | None = None
        self._patch_copies: dict[Tensor, Tensor] = {}
        self._inputs: dict[torch.Size, Tensor] = {}  # room for a product's input, by its shape

    def kernels(self) -> str:
        return f"torch's, on weights that arrive by {self.carrier.description}"

    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        with self.fetched(weight) as weight:
            x = weight.prepare_input(x)
            # The scale stays out of the weights, which are then exact in bf16. A lone number costs
            # no kernel if it is applied as the input is rounded.
            lone = weight.scale if weight.scale is not None and not weight.scale.ndim else None
            if lone is None:
                x = x.to(self.dtype)
            else:
                if x.shape not in self._inputs:
                    self._inputs[x.shape] = x.new_empty(x.shape, dtype=self.dtype)
                x = torch.mul(x, lone, out=self._inputs[x.shape])
            parts = [
                _product(x, weight.expand(rows, self.dtype, scaled=False).t())
                for rows in _tiles(weight, self.dtype)
            ]
            out = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
            return weight.scale_output(out) if lone is None else out

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask)

    def bring(self, tensor: Tensor) -> Tensor:
        is_there = tensor.device.type != "cpu"
        return tensor.to(self.device) if is_there else self.carrier.send(tensor, self.device)

    def patch_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        copies = self.residence.patch_copies if self.is_resident else self._patch_copies
        if tensor not in copies or copies[tensor].device != self.device:
            copies[tensor] = self.bring(tensor)
        copy: Tensor = copies[tensor]
        return copy

    def walk(self, blocks: Sequence[Branch], run: Callable[[int, Branch], None]) -> None:
        for index, block in enumerate(blocks):
            with self._borrowing(block_weights(block)):
                run(index, block)
            self.after_block()

    @contextlib.contextmanager
    def fetched(self, weight: StoredTensor) -> Iterator[StoredTensor]:
        # A vision tower multiplies outside any walk.
        with self._borrowing([weight]) if self._lent is None else contextlib.nullcontext():
            yield self.on(weight, self.device)

    def on(self, weight: StoredTensor, device: torch.device) -> StoredTensor:
        if device != self.device:
            return super().on(weight, device)
        near = self.residence.held(weight, device) or (self._lent or {}).get(weight)
        return near or self.residence.sent(weight, device, self.carrier.send)

    @contextlib.contextmanager
    def _borrowing(self, weights: Iterable[StoredTensor]) -> Iterator[None]:
        residence = self.residence
        absent = [each for each in weights if not residence.held(each, self.device)]
        parts = [part for each in absent for part in residence.to_send(each)]
        with self.carrier.lend(parts, self.device) as loan:
            copies = iter(loan)
            self._lent = {each: residence.over(each, copies) for each in absent}
            try:
                yield
            finally:
                self._lent = None
                self._patch_copies.clear()


def block_weights(block: Branch) -> list[StoredTensor]:
    """Without tables, which are read by the row on the CPU."""
    layers = (each for each in block.modules() if isinstance(each, Layer))
    found = (each for each in layers if not isinstance(each, Embedding))
    return [each for layer in found for each in (layer.stored, layer.stored_bias) if each]


def expanding_bytes(weight: StoredTensor, dtype: torch.dtype) -> int:
    """The most VRAM that a product takes to expand this matrix."""
    if weight.data.dtype == dtype:
        return 0
    weights = min(_tiles(weight, dtype)[0].stop, weight.shape[0]) * weight.shape[1]
    is_packed = weight.data.dtype == torch.uint8
    return weights * (dtype.itemsize + _UNPACKING_BYTES * is_packed)


def _tiles(weight: StoredTensor, dtype: torch.dtype) -> list[slice]:
    """As few as may be, and of equal size."""
    rows = weight.shape[0]
    size = 0 if weight.data.dtype == dtype else math.prod(weight.shape) * dtype.itemsize
    step = math.ceil(rows / max(1, math.ceil(size / _TILE_BYTES)) / _TILE_ROWS) * _TILE_ROWS
    return [slice(start, start + step) for start in range(0, rows, step)]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """As fp32, which the sums are anyway."""
    if left.dtype != torch.float32 and _gives_fp32_sums(left.device):
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


@functools.cache
def _gives_fp32_sums(device: torch.device) -> bool:
    """NVIDIA's cards do from torch 2.8. Builds for other cards differ, so this asks."""
    ones = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
    try:
        torch.mm(ones, ones, out_dtype=torch.float32)
    except (TypeError, RuntimeError) as error:
        if "out of memory" in str(error) or "ALLOC_FAILED" in str(error):  # which is no answer
            raise
        return False
    return True
