"""Gets the two sides of a matmul ready. The caller has checked their sizes."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from ... import buffers
from .. import hardware
from .launch import launch
from .layout import (
    WORKER_BYTES,
    Arithmetic,
    MeasureJob,
    PackJob,
    QuadsJob,
    QuantizeJob,
    RotateJob,
    RoundJob,
)


class Tokens:
    """A matmul's input: rotated if the weights are, and in whole numbers if the matmuls are."""

    def __init__(self, x: Tensor, arithmetic: Arithmetic, rotation: int) -> None:
        x, dtype, (count, columns) = x.float().contiguous(), arithmetic.dtype, x.shape
        self._arithmetic, self.count = arithmetic, count
        self.workers = torch.get_num_threads()
        self.scratch = buffers.empty(self.workers, WORKER_BYTES, dtype=torch.uint8)  # for matmuls
        self.padded = self.in_panels = count + -count % arithmetic.lanes
        # For each padded token, the word from which its sums begin, and their fp32 factor.
        self.starts, self.scales = _filled(self.padded, 0), _filled(self.padded, 1)
        if rotation and dtype != torch.int8:
            source, x = x, buffers.like(x)
            launch("rotate", arithmetic, count, RotateJob(source, x, columns), rotation)
        self.values = x
        if dtype.is_floating_point:
            return
        self.values = buffers.empty(count, columns, dtype=dtype)
        self.scales = buffers.like(self.scales)
        if dtype == torch.int8:
            self.starts = buffers.like(self.starts)
            job = QuantizeJob(x, self.values, self.scales, self.starts, columns)
            launch("quantize", arithmetic, count, job, rotation)
        else:
            rounding = RoundJob(x, 0, 0, self.scales, columns, self.values)
            launch("round", arithmetic, count, rounding)
        # Those of a last vector that is at most half full are quicker one by one.
        if 2 * (left := count % arithmetic.lanes) <= arithmetic.lanes:
            self.in_panels = count - left

    @functools.cached_property
    def panels(self) -> Tensor | int:
        """As the matmul kernel reads them."""
        return pack(self.values, self.in_panels, self._arithmetic) if self.in_panels else 0

    @functools.cached_property
    def quads(self) -> Tensor:
        """As the vector kernel reads them."""
        (count, columns), arithmetic = self.values.shape, self._arithmetic
        quads = buffers.empty(count, columns, dtype=arithmetic.dtype)
        steps = columns // arithmetic.per_word // arithmetic.lanes
        launch("quads", arithmetic, steps, QuadsJob(self.values, quads, count, columns))
        return quads


_Forms = dict[tuple[Arithmetic, int], Tokens]
_shared: ContextVar[tuple[Tensor | None, _Forms]] = ContextVar("shared input", default=(None, {}))


@contextlib.contextmanager
def sharing(x: Tensor) -> Iterator[None]:
    """Meanwhile `x` must not change, and its matmuls round and pack it once for them all."""
    token = _shared.set((x, {}))
    try:
        yield
    finally:
        _shared.reset(token)


def tokens_of(x: Tensor, arithmetic: Arithmetic, rotation: int) -> Tokens:
    shared, forms = _shared.get()
    if x is not shared:
        return Tokens(x, arithmetic, rotation)
    if (tokens := forms.get((arithmetic, rotation))) is None:
        tokens = forms[arithmetic, rotation] = Tokens(x, arithmetic, rotation)
    return tokens


@functools.lru_cache(maxsize=128)
def _filled(count: int, number: float) -> Tensor:
    """fp32 [count], which is shared: do not write."""
    return torch.full((count,), number, dtype=torch.float32, device=buffers.CPU)


def pack(x: Tensor, padded_tokens: int, arithmetic: Arithmetic) -> Tensor:
    """Contiguous fp32 or integers [tokens, columns], laid out as the kernels read it."""
    tokens, columns = x.shape
    packed = buffers.empty(padded_tokens, columns, dtype=arithmetic.dtype)
    steps = columns // arithmetic.per_word // arithmetic.lanes
    launch("pack", arithmetic, steps, PackJob(x, packed, tokens, padded_tokens, columns))
    return packed


def int16_steps(
    data: Tensor, columns: int, element: str, scales: dict[str, Tensor | int]
) -> Tensor:
    """fp32 [rows]: what one level of each row stands for."""
    steps = torch.empty(len(data), dtype=torch.float32, device=buffers.CPU)
    job = MeasureJob(weights=data, row_steps=steps, columns=columns, **scales)
    arithmetic = Arithmetic(torch.int16, hardware.vector_lanes())
    launch("measure", arithmetic, len(data), job, element)
    return steps
