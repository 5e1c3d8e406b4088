"""A real ComfyUI on the simulated card, with dynamic VRAM on or off.

Only the part of comfy-aimdo that talks to the driver is stood in for, by the rules that its README
gives. ComfyUI's patchers, pins, streams and prefetch queue all run as they are.
"""

import contextlib
import importlib
import itertools
import math
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from .fake_gpu import FakeGpu

_Allocation = tuple[Any, int, int]  # its owner, offset and size


class Driver:
    def __init__(self, card: FakeGpu, page: int) -> None:
        self.card, self.page = card, page
        self.headroom = 8 * page  # 256 MiB, with the real driver's pages
        self.serials = itertools.count(1)
        self.order: list[weakref.ref[Pages]] = []  # lowest priority first

    @property
    def models(self) -> list["Pages"]:
        return [model for reference in self.order if (model := reference())]

    def lacks(self, size: int) -> bool:
        return self.card.used + size + self.headroom > self.card.size

    def make_room(self, size: int) -> None:
        for model in self.models:
            while self.lacks(size) and model.watermark:
                model.lower()


class Pages:
    """`ModelVBAR`: a model's addresses. Those below its watermark are backed on demand."""

    def __init__(self, driver: Driver, size: int, index: int) -> None:
        self._driver, self._device = driver, torch.device("cuda", index)
        self._count = math.ceil(min(size, driver.card.size) / driver.page)
        self._end = self.watermark = 0
        self._backed: dict[int, int] = {}  # each page's serial number
        self._tensors: dict[tuple[int, int], Tensor] = {}
        self.locks: Counter[int] = Counter()
        self.prioritize()

    def prioritize(self) -> None:
        self.deprioritize()
        self._driver.order.append(self._driver.order.pop(0))
        self.watermark = self._count

    def deprioritize(self) -> None:
        others = (model for model in self._driver.models if model is not self)
        self._driver.order = [weakref.ref(model) for model in (self, *others)]

    def alloc(self, size: int) -> _Allocation:
        self._end += size
        return self, self._end - size, size

    def tensor(self, offset: int, size: int) -> Tensor:
        if (key := (offset, size)) not in self._tensors:
            self._tensors[key] = self._driver.card.address_range(size, self._device)
        return self._tensors[key]

    def fault(self, offset: int, size: int) -> Any:
        driver, pages = self._driver, self._pages(offset, size)
        driver.make_room(0)
        # Lower addresses come first, so there must be room for all of those too.
        absent = sum(page not in self._backed for page in range(pages.stop))
        if any(page not in self._backed for page in pages):
            for model in driver.models:
                while driver.lacks(absent * driver.page) and model.watermark:
                    if pages.stop > self.watermark:
                        return None
                    model.lower()
        if pages.stop > self.watermark:
            return None
        for page in pages:
            if page not in self._backed:
                driver.card.take(driver.page)
                self._backed[page] = next(driver.serials)
        self.locks.update(pages)
        return array("I", [self._backed[page] for page in pages])

    def unpin(self, offset: int, size: int) -> None:
        self.locks -= Counter(pages := self._pages(offset, size))
        for page in pages:
            if page >= self.watermark:
                self._drop(page)

    def lower(self) -> None:
        self.watermark -= 1
        self._drop(self.watermark)

    def loaded_size(self) -> int:
        return len(self._backed) * self._driver.page

    def free_memory(self, size: float) -> int:
        before = self.loaded_size()
        while self.watermark and before - self.loaded_size() < size:
            self.lower()
        return before - self.loaded_size()

    def __del__(self) -> None:
        self._driver.card.take(-self.loaded_size())

    def _pages(self, offset: int, size: int) -> range:
        return range(offset // self._driver.page, math.ceil((offset + size) / self._driver.page))

    def _drop(self, page: int) -> None:
        if page in self._backed and not self.locks[page]:
            card = self._driver.card
            card.synchronize(self._device)
            del self._backed[page]
            card.take(-self._driver.page)
            for (offset, size), tensor in () if card.hollow else self._tensors.items():
                if page in self._pages(offset, size):
                    with torch._C.DisableTorchFunction():
                        tensor.fill_(0xFF)


class _VramBuffer:
    def __init__(self, card: FakeGpu, most: int, index: int) -> None:
        self._card, self._size = card, 0
        # Untouched memory costs nothing, but a system may refuse 16 GB of it.
        self._bytes = card.address_range(
            most if card.hollow else 1 << 28, torch.device("cuda", index)
        )

    def size(self) -> int:
        return self._size

    def get(self, size: int, offset: int = 0) -> _Allocation:
        try:
            self._card.take(max(0, offset + size - self._size))
        except torch.cuda.OutOfMemoryError:
            raise RuntimeError(f"VRAM grow failed: {offset + size} bytes") from None
        self._size = max(self._size, offset + size)
        return self, offset, size

    def tensor(self, offset: int, size: int) -> Tensor:
        return self._bytes[offset : offset + size]

    def __del__(self) -> None:
        self._card.take(-self._size)


class _HostBuffer:
    """Each extension is a tensor of its own, which is all that ComfyUI ever slices out."""

    def __init__(self, card: FakeGpu, *_: int) -> None:
        self._card, self.size = card, 0
        self._chunks: dict[int, Tensor] = {}

    def extend(self, size: int, register: bool) -> None:
        self._chunks[self.size] = torch.empty(size, dtype=torch.uint8)
        self.size += size

    def truncate(self, size: int, do_unregister: bool) -> None:
        self._card.synchronize()
        self._card.pinned.pop(self._chunks.pop(size).data_ptr(), None)
        self.size = size

    def get_raw_address(self) -> int:
        return 0  # so that an offset is an address

    def read_file_slice(
        self, file: Path, start: int, size: int, *, offset: int, device_ptr: int, **named: Any
    ) -> None:
        target = _at(self._chunks.values(), offset, size) if not self._card.hollow else None
        _read(self._card, file, start, size, target, device_ptr, named["device"] is not None)

    def __getitem__(self, part: slice) -> Tensor:
        return self._chunks[part.start]


def _read(
    card: FakeGpu, file: Path, start: int, size: int, pin: Tensor | None, address: int, sends: bool
) -> None:
    """comfy-aimdo's file reader: into pinned memory if there is any, and on to the card."""
    card.read_by_threads += size
    if card.hollow:
        card.uploaded += size * sends
        return
    values = torch.from_numpy(np.fromfile(file, np.uint8, size, offset=start))
    values = values if pin is None else pin.copy_(values)
    if sends:
        _at(card.address_ranges.values(), address, size).copy_(values, non_blocking=True)


def _at(memories: Iterable[Tensor], address: int, size: int) -> Tensor:
    [memory] = (each for each in memories if 0 <= address - each.data_ptr() < len(each))
    return memory[address - memory.data_ptr() :][:size]


class _File:
    """`ModelMMAP`"""

    def __init__(self, path: str) -> None:
        self.get_file_handle = partial(Path, path)


@contextlib.contextmanager
def comfyui_on(card: FakeGpu, dynamic: bool, page: int = 32 << 20) -> Iterator[Driver]:
    """Sets up what ComfyUI does when it starts on an NVIDIA card. It must have been imported."""
    import comfy.model_management as management

    driver = Driver(card, page)
    settings = {
        "cpu_state": management.CPUState.GPU,
        "vram_state": management.VRAMState.NORMAL_VRAM,
        "ENABLE_PYTORCH_ATTENTION": True,
        "NUM_STREAMS": 2,
        **{name: {} for name in ("STREAMS", "stream_counters", "STREAM_CAST_BUFFERS")},
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(card.installed())
        stack.enter_context(mock.patch.multiple(management, **settings))
        for name, value in _with_dynamic_vram(driver).items() if dynamic else ():
            stack.enter_context(mock.patch(name, value))
        card.before_allocating = driver.make_room
        try:
            yield driver
        finally:
            finish_node()
            for index in range(1, torch.cuda.device_count()):
                management.free_memory(1e30, torch.device("cuda", index))
            management.unload_all_models()


def finish_node() -> None:
    """What ComfyUI's executor does after each node."""
    import comfy.memory_management
    import comfy.model_management

    if comfy.memory_management.aimdo_enabled:
        comfy.model_management.reset_cast_buffers()
        importlib.import_module("comfy.model_prefetch").cleanup_prefetch_queues()


def _with_dynamic_vram(driver: Driver) -> dict[str, object]:
    import comfy.model_patcher

    card = driver.card

    def register(address: int, size: int, flags: int) -> int:
        card.pin(address, size)
        return 0

    def unregister(address: int) -> int:
        card.synchronize()
        del card.pinned[address]
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)
    return {
        "comfy.memory_management.aimdo_enabled": True,
        "comfy.model_patcher.CoreModelPatcher": comfy.model_patcher.ModelPatcherDynamic,
        "comfy.model_management.MAX_PINNED_MEMORY": 12 << 30,  # Windows allows this of 32 GB
        "comfy.model_management.TOTAL_PINNED_MEMORY": 0,
        "comfy.utils.load_safetensors": lambda path: (safetensors.torch.load_file(path), {}),
        "torch.cuda.cudart": lambda: runtime,
        "comfy_aimdo.model_vbar.ModelVBAR": partial(Pages, driver),
        "comfy_aimdo.vram_buffer.VRAMBuffer": partial(_VramBuffer, card),
        "comfy_aimdo.host_buffer.HostBuffer": partial(_HostBuffer, card),
        "comfy_aimdo.host_buffer.read_file_to_device": lambda file, start, size, _, to, *a, **k: (
            _read(card, file, start, size, None, to, sends=True)
        ),
        "comfy_aimdo.model_mmap.ModelMMAP": _File,
        "comfy_aimdo.torch.hostbuf_to_tensor": lambda buffer: buffer,
        "comfy_aimdo.torch.aimdo_to_tensor": lambda where, _: where[0].tensor(*where[1:]),
    }
