"""Before a GPU's first result is used, it runs a tiny block step by step beside the CPU.

Each kind of step is tried once in a process. One that fails is tried again in plain torch.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.runner import Mask, Runner
from ..weights import StoredTensor
from . import kitchen
from .card import ATTENTION, BIASED_ATTENTION, COPY, HEAD_NORM
from .resident import over, parts_to_send
from .runner import GpuRunner
from .slices import some_rows

_ROWS, _SEEN, _HEADS, _KEY_HEADS, _HEAD_SIZE = 24, 40, 4, 2, 128
_MATRIX_ROWS = 128  # one tile of nvfp4's scales
# bf16 rounds by 0.002 on average, and TF32, which users may turn on for fp32, by 0.0002.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 0.003}


class WrongResult(RuntimeError):
    """As torch's own errors from a GPU are."""


class Step(NamedTuple):
    kind: str
    run: Callable[[Runner], Tensor]
    is_exact: bool = False


def try_out(runner: GpuRunner) -> None:
    """For a runner that is placed. Raises if a step is wrong in plain torch too."""
    card = runner.card
    for step in _steps(runner):
        if (name := f"{step.kind} {runner.dtype} {runner.is_plain}") in card.tried:
            continue
        expected = step.run(Runner())
        if cause := _fault(step, runner, expected):
            runner.give_up(step.kind, card.describe(cause))
            if cause := _fault(step, runner, expected):
                del card.plain[step.kind]
                card.fault = card.describe(f'its step "{step.kind}" failed a check: {cause}')
                raise WrongResult(card.fault)
        card.tried.add(name)


def _fault(step: Step, runner: GpuRunner, expected: Tensor) -> object:
    try:
        found = step.run(runner).cpu()
    except Exception as error:  # another maker's torch, or a later comfy-kitchen, may raise any
        if runner.is_out_of_memory(error):
            raise
        return error
    distance = _distance(found, expected)
    is_right = distance <= (0 if step.is_exact else _TOLERANCES[runner.dtype])
    return None if is_right else f"its result differs from the CPU's by {distance:.2g}"


def _distance(found: Tensor, expected: Tensor) -> float:
    if not expected.isfinite().all():  # the file's fault, which the encode will tell
        return 0
    if found.shape != expected.shape:
        return math.inf
    return float((found.double() - expected).norm() / expected.double().norm().clamp_min(1e-30))


def _steps(runner: GpuRunner) -> Iterator[Step]:
    dtype = runner.dtype
    yield Step(COPY, _copy, is_exact=True)
    yield Step("norm", functools.partial(_norm, torch.float32))
    yield Step(HEAD_NORM, functools.partial(_norm, dtype))
    yield Step("gate", _gate)
    yield Step("rotary step", _rope)
    yield Step(BIASED_ATTENTION, _biased_attention)
    yield Step(ATTENTION, _attention)
    samples = runner.samples
    for stored in {each.data.dtype for each in samples.values() if kitchen.may_serve(each)}:
        yield Step(kitchen.kind_of(stored), functools.partial(_unpack, stored, dtype), True)
    for kind, weight in samples.items():
        yield Step(kind, functools.partial(_multiply, weight))


def _numbers(*shape: int) -> Tensor:
    """Which bf16 holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).bfloat16().float()


def _given(runner: Runner, *shape: int) -> Tensor:
    return runner.upload(_numbers(*shape).to(runner.dtype))


def _copy(runner: Runner) -> Tensor:
    sample = StoredTensor(_numbers(_ROWS, _HEAD_SIZE), (_ROWS, _HEAD_SIZE))
    if not isinstance(runner, GpuRunner):
        return 2 * sample.data
    with runner.borrowing([sample]):
        return runner.fetch(sample).data + runner.upload(sample.data)


def _norm(dtype: torch.dtype, runner: Runner) -> Tensor:
    weight = StoredTensor(_numbers(_HEAD_SIZE).to(dtype), (_HEAD_SIZE,))
    x = _given(runner, _ROWS, _HEADS, _HEAD_SIZE)
    return runner.rms_norm(x if dtype == runner.dtype else x.float(), weight, 1e-6)


def _gate(runner: Runner) -> Tensor:
    gates, values = _given(runner, 2, _ROWS, _HEAD_SIZE)
    return runner.gate(runner.gate(gates, values, "silu"), values, "gelu")


def _rope(runner: Runner) -> Tensor:
    rotations = runner.upload(_numbers(_ROWS, 1, 2, 2, _HEAD_SIZE // 2))
    return runner.rope(_given(runner, _ROWS, _HEADS, _HEAD_SIZE), rotations)


def _attention(runner: Runner) -> Tensor:
    """After a prefix, with shared keys that lie in a larger cache, under each kind of mask."""
    queries = _given(runner, _ROWS, _HEADS, _HEAD_SIZE)
    keys, values = _given(runner, 2, _KEY_HEADS, 2 * _SEEN, _HEAD_SIZE)[:, :, :_SEEN]
    masks = Mask(True), Mask(True, _ROWS // 2), Mask(False)
    out = queries.new_empty(len(masks), *queries.shape)
    for mask, own in zip(masks, out, strict=True):
        runner.attention(queries, keys, values, mask, own)
    return out


def _biased_attention(runner: Runner) -> Tensor:
    queries, keys, values = runner.upload(_numbers(3, 1, _HEADS, _ROWS, _HEAD_SIZE // 2))
    bias = runner.upload(_numbers(1, _HEADS, _ROWS, _ROWS))
    return runner.biased_attention(queries, keys, values, bias)


def _unpack(stored: torch.dtype, dtype: torch.dtype, runner: Runner) -> Tensor:
    """comfy-kitchen must give the bits of plain torch, so that no result depends on it."""
    sample = kitchen.sample(stored)
    near = over(sample, map(runner.upload, parts_to_send(sample)))
    is_used = isinstance(runner, GpuRunner) and runner.uses(kitchen.kind_of(stored))
    tile = kitchen.dequantize(near, None, dtype) if is_used else None
    return near.dequantize(dtype=dtype) if tile is None else tile


def _multiply(weight: StoredTensor, runner: Runner) -> Tensor:
    """By the first rows of one of the model's own matrices."""
    first = some_rows(weight, 0, _MATRIX_ROWS)
    return runner.matmul(runner.upload(_numbers(_ROWS, weight.shape[1])), first)
