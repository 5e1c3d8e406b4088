"""With dynamic VRAM on, ComfyUI itself pins, streams and keeps our matrices.

It is shown their bytes as a model of its own kind, which never computes. Its prefetch queue then
brings them a block at a time, as it does for its own video models.
"""

import contextlib
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import torch
from torch import Tensor, nn

from ...text_encoders.backends.carriers import Carrier, typed
from ...text_encoders.buffers import CPU
from ...text_encoders.weights import Residence
from .backends import let_go_of

_log = logging.getLogger(__name__)

prefetch: Any = None
if importlib.util.find_spec("comfy.model_prefetch"):  # ComfyUI 0.18 has none
    prefetch = importlib.import_module("comfy.model_prefetch")

_SMALLEST_LAYER = 16 * 1024 + 1  # ComfyUI uploads a smaller one at every load, and waits for it
_OUT_OF_VRAM = ("VRAM grow failed", "Fault failed")  # how comfy-aimdo's errors begin

_Address = tuple[int, int]
_cargoes: WeakValueDictionary[tuple[_Address, torch.device], "Cargo"] = WeakValueDictionary()
_passed: dict[torch.device, bool] = {}  # by `_try_out`


def is_on(gpu: torch.device) -> bool:
    """Whether ComfyUI's flags let it prefetch, and it works as this module expects."""
    if not (prefetch and comfy.memory_management.aimdo_enabled and has_copy_streams(gpu)):
        return False
    if gpu not in _passed:
        try:
            _try_out(gpu)
        except Exception as error:
            if management.is_oom(error):  # which says nothing of ComfyUI, and has its own fallback
                return True
            _log.warning("Glyph Encoder streams by itself, not with dynamic VRAM: %r", error)
            _passed[gpu] = False
    return _passed.setdefault(gpu, True)


def _try_out(gpu: torch.device) -> None:
    """These parts of ComfyUI change from release to release, so a sample goes the whole way."""
    sample = torch.arange(_SMALLEST_LAYER, dtype=torch.int32)
    cargo, carrier = Cargo([sample], gpu), DynamicCarrier(Carrier())
    with torch.cuda.device(gpu), contextlib.closing(carrier):
        cargo.patcher.partially_load(gpu)
        cargo.give_way()
        cargo.leave()
        carrier.take_on([cargo])
        with carrier.lend([sample], gpu) as [copy]:
            if not torch.equal(copy.cpu(), sample):
                raise ValueError("A sample did not arrive as it was sent.")


def has_copy_streams(gpu: torch.device) -> bool:
    is_allowed = management.NUM_STREAMS > 0 and management.device_supports_non_blocking(gpu)
    return gpu.type == "cuda" and bool(is_allowed)


class _Crate(nn.Module, comfy.ops.CastWeightBiasOp):
    """One tensor's bytes, as the weight of a layer."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.source = (tensor,)  # keeps its address from being used again
        data = tensor.reshape(-1).view(torch.uint8)
        if len(data) < _SMALLEST_LAYER:
            data = nn.functional.pad(data, (0, _SMALLEST_LAYER - len(data)))
        self.weight, self.bias = nn.Parameter(data, requires_grad=False), None
        # Short of RAM, ComfyUI would give one layer's pinned memory to another of higher priority,
        # and overwrite it without waiting for a copy that is still reading it.
        self._pins = {name: {"balancer_priority": 0} for name in ("weights", "weights-loaded")}


class GlyphEncoderWeights(nn.ModuleList):
    """ComfyUI's log calls a model by the name of its class."""


class Cargo:
    """One model's matrices on one GPU. Two loaders on one file share it."""

    def __init__(self, tensors: Sequence[Tensor], gpu: torch.device) -> None:
        self.crates = {_address(tensor): _Crate(tensor) for tensor in tensors}
        model = GlyphEncoderWeights(self.crates.values())
        self.patcher = comfy.model_patcher.ModelPatcherDynamic(model, gpu, CPU)

    @classmethod
    def of(cls, residence: Residence, gpu: torch.device) -> "Cargo":
        matrices = (weight for weight in residence.wanted if len(weight.shape) > 1)
        tensors = [part for weight in matrices for part in residence.to_send(weight)]
        key = _address(tensors[0]), gpu
        cargo = _cargoes.get(key)
        if cargo is None or not all(_address(tensor) in cargo.crates for tensor in tensors):
            cargo = _cargoes[key] = cls(tensors, gpu)
        owned_by(residence)[gpu] = cargo
        return cargo

    @property
    def is_whole(self) -> bool:
        """Whether all of it is on the GPU."""
        return bool(self.patcher.loaded_size() >= self.patcher.model_size())

    def give_way(self) -> None:
        """Until the next load, take only spare pages, and lose them before any other model."""
        self.patcher.model.dynamic_vbars[self.patcher.load_device].deprioritize()

    def leave(self) -> None:
        """Give back every page, and take none until the next load."""
        self.patcher.partially_unload(CPU, 1e32)


def owned_by(residence: Residence) -> dict[torch.device, Cargo]:
    return residence.derived(Cargo, dict)


def vram_bytes(residences: Sequence[Residence]) -> int:
    """What torch does not count: the pages of these weights, and the buffers that ComfyUI fills."""
    cargoes = [cargo for residence in residences for cargo in owned_by(residence).values()]
    buffers = getattr(management, "STREAM_AIMDO_CAST_BUFFERS", {}).values()
    return sum([*(each.patcher.loaded_size() for each in cargoes), *(b.size() for b in buffers)])


class DynamicCarrier(Carrier):
    description = "ComfyUI's dynamic VRAM"

    def __init__(self, other: Carrier) -> None:
        """`other` carries what is in no cargo: activations, norms, biases and LoRAs."""
        self._other = other
        self._cargoes: Sequence[Cargo] = ()
        self._crates: dict[_Address, _Crate] = {}
        self._reads_files = False

    def take_on(self, cargoes: Sequence[Cargo]) -> None:
        self._cargoes = cargoes
        self._crates = {key: crate for each in cargoes for key, crate in each.crates.items()}
        self._reads_files = not all(each.is_whole for each in cargoes)
        self._mark_in_use(True)

    def send(self, tensor: Tensor, gpu: torch.device) -> Tensor:
        return self._other.send(tensor, gpu)

    @contextlib.contextmanager
    def lend(self, tensors: Sequence[Tensor], gpu: torch.device) -> Iterator[list[Tensor]]:
        crates = [self._crates.get(_address(tensor)) for tensor in tensors]
        with _prefetched(nn.ModuleList(filter(None, crates)), gpu):
            if self._reads_files:  # at once, since ComfyUI pins only as much as is available
                let_go_of(crate.source[0] for crate in crates if crate)
            yield [
                typed(_bytes_on(gpu, crate), tensor) if crate else self.send(tensor, gpu)
                for tensor, crate in zip(tensors, crates, strict=True)
            ]

    def close(self) -> None:
        self._mark_in_use(False)
        self._cargoes, self._crates = (), {}

    def _mark_in_use(self, in_use: bool) -> None:
        """Short of RAM, ComfyUI takes pinned memory first from the models that are not in use."""
        for cargo in self._cargoes:
            if mark := getattr(cargo.patcher, "set_in_use_by_current_prompt", None):
                mark(in_use)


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


def _bytes_on(gpu: torch.device, crate: _Crate) -> Tensor:
    """For a prefetched layer this only finds the bytes, and the queue does the releasing."""
    data: Tensor
    data, _, _ = comfy.ops.cast_bias_weight(crate, dtype=torch.uint8, device=gpu, offloadable=True)
    return data


def _address(tensor: Tensor) -> _Address:
    return tensor.data_ptr(), tensor.nbytes
