"""A pretend `cuda:0` whose tensors hold real values, for testing placement without a card.

torch's `FakeTensorMode` has no values, so an encode under it cannot reach its checks or the cache.
Here a tensor is "on the card" if its storage is listed. Mixing devices raises, as does passing the
card's size. Memory that a single torch call takes and gives back is not counted.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_MAY_MIX = ("to", "copy_", "__getitem__", "_has_compatible_shallow_copy_type", "__set__")


class FakeGpu(TorchFunctionMode):
    def __init__(self, size: int) -> None:
        self.size = size
        self.free_as_reported: int | None = None  # another program can make the report wrong
        self.peak = 0
        self.uploaded = 0
        self._storages: dict[int, int] = {}

    @property
    def used(self) -> int:
        return sum(self._storages.values())

    @contextlib.contextmanager
    def installed(self) -> Iterator["FakeGpu"]:
        def memory(*_: object) -> tuple[int, int]:
            free = self.size - self.used if self.free_as_reported is None else self.free_as_reported
            return free, self.size

        statistics = {"active_bytes.all.current": 0, "reserved_bytes.all.current": 0}
        answers: dict[str, Callable[..., object]] = {
            "is_available": lambda: True,
            "current_device": lambda: 0,
            "device_count": lambda: 1,
            "get_device_name": lambda *_: "fake",
            "get_device_capability": lambda *_: (8, 6),
            "mem_get_info": memory,
            "memory_stats": lambda *_, **__: statistics,
            **dict.fromkeys(("empty_cache", "ipc_collect", "synchronize"), lambda *_: None),
        }
        with mock.patch.multiple(torch.cuda, **answers), self:  # type: ignore[call-overload]
            yield self

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.device:
            return GPU if self._holds(args[0]) else func(*args)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        on_card = any(map(self._holds, tensors))
        if on_card and name == "numpy":
            raise TypeError("A cuda tensor cannot become a numpy array.")
        if on_card and name not in _MAY_MIX and any(t.ndim and not self._holds(t) for t in tensors):
            raise RuntimeError(f"{name} got tensors on two devices, cuda:0 and cpu.")

        named = [leaf for leaf in map(_device_of, leaves) if leaf is not None]
        if name == "cpu" or named:
            on_card = name != "cpu" and named[0].type == "cuda"
        elif name in ("to", "copy_", "__getitem__"):
            on_card = self._holds(tensors[-1] if name == "to" else args[0])
        args, kwargs = tree_map(_without_cuda, (args, kwargs))
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and on_card != self._holds(args[0]):
            result = result.clone()
            self.uploaded += result.nbytes * on_card
        if on_card:
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    self._allocate(leaf.untyped_storage())
        return result

    def _holds(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._storages

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._storages:
            if self.used + storage.nbytes() > self.size:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
            self._storages[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._storages.pop, id(storage))
            self.peak = max(self.peak, self.used)


def _device_of(value: object) -> torch.device | None:
    if isinstance(value, str) and value in ("cpu", "cuda", "cuda:0"):
        return torch.device(value)
    return value if isinstance(value, torch.device) else None


def _without_cuda(value: object) -> object:
    device = _device_of(value)
    return _CPU if device is not None and device.type == "cuda" else value
