"""How bytes reach a GPU. An uploader lasts for one call."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# cuBLAS chooses kernels by alignment, so a streamed weight must be aligned as a held one is.
_ALIGNMENT = 512
_STAGE_BYTES = 32 << 20  # large enough for the bus's full rate. There are two

OnRead = Callable[[Tensor], object]  # is told of each tensor, to read ahead of it


class Uploader:
    """Plain, blocking copies, which every kind of device has."""

    description = "plain copies"
    on_read: OnRead = id

    def send(self, tensor: Tensor, gpu: torch.device) -> Tensor:
        """A copy that is the caller's own, for use on the current stream."""
        self.on_read(tensor)
        return tensor.to(gpu)

    @contextlib.contextmanager
    def lend(self, tensors: Sequence[Tensor], gpu: torch.device) -> Iterator[list[Tensor]]:
        """Copies for the kernels that are launched meanwhile. Loans must not overlap."""
        yield [self.send(tensor, gpu) for tensor in tensors]


@dataclass
class _Buffer:
    """Memory that is written again and again, and the events that end its last use."""

    bytes: Tensor
    last_use: list[Any] = field(default_factory=list)


class PinnedUploader(Uploader):
    """For CUDA: the CPU fills one pinned stage while the other crosses the bus.

    Loans take turns in two buffers on the card, and arrive on a stream of their own. Launching a
    block's kernels returns at once, so the next block is on its way while they run.
    """

    description = "pinned memory and a copy stream"

    def __init__(self) -> None:
        self._stages: deque[_Buffer] = deque()  # the first is being filled
        self._filled = 0
        self._readers: set[Any] = set()  # the streams that copy from the first stage
        self._buffers: deque[_Buffer] = deque()  # the first was lent longest ago
        self._stream: Any = None

    def send(self, tensor: Tensor, gpu: torch.device) -> Tensor:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=gpu)
        self._copy(tensor, copy)
        return copy

    @contextlib.contextmanager
    def lend(self, tensors: Sequence[Tensor], gpu: torch.device) -> Iterator[list[Tensor]]:
        if not tensors:  # as for each block of a resident encoder
            yield []
            return
        kernels = torch.cuda.current_stream(gpu)
        self._stream = self._stream or torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
        *starts, size = itertools.accumulate((aligned(t.nbytes) for t in tensors), initial=0)
        buffer = self._next_buffer(size, gpu)
        copies = [
            typed(buffer.bytes[at:], tensor) for at, tensor in zip(starts, tensors, strict=True)
        ]
        self._stream.wait_event(*buffer.last_use)
        try:
            with torch.cuda.stream(self._stream):
                for tensor, copy in zip(tensors, copies, strict=True):
                    self._copy(tensor, copy)
        finally:  # after an error too, since the buffer then goes back to torch's allocator
            kernels.wait_stream(self._stream)
        try:
            yield copies
        finally:
            buffer.last_use = [kernels.record_event()]

    def _next_buffer(self, size: int, gpu: torch.device) -> _Buffer:
        buffer = self._buffers.popleft() if len(self._buffers) == 2 else None
        if buffer is None or len(buffer.bytes) < size:
            del buffer  # before its successor is made
            memory = torch.empty(size, dtype=torch.uint8, device=gpu)
            # The allocator hands out memory that kernels already launched may still be using.
            buffer = _Buffer(memory, [torch.cuda.current_stream(gpu).record_event()])
        self._buffers.append(buffer)
        return buffer

    def _copy(self, source: Tensor, target: Tensor) -> None:
        """Through the stages, on the current stream."""
        self.on_read(source)
        source, target = source.reshape(-1), target.view(-1)
        if source.itemsize == 1:  # torch copies fp8 a number at a time
            source, target = source.view(torch.uint8), target.view(torch.uint8)
        done = 0
        while done < len(source):
            if not self._stages or self._filled == _STAGE_BYTES:
                self._change_stage()
            piece = source[done : done + (_STAGE_BYTES - self._filled) // source.itemsize]
            staged = typed(self._stages[0].bytes[self._filled :], piece).copy_(piece)
            target[done : done + len(piece)].copy_(staged, non_blocking=True)
            self._readers.add(torch.cuda.current_stream(target.device))
            self._filled += aligned(piece.nbytes)
            done += len(piece)

    def _change_stage(self) -> None:
        if self._stages:
            self._stages[0].last_use = [stream.record_event() for stream in self._readers]
        if len(self._stages) < 2:
            memory = torch.empty(_STAGE_BYTES, dtype=torch.uint8, pin_memory=True)
            self._stages.appendleft(_Buffer(memory))
        else:
            self._stages.rotate()
        for event in self._stages[0].last_use:
            event.synchronize()
        self._filled, self._readers = 0, set()


def typed(memory: Tensor, like: Tensor) -> Tensor:
    """The first bytes of `memory`, with the type and shape of `like`."""
    return memory[: like.nbytes].view(like.dtype).view(like.shape)


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
