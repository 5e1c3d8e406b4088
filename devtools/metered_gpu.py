"""A real card with the simulated one's counters and size, so that the same tests run on either."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .fake_gpu import FakeGpu, forgetting, stand_in_among


def best_card(size: int) -> FakeGpu:
    return MeteredGpu(size) if torch.cuda.is_available() else FakeGpu(size)


class MeteredGpu(FakeGpu):
    """Every call goes to the real card, with its own kernels and streams."""

    _is_counting = True

    @contextlib.contextmanager
    def installed(self) -> Iterator[FakeGpu]:
        self.chip.name = torch.cuda.get_device_name()
        meters = mock.patch.multiple(torch.cuda, **self.meters())  # type: ignore[call-overload]
        with forgetting(), meters, self:
            yield self

    def synchronize(self, device: Any = None) -> None:
        torch.cuda.synchronize(device)

    def address_range(self, size: int, device: torch.device) -> Tensor:
        with mock.patch.object(self, "_is_counting", False):
            tensor = torch.empty(size, dtype=torch.uint8, device=device)
        self.address_ranges[id(tensor)] = tensor
        return tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (stand_in := stand_in_among(types)) is not None:
            with self:
                return stand_in.__torch_function__(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            self._pin(result)
        if name in ("to", "cpu", "copy_"):
            source = args[name == "copy_"]
            is_pinned = source.untyped_storage().data_ptr() in self.pinned
            if source.is_cuda != result.is_cuda:
                self.uploaded += result.nbytes * result.is_cuda
                self.blocking_copies += not (is_pinned and kwargs.get("non_blocking"))
        for made in tree_leaves(result):
            if isinstance(made, Tensor) and made.is_cuda and not self._place(made):
                storage = made.untyped_storage()
                self._list(storage, made.device, storage.nbytes() * self._is_counting)
        return result
