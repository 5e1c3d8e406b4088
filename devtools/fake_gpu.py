"""Pretend CUDA cards whose tensors hold real values, for testing without a card.

torch's `FakeTensorMode` has no values, so an encode under it cannot reach its checks or the cache.
Here a tensor is "on a card" if its storage is listed. Mixing devices raises, as does passing the
size, which the cards share. Memory that a single torch call takes and gives back is not counted.
A `hollow` card keeps no values after all, so that it can count at the published size.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ..text_encoders.gpu import resident
from ..text_encoders.gpu.card import known_card
from ..text_encoders.gpu.kitchen import kernel_for
from ..text_encoders.weights.constants import constant
from .fake_hollow import KEPT, hollow_call
from .fake_streams import Clock, Event, Race, Stream

GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
_CPU = torch.device("cpu")
_MAY_MIX = ("to", "copy_", "__getitem__", "_has_compatible_shallow_copy_type", "__set__")
_MAY_BE_VIEWS = ("to", "contiguous", "reshape")
_UNINITIALISED = ("empty", "empty_like", "new_empty")
# These neither launch a kernel nor make a storage.
_QUERIES = {"__get__", "__hash__", "__len__", "device", "_parse_to", "data_ptr", "untyped_storage"}
_QUERIES |= {"dim", "numel", "element_size", "view", "t", "transpose", "chunk", "split", "detach"}
_REAL_ATTENTION = torch.ops.aten._efficient_attention_forward
_make_wrapper: Callable[..., Tensor] = Tensor._make_wrapper_subclass


@dataclass
class _Memory:
    device: torch.device
    size: int
    last_kernel: Event | None = None


class FakeGpu(TorchFunctionMode):
    def __init__(self, size: int, hollow: bool = False) -> None:
        self.size, self.hollow = size, hollow
        self.chip = SimpleNamespace(name="fake", major=8, minor=6, gcnArchName="")
        self.before_allocating: Callable[[int], object] = lambda size: None
        self.used = self.peak = self.peak_pinned = self.uploaded = self.downloaded = 0
        self.blocking_copies = 0  # either way. One from memory that is not pinned always blocks
        self.read_by_threads = 0  # bytes that ComfyUI's file reader was asked for
        self.address_ranges = weakref.WeakValueDictionary[int, Tensor]()
        self.pinned: dict[int, int] = {}  # the size of each storage, by its address
        self._memory: dict[int, _Memory] = {}
        self._known_to_cpu: Clock = Counter()
        self._streams: list[Stream] = []
        self._device = GPU
        self._current = {device: self._new_stream(device) for device in (GPU, SECOND_GPU)}

    def meters(self) -> dict[str, Callable[..., object]]:
        """What `torch.cuda` says of the card's memory."""
        statistics = {"active_bytes.all.current": 0, "reserved_bytes.all.current": 0}
        return {
            "mem_get_info": lambda *_: (self.size - self.used, self.size),
            "memory_stats": lambda *_, **__: statistics,
            **dict.fromkeys(("memory_reserved", "memory_allocated"), lambda *_: self.used),
            "max_memory_allocated": lambda *_: self.peak,
            "reset_peak_memory_stats": lambda *_: setattr(self, "peak", self.used),
        }

    @contextlib.contextmanager
    def installed(self) -> Iterator["FakeGpu"]:
        answers: dict[str, Callable[..., object]] = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": lambda: self._device.index,
            "set_device": lambda device: setattr(self, "_device", self._named(device)),
            "device": lambda device: self._using(self._current[self._named(device)]),
            # A class, since modules that are imported meanwhile name it in their annotations.
            "Stream": type("Stream", (), {"__new__": lambda _, *a, **k: self._new_stream(*a, **k)}),
            "stream": self._using,
            "current_stream": lambda device=None: self._current[self._named(device)],
            "synchronize": self.synchronize,
            "get_device_name": lambda *_: self.chip.name,
            "get_device_properties": lambda *_: self.chip,
            "get_device_capability": lambda *_: (self.chip.major, self.chip.minor),
            "is_bf16_supported": lambda: True,  # torch counts emulation
            **self.meters(),
            **dict.fromkeys(("empty_cache", "ipc_collect"), lambda *_: None),
        }
        fused = {"can_use_efficient_attention": lambda _: True}
        with (
            forgetting(),
            mock.patch.multiple(torch.cuda, **answers),  # type: ignore[call-overload]
            mock.patch.multiple(torch.backends.cuda, **fused),  # type: ignore[call-overload]
            mock.patch.object(Tensor, "_make_wrapper_subclass", _wrapper_on_the_cpu),
            self,
        ):
            yield self

    def synchronize(self, device: object = None) -> None:
        for stream in self._streams:
            if stream.device == self._named(device):
                stream.synchronize()

    @property
    def is_copying(self) -> bool:
        return any(stream.pending for stream in self._streams)

    def launch(self, tensors: list[Tensor]) -> None:
        """A kernel that is not torch's uses these, on the current stream."""
        kernel = self._current[self._device].launch()
        for tensor in tensors:
            self._memory[id(tensor.untyped_storage())].last_kernel = kernel

    def take(self, size: int) -> None:
        """Count memory as used, or with a negative size as free again."""
        if size > 0:
            self.before_allocating(size)
            if self.used + size > self.size:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        self.used += size
        self.peak = max(self.peak, self.used)

    def free(self, storage_id: int) -> None:
        self.take(-self._memory.pop(storage_id).size)

    def pin(self, address: int, size: int) -> None:
        self.pinned[address] = size
        self.peak_pinned = max(self.peak_pinned, sum(self.pinned.values()))

    def address_range(self, size: int, device: torch.device) -> Tensor:
        """Bytes on a card that are not counted. Their owner calls `take` as it backs them."""
        with torch._C.DisableTorchFunction():
            tensor = torch.empty(size, dtype=torch.uint8, device="meta" if self.hollow else _CPU)
            self._list(tensor.untyped_storage(), device, 0)
        self.address_ranges[id(tensor)] = tensor
        return tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if (stand_in := stand_in_among(types)) is not None:
            with self:
                return stand_in.__torch_function__(func, types, args, kwargs)
        if (own := _QUANTISED.get(name)) and any(_is_quantised(type(each)) for each in args):
            with self:
                return own(func, *args, **kwargs)
        if name == "__get__" and func.__self__ is Tensor.device:
            return self._place(args[0]) or func(*args)
        if name == "__get__" and func.__self__ in (Tensor.is_cpu, Tensor.is_cuda):
            return func.__self__ is Tensor.is_cuda if self._place(args[0]) else func(*args)
        if name in _QUERIES or (name == "__getitem__" and isinstance(args[1], int | slice)):
            return func(*args, **kwargs)
        if name == "__set__" and getattr(args[1], "is_meta", args[0].is_meta) != args[0].is_meta:
            moved = torch.nn.Parameter(args[1], False)  # `.data` takes no tensor without values
            return torch.utils.swap_tensors(args[0], moved)  # type: ignore[no-untyped-call]
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return self._pin(func(*args, **kwargs))
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        device = next(filter(None, map(self._place, tensors)), None)
        if device and name in ("numpy", "tolist", "item", "__bool__", "__int__", "__float__"):
            if name == "numpy":
                raise TypeError("A cuda tensor cannot become a numpy array.")
            self._block(device)
            if args[0].is_meta:  # so that a check passes, and a chosen token is the first
                return func(torch.full(args[0].shape, name == "__bool__").to(args[0].dtype))
        mixes = device and any(t.ndim and self._place(t) != device for t in tensors)
        if mixes and name not in _MAY_MIX:
            raise RuntimeError(f"{name} got tensors on two devices.")

        named = [leaf for leaf in map(_device_of, leaves) if leaf is not None]
        if name == "cpu" or named:
            device = self._named(named[0]) if named and named[0].type == "cuda" else None
        elif name in ("to", "__getitem__"):
            device = self._place(tensors[-1] if name == "to" else args[0])
        if name in ("to", "cpu") and device != self._place(args[0]):
            dtypes = (leaf for leaf in leaves if isinstance(leaf, torch.dtype))
            dtype = next(dtypes, tensors[-1].dtype)
            return self._copy(self._empty(args[0].shape, dtype, device), args[0], is_new=True)
        if device is None:
            return func(*args, **kwargs)
        return self._compute(func, name, tree_map(self._backing, (args, kwargs)), tensors, device)

    def _compute(
        self, func: Any, name: str, call: Any, tensors: list[Tensor], device: torch.device
    ) -> Any:
        args, kwargs = call
        stream, read = self._current[device], [t.untyped_storage() for t in tensors]
        kernel = None if name in _UNINITIALISED else stream.launch()
        if name == "_efficient_attention_forward":
            func = _fused_attention
        result = hollow_call(func, name, args, kwargs) if self.hollow else func(*args, **kwargs)
        made = [leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for storage in made:
            if id(storage) not in self._memory:
                self._list(storage, device, storage.nbytes())
                if name in _UNINITIALISED and not self.hollow:
                    torch.empty(0, dtype=torch.uint8).set_(storage).fill_(0xFF)  # NaN in every type
        is_view = name in _MAY_BE_VIEWS and made[0] in read
        for storage in read if kernel and not is_view else ():
            if memory := self._memory.get(id(storage)):
                memory.last_kernel = kernel
        return result

    def _copy(
        self, target: Tensor, source: Tensor, non_blocking: bool = False, is_new: bool = False
    ) -> Tensor:
        def copy() -> None:
            with torch._C.DisableTorchFunction():
                if not self.hollow or (
                    target.dtype in KEPT and not (source.is_meta or target.is_meta)
                ):
                    target.copy_(source)
                elif target.is_meta or is_new or isinstance(target, torch.nn.Parameter):
                    pass  # memory that is never touched takes no RAM
                elif target.untyped_storage().data_ptr() not in self.pinned:
                    target.zero_() if source.is_meta else target.copy_(source)

        to, origin = self._place(target), self._place(source)
        if to and to == origin:
            self._compute(Tensor.copy_, "copy_", ((target, source), {}), [target, source], to)
            return target
        if to and not origin:
            self.uploaded += target.nbytes
            stream, kernel = (
                self._current[to],
                self._memory[id(target.untyped_storage())].last_kernel,
            )
            if kernel and not self.hollow and not stream.follows(kernel):
                raise Race("A copy did not wait for the kernel that reads its target.")
            if non_blocking and source.untyped_storage().data_ptr() in self.pinned:
                stream.put_off(copy)
                return target
        self.downloaded += source.nbytes if origin and not to else 0
        for device in filter(None, (to, origin)):
            self._block(device)
        copy()
        return target

    def _block(self, device: torch.device) -> None:
        self.blocking_copies += 1
        self._current[device].synchronize()

    def _empty(self, shape: torch.Size, dtype: torch.dtype, device: torch.device | None) -> Tensor:
        if self.hollow and shape.numel() and (not device or dtype in KEPT):
            zeros = np.zeros(shape.numel() * dtype.itemsize, np.uint8)  # made as they are read
            tensor = torch.frombuffer(zeros, dtype=dtype).view(shape)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=self._backing(device or _CPU))
        if device:
            self._list(tensor.untyped_storage(), device, tensor.nbytes)
        return tensor

    def _pin(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self.pin(storage.data_ptr(), storage.nbytes())
        weakref.finalize(storage, self.pinned.pop, storage.data_ptr())
        return tensor

    def _list(self, storage: torch.UntypedStorage, device: torch.device, size: int) -> None:
        self.take(size)
        self._memory[id(storage)] = _Memory(device, size)
        weakref.finalize(storage, self.free, id(storage))

    def _place(self, tensor: Tensor) -> torch.device | None:
        memory = self._memory.get(id(tensor.untyped_storage()))
        return memory.device if memory else None

    def _backing(self, value: Any) -> Any:
        device = _device_of(value)
        is_card = device is not None and device.type == "cuda"
        return torch.device("meta" if self.hollow else "cpu") if is_card else value

    def _named(self, device: Any) -> torch.device:
        index = device if isinstance(device, int) else getattr(_device_of(device), "index", None)
        return self._device if index is None else (GPU, SECOND_GPU)[index]

    def _new_stream(self, device: object = None, priority: int = 0) -> Stream:
        self._streams.append(Stream(self._named(device), self._known_to_cpu))
        return self._streams[-1]

    @contextlib.contextmanager
    def _using(self, stream: Stream) -> Iterator[None]:
        before = self._device, self._current[stream.device]
        self._device, self._current[stream.device] = stream.device, stream
        try:
            yield
        finally:
            self._device, self._current[stream.device] = before


def stand_in_among(types: Iterable[type]) -> Any:
    """A kind of tensor that has no memory, and calls torch anew with tensors that have."""
    return next((each for each in types if each.__name__ == "MappedWeight"), None)


def _is_quantised(kind: type) -> bool:
    return kind.__name__ == "QuantizedTensor"


def _wrapper_on_the_cpu(*given: Any, **named: Any) -> Tensor:
    """comfy-kitchen's tensors only wrap others, whose place is theirs."""
    return _make_wrapper(*given, **named | {"device": _CPU})


def _dispatched(operation: Any) -> Callable[..., Any]:
    """Its own handler, called while the card still sees what that does."""

    def call(_: object, *given: Any, **named: Any) -> Any:
        kind = next(type(each) for each in given if _is_quantised(type(each)))
        return kind.__torch_dispatch__(operation, (kind,), given, named)

    return call


def _of_its_bytes(func: Any, tensor: Any) -> Any:
    if func.__self__ in (Tensor.device, Tensor.is_cpu, Tensor.is_cuda):
        return getattr(tensor._qdata, func.__self__.__name__)
    with torch._C.DisableTorchFunction():
        return func(tensor)


_QUANTISED: dict[str, Callable[..., Any]] = {
    "__get__": _of_its_bytes,
    "to": _dispatched(torch.ops.aten.to.dtype_layout),
    "copy_": _dispatched(torch.ops.aten.copy_.default),
    "detach": _dispatched(torch.ops.aten.detach.default),
    "empty_like": _dispatched(torch.ops.aten.empty_like.default),
    "linear": _dispatched(torch.ops.aten.linear.default),
}


@contextlib.contextmanager
def forgetting() -> Iterator[None]:
    """What is kept for each device belongs to one card alone."""
    with contextlib.ExitStack() as stack:
        for kept in (constant, kernel_for, known_card):
            kept.cache_clear()
            stack.callback(kept.cache_clear)
        stack.enter_context(
            mock.patch.object(resident, "_on_any_gpu", weakref.WeakValueDictionary())
        )
        yield


def _fused_attention(*arguments: Any, window_size: int | None) -> tuple[Tensor]:
    """CUDA's memory-efficient kernel, by its `kernel_forward.h`, on [batch, n, heads, size]."""
    q, k, v, *_, mask_type = arguments
    for each in (q, k, v):
        steps = each.storage_offset(), *each.stride()[:3]
        is_aligned = each.stride(3) == 1 and not any(step * each.itemsize % 16 for step in steps)
        if not is_aligned or each.dtype != q.dtype or each.shape[::2] != q.shape[::2]:
            raise RuntimeError("cutlassF: no kernel found to launch!")
    if q.is_meta:
        return (_REAL_ATTENTION(*arguments, window_size=window_size)[0],)
    rows, keys = q.shape[1], k.shape[1]
    sees = torch.ones(rows, keys, dtype=torch.bool).tril_([keys, 0, keys - rows][mask_type])
    if window_size:
        sees.triu_(keys - rows - window_size + 1)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return (functional.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2),)


def _device_of(value: object) -> torch.device | None:
    if isinstance(value, str) and value in ("cpu", "cuda", "cuda:0", "cuda:1"):
        return torch.device(value)
    return value if isinstance(value, torch.device) else None
