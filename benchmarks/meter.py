"""Counts what some work asks of a hollow simulated card, and times the CPU's real share of it."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..devtools import fake_kitchen
from ..devtools.fake_driver import Driver, Pages
from ..devtools.fake_gpu import FakeGpu

_ALLOCATIONS = ("empty", "empty_like", "new_empty")
_OVERWRITE = ("copy_", "zero_", "fill_")
_LOOK_UPS = ("embedding", "index", "index_select")


class Kernel(NamedTuple):
    """One aten call on the card that is not a view. An allocation counts too."""

    traffic: int  # bytes of VRAM that it reads and writes
    flops: int = 0  # of matmuls and attention alone
    dtype: torch.dtype = torch.float32  # of those


@dataclass
class Counts:
    launched: collections.Counter[Kernel] = field(default_factory=collections.Counter)
    uploaded: int = 0
    downloaded: int = 0
    blocking_copies: int = 0
    vram: int = 0  # the peak
    pinned: int = 0  # the peak so far
    # The calling thread's time, without the simulation's: between two launches while the card
    # still has work, and while it has none: at the start, after a blocking copy and at the end.
    launching_seconds: float = 0
    other_seconds: float = 0

    @property
    def kernels(self) -> int:
        return self.launched.total()

    @property
    def bus(self) -> int:
        return self.uploaded + self.downloaded

    @property
    def traffic(self) -> int:
        return sum(kernel.traffic * count for kernel, count in self.launched.items())

    def flops(self, is_fp32: bool) -> int:
        kernels = self.launched.items()
        return sum(k.flops * n for k, n in kernels if (k.dtype == torch.float32) == is_fp32)


@contextlib.contextmanager
def metering(card: FakeGpu) -> Iterator[Counts]:
    """What it yields is filled in at the end."""
    card.uploaded = card.downloaded = card.blocking_copies = 0
    card.peak, meter = card.used, _Meter(card)
    simulating: list[tuple[Any, str]] = [(FakeGpu, "__torch_function__"), (FakeGpu, "free")]
    simulating.append((Driver, "make_room"))
    # ComfyUI reaches comfy-kitchen through a torch call, which is not timed. So neither is ours.
    simulating.append((fake_kitchen, "enter"))
    simulating += [(Pages, name) for name in ("fault", "unpin", "free_memory")]
    with contextlib.ExitStack() as stack:
        for owner, name in simulating:
            stack.enter_context(mock.patch.object(owner, name, meter.untimed(getattr(owner, name))))
        stack.enter_context(meter)
        meter.calibrate()
        yield (counts := meter.counts)
        meter.end_stretch(is_last=True)
    counts.uploaded, counts.downloaded = card.uploaded, card.downloaded
    counts.blocking_copies = card.blocking_copies
    counts.vram, counts.pinned = card.peak, card.peak_pinned


class _Meter(TorchDispatchMode):
    def __init__(self, card: FakeGpu) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts, self._depth, self._toll = Counts(), 0, 0.0
        self._stretch, self._since = 0.0, time.thread_time()
        self._card, self._waits = card, -1

    def calibrate(self, calls: int = 2000) -> None:
        """Finds what it costs torch to enter the simulation and return."""
        tensor = torch.empty(0)
        self.end_stretch()
        for _ in range(calls):
            tensor.dim()
        self._toll, self._stretch, self.counts = self._stretch / calls, 0, Counts()
        self._since, self._waits = time.thread_time(), -1

    def end_stretch(self, is_last: bool = False) -> None:
        if not self._depth:
            self._stretch += time.thread_time() - self._since
            self._since = time.thread_time()
        waits, self._waits = self._waits, self._card.blocking_copies
        if waits == self._waits and not is_last:
            self.counts.launching_seconds += self._stretch
        else:
            self.counts.other_seconds += self._stretch
        self._stretch = 0

    def untimed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            if not self._depth:
                self._stretch += time.thread_time() - self._since - self._toll
            self._depth += 1
            try:
                return function(*given, **named)
            finally:
                self._depth -= 1
                self._since = time.thread_time()

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _on_card((args, kwargs))
        # The modes below this one are the simulation's, and would be timed with the CPU's work.
        with contextlib.nullcontext() if given else _disable_current_modes():
            started = time.thread_time()
            result = func(*args, **(kwargs or {}))
            seconds = time.thread_time() - started
        made = _on_card(result)
        if not made and not given and self._depth:  # real work, which the simulation passed on
            self._stretch += seconds
        is_new = any(key not in given for key in made)
        if is_new or (made and func._schema.is_mutable):
            name, inputs = func._opname, _on_card((args, {**(kwargs or {}), "out": None}))
            self.counts.launched[_kernel(name, args, [*inputs.values()], [*made.values()])] += 1
            self.end_stretch()
        return result


def _on_card(tree: object) -> dict[int, Tensor]:
    tensors = (each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.is_meta)
    return {id(each.untyped_storage()): each for each in tensors}


def _kernel(name: str, args: Any, read: list[Tensor], written: list[Tensor]) -> Kernel:
    if name in _ALLOCATIONS:
        return Kernel(0)
    out, read = written[0], read[name in _OVERWRITE or name in _LOOK_UPS :]
    traffic = sum(map(_bytes_of, [*read, *written]))
    if name in ("mm", "bmm", "matmul", "linear", "addmm"):
        return Kernel(traffic, 2 * out.numel() * args[name == "addmm"].shape[-1], out.dtype)
    if name in ("conv2d", "conv3d"):
        return Kernel(traffic, 2 * out.numel() * math.prod(args[1].shape[1:]), out.dtype)
    if name.endswith(("_attention", "_attention_forward")):  # as if no key were masked
        keys = args[1].shape[1 if name.endswith("forward") else -2]
        return Kernel(traffic, 4 * out.numel() * keys, out.dtype)
    return Kernel(traffic)


def _bytes_of(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    lengths = (length for length, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(lengths) * tensor.itemsize
