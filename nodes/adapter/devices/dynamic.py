"""With dynamic VRAM on, ComfyUI itself pins, streams and keeps our matrices.

It is shown their bytes as a model of its own kind, which never computes. Its prefetch queue then
brings them a block at a time, as it does for its own video models.
"""

import contextlib
import importlib
import inspect
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import comfy.model_prefetch as prefetch
import comfy.ops
import torch
from torch import Tensor, nn

from ....text_encoders.buffers import CPU
from ....text_encoders.files.mapping import WeightFile, place_of
from ....text_encoders.gpu.resident import parts_to_send
from ....text_encoders.gpu.runner import GpuRunner
from ....text_encoders.gpu.upload import OnRead, Uploader, typed
from ....text_encoders.placement import Placement, Working
from ....text_encoders.weights import StoredTensor
from .gpu import ComfyGpuRunner, enlist, has_copy_streams, let_go_of

_log = logging.getLogger(__name__)

_SMALLEST_LAYER = 16 * 1024 + 1  # ComfyUI uploads a smaller one at every load, and waits for it
_OUT_OF_VRAM = ("VRAM grow failed", "Fault failed")  # how comfy-aimdo's errors begin

Address = tuple[int, int]
_paged: WeakValueDictionary[tuple[Address, torch.device], "PagedWeights"] = WeakValueDictionary()
_passed: dict[torch.device, bool] = {}  # by `_try_out`


def is_on(gpu: torch.device) -> bool:
    """Whether ComfyUI's flags let it prefetch, and it works as this module expects."""
    if not (comfy.memory_management.aimdo_enabled and has_copy_streams(gpu)):
        return False
    if gpu not in _passed:
        try:
            _try_out(gpu)
        except Exception as error:
            if ComfyGpuRunner.is_out_of_memory(error):
                return True  # that says nothing of ComfyUI, and has its own fallback
            _log.warning("Glyph Encoder streams by itself, not with dynamic VRAM: %r", error)
            _passed[gpu] = False
    return _passed.setdefault(gpu, True)


def _try_out(gpu: torch.device) -> None:
    """These parts of ComfyUI change from release to release, so a sample goes the whole way."""
    file = WeightFile(Path(comfy.ops.__file__), use_mmap=True)  # any that is long enough
    sample = file.tensor(64, _SMALLEST_LAYER, torch.uint8, (_SMALLEST_LAYER,))
    pages = PagedWeights([sample], gpu, [])
    with torch.cuda.device(gpu):
        pages.patcher.partially_load(gpu)
        pages.give_way()
        pages.leave()
        with pages.in_use(), pages.uploader(Uploader()).lend([sample], gpu) as [copy]:
            if not torch.equal(copy.cpu(), sample):
                raise ValueError("A sample did not arrive as it was sent.")


class PagingRunner(ComfyGpuRunner):
    """It holds only the norms, the biases and the LoRAs itself."""

    pages: "PagedWeights | None" = None

    def want(self, depth: int, more: Sequence[StoredTensor] = ()) -> None:
        before = self.wanted
        super().want(depth, more)
        if self.wanted is before and self.pages and self.pages is _paged.get(self.pages.key):
            return
        matrices = (weight for weight in self.wanted if len(weight.shape) > 1)
        tensors = [part for weight in matrices for part in parts_to_send(weight)]
        self.pages = _paged.get((address_of(tensors[0]), self.device))
        if self.pages is None or not all(address_of(each) in self.pages.layers for each in tensors):
            with self._weights.reading():
                paths = [stamp.path for stamp in self._weights.stamps]
                self.pages = PagedWeights(tensors, self.device, paths)
            _paged[self.pages.key] = self.pages

    def missing_bytes(self) -> int:
        return max(0, super().missing_bytes() - self.paged_bytes)

    @property
    def paged_bytes(self) -> int:
        return self.pages.patcher.loaded_size() if self.pages else 0

    def from_disk(self) -> list[Tensor]:
        return []  # ComfyUI's own threads read what it does not have in pinned memory

    def new_uploader(self) -> Uploader:
        assert self.pages is not None
        return self.pages.uploader(super().new_uploader())

    @contextlib.contextmanager
    def placed(self, placement: Placement, working: Working, on_read: OnRead) -> Iterator[None]:
        assert self.pages is not None
        with super().placed(placement, working, on_read), self.pages.in_use():
            yield

    def hold(self, placement: Placement, working: Working) -> None:
        """Loading a dynamic model copies nothing yet. It sets who loses pages to whom."""
        pages = self.pages
        assert pages is not None
        if placement.keeps and pages.is_whole:
            pass  # it would take a good part of a resident encode's time
        elif placement.makes_room:
            management.load_models_gpu([pages.patcher], memory_required=working.resident)
        else:
            enlist(pages.patcher)
            pages.give_way() if placement.keeps else pages.leave()
            self.borrow(placement, working, pages.patcher)
        if placement.keeps:
            self.hold_vectors()

    def release(self) -> None:
        if self.pages:
            self.pages.leave()
        super().release()


def vram_bytes(runners: Sequence[GpuRunner]) -> int:
    """What torch does not count: the pages of their weights, and the buffers that ComfyUI fills."""
    buffers = getattr(management, "STREAM_AIMDO_CAST_BUFFERS", {}).values()
    paged = sum(each.paged_bytes for each in runners if isinstance(each, PagingRunner))
    return paged + sum(each.size() for each in buffers)


class _Bytes(nn.Module, comfy.ops.CastWeightBiasOp):
    """One tensor's bytes, as the weight of a layer."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.source = (tensor,)  # keeps its address from being used again
        # In a storage of its own, on which ComfyUI looks for its place in the file.
        data = torch.from_numpy(tensor.reshape(-1).view(torch.uint8).numpy())
        if len(data) < _SMALLEST_LAYER:
            data = nn.functional.pad(data, (0, _SMALLEST_LAYER - len(data)))
        self.weight, self.bias = nn.Parameter(data, requires_grad=False), None
        # Short of RAM, ComfyUI would give one layer's pinned memory to another of higher priority,
        # and overwrite it without waiting for a copy that is still reading it.
        self._pins = {name: {"balancer_priority": 0} for name in ("weights", "weights-loaded")}


class GlyphEncoderWeights(nn.ModuleList):
    """ComfyUI's log calls a model by the name of its class."""


class PagedWeights:
    """One model's matrices on one GPU. Two loaders on one file share it."""

    def __init__(self, tensors: Sequence[Tensor], gpu: torch.device, files: Sequence[Path]) -> None:
        self.key = address_of(tensors[0]), gpu
        self.layers = {address_of(tensor): _Bytes(tensor) for tensor in tensors}
        _offer_to_file_reader([each.weight for each in self.layers.values()])
        model, options = GlyphEncoderWeights(self.layers.values()), {}
        kind = comfy.model_patcher.ModelPatcherDynamic
        if files and "fast_disk" in inspect.signature(kind.__init__).parameters:
            storage = importlib.import_module("comfy.storage")  # ComfyUI then pins less of them
            options["fast_disk"] = storage.model_fast_disk([str(each) for each in files])
        self.patcher = kind(model, gpu, CPU, **options)

    @property
    def is_whole(self) -> bool:
        """Whether all of it is on the GPU."""
        return bool(self.patcher.loaded_size() >= self.patcher.model_size())

    def uploader(self, other: Uploader) -> Uploader:
        return PagingUploader(self.layers, other, reads_files=not self.is_whole)

    def give_way(self) -> None:
        """Until the next load, take only spare pages, and lose them before any other model."""
        self.patcher.model.dynamic_vbars[self.patcher.load_device].deprioritize()

    def leave(self) -> None:
        """Give back every page, and take none until the next load."""
        self.patcher.partially_unload(CPU, 1e32)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Short of RAM, ComfyUI takes pinned memory first from the models that are not in use."""
        mark = getattr(self.patcher, "set_in_use_by_current_prompt", bool)
        mark(True)
        try:
            yield
        finally:
            mark(False)


def _offer_to_file_reader(tensors: Sequence[Tensor]) -> None:
    """ComfyUI then reads them with threads, as it does its own files, and not by page faults."""
    opened: dict[Path, tuple[Any, threading.Lock]] = {}
    for tensor in tensors:
        if place := place_of(tensor):
            path, offset = place
            if path not in opened:
                mapping = importlib.import_module("comfy_aimdo.model_mmap").ModelMMAP(str(path))
                opened[path] = mapping, threading.Lock()
            (mapping, lock), storage = opened[path], vars(tensor.untyped_storage())
            storage["_glyph_file"] = mapping  # which owns the handle
            storage["_comfy_tensor_file_slice"] = comfy.memory_management.TensorFileSlice(
                mapping.get_file_handle(), lock, offset, tensor.nbytes
            )


class PagingUploader(Uploader):
    """Lends what ComfyUI has as the weights of some layers."""

    description = "ComfyUI's dynamic VRAM"

    def __init__(
        self, layers: Mapping[Address, nn.Module], other: Uploader, reads_files: bool
    ) -> None:
        """`other` sends the rest: activations, norms, biases and LoRAs."""
        self.layers, self._other, self._reads_files = layers, other, reads_files

    def send(self, tensor: Tensor, gpu: torch.device) -> Tensor:
        return self._other.send(tensor, gpu)

    @contextlib.contextmanager
    def lend(self, tensors: Sequence[Tensor], gpu: torch.device) -> Iterator[list[Tensor]]:
        layers = [self.layers.get(address_of(tensor)) for tensor in tensors]
        paged = [it for it in dict.fromkeys(layers) if it and is_paged(it)]
        with _prefetched(nn.ModuleList(paged), gpu) if paged else contextlib.nullcontext():
            if self._reads_files:  # at once, since ComfyUI pins only as much as is available
                let_go_of(tensor for tensor, layer in zip(tensors, layers, strict=True) if layer)
            yield [
                _copy_in(layer, tensor, gpu) if layer else self.send(tensor, gpu)
                for tensor, layer in zip(tensors, layers, strict=True)
            ]


@contextlib.contextmanager
def _prefetched(block: nn.ModuleList, gpu: torch.device) -> Iterator[None]:
    """A queue for each block, so that a cancel leaves nothing in one. The streams still rotate."""
    queue = prefetch.make_prefetch_queue([block], gpu, {"prefetch_dynamic_vbars": True})
    try:
        prefetch.prefetch_queue_pop(queue, gpu, block)
    except BaseException as error:
        # ComfyUI 0.30 has no record of a block that arrived in part, whose pages would stay locked.
        management.synchronize()
        queue[0] = None, (block, list(block))
        if str(error).startswith(_OUT_OF_VRAM):
            raise torch.cuda.OutOfMemoryError(str(error)) from error
        raise
    else:
        yield
    finally:
        prefetch.prefetch_queue_pop(queue, gpu, None)


def _copy_in(layer: Any, tensor: Tensor, gpu: torch.device) -> Tensor:
    """For a prefetched layer this only finds the bytes, and the queue does the releasing."""
    weight = layer.weight
    if is_paged(layer):
        types = dict.fromkeys(("dtype", "bias_dtype"), weight.dtype)
        weight, _, _ = comfy.ops.cast_bias_weight(layer, device=gpu, offloadable=True, **types)
    if isinstance(layer, _Bytes):
        return typed(weight, tensor)
    size = tensor.nbytes
    if (numbers := numbers_of(weight)).nbytes == size:
        return numbers
    scales: Tensor = next(each for each in weight.state_dict().values() if each.nbytes == size)
    return scales.view(tensor.dtype).view(tensor.shape)


def is_paged(layer: nn.Module) -> bool:
    """Whether dynamic VRAM has a place for its weight."""
    return "_v" in vars(layer)


def numbers_of(weight: Tensor) -> Tensor:
    """Of one of ComfyUI's weights, without the scales that a quantised one has."""
    return getattr(weight, "_qdata", weight)


def address_of(tensor: Tensor) -> Address:
    return tensor.data_ptr(), tensor.nbytes
