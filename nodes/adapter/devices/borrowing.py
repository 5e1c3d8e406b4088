"""Encodes with the matrices that ComfyUI's own encoder has left on the GPU after generating text.

They are the file's bytes, so the result is the same, and nothing crosses the bus again.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor, nn

from ....text_encoders.gpu.resident import size_of
from ....text_encoders.gpu.upload import Uploader
from ....text_encoders.models.layers import Model
from ....text_encoders.placement import Placement, Working
from ....text_encoders.weights import StoredTensor
from ..encoder import LoadedEncoder
from .dynamic import Address, PagingUploader, address_of, is_paged, numbers_of
from .gpu import ComfyGpuRunner

IS_UNPATCHED = "glyph_encoder_is_unpatched"  # an attachment of its patcher, set after each text


def lender_on(gpu: torch.device, encoder: LoadedEncoder) -> Any:
    """The patcher of ComfyUI's own encoder, if it is on this GPU. With a LoRA it has to leave."""
    patcher = encoder.builtin and encoder.builtin.patcher
    if not (patcher and patcher.loaded_size() and patcher.load_device == gpu):
        return None
    if patcher.attachments.get(IS_UNPATCHED):
        return patcher
    management.unload_model_and_clones(patcher)  # two copies never share a GPU
    return None


class BorrowingRunner(ComfyGpuRunner):
    """It holds only the norms and the biases itself."""

    def __init__(self, model: Model[Any], precision: str, gpu: torch.device) -> None:
        super().__init__(model, precision, gpu)
        self._compared: set[object] = set()  # kinds of matrix
        self.lender: Any = None

    def borrow_from(self, lender: Any, matrices: Mapping[str, StoredTensor]) -> None:
        """`lender` is the patcher of a model whose layers have these names, and no LoRA."""
        if lender is not self.lender:
            self.lender, modules = lender, dict(lender.model.named_modules())
            named = ((stored, modules.get(name)) for name, stored in matrices.items())
            self._alike = {it: layer for it, layer in named if layer and _is_alike(layer, it)}
        self._layers = {
            stored: layer
            for stored, layer in self._alike.items()
            if is_paged(layer) or numbers_of(layer.weight).device == self.device
        }

    def missing_bytes(self) -> int:
        return size_of(each for each in self.wanted if each not in self._layers)

    def from_disk(self) -> list[Tensor]:
        return [part for each in self.wanted if each not in self._layers for part in each.parts]

    def new_uploader(self) -> Uploader:
        layers = {
            address_of(part): layer
            for stored, layer in self._layers.items()
            for part in (stored.data, stored.block_scales)
            if part is not None
        }
        return _CheckingUploader(layers, super().new_uploader(), self._compared)

    def hold(self, placement: Placement, working: Working) -> None:
        if self.spare_bytes() < working.streaming:
            self.make_room(working.streaming, self.lender)
        self.hold_vectors()


def _is_alike(layer: Any, stored: StoredTensor) -> bool:
    weight, numbers = layer.weight, numbers_of(layer.weight)
    is_cast = getattr(weight, "_model_dtype", weight.dtype) != weight.dtype
    is_same = (numbers.dtype, numbers.shape) == (stored.data.dtype, stored.data.shape)
    return is_same and not is_cast and stored.host_state is None


class _CheckingUploader(PagingUploader):
    """A later ComfyUI may rearrange a matrix as it loads it, so one of each kind is compared."""

    description = "ComfyUI's own encoder, which has them on the GPU"

    def __init__(
        self, layers: Mapping[Address, nn.Module], other: Uploader, compared: set[object]
    ) -> None:
        super().__init__(layers, other, reads_files=False)
        self._compared = compared

    @contextlib.contextmanager
    def lend(self, tensors: Sequence[Tensor], gpu: torch.device) -> Iterator[list[Tensor]]:
        with super().lend(tensors, gpu) as copies:
            for tensor, copy in zip(tensors, copies, strict=True):
                kind = tensor.dtype, tensor.shape
                if kind not in self._compared and address_of(tensor) in self.layers:
                    row = len(tensor) // 3
                    if not torch.equal(*(t[row].view(torch.uint8).cpu() for t in (tensor, copy))):
                        raise RuntimeError("ComfyUI's own encoder holds a matrix in another form.")
                    self._compared.add(kind)
            yield copies
