"""The kernels for the steps between products. Each step of a range is a row."""

import math
import operator
from collections.abc import Callable

from .code import F32, Code, Value, vector
from .layout import WORD, Arithmetic, CombineJob, GateJob, NormJob, RopeJob
from .vectors import folded, power_of_two

_GELU_FACTOR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # of its tanh form
_OPERATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "copy": lambda left, _: left,
    "multiply": operator.mul,
}


def write_norm(code: Code, arithmetic: Arithmetic, epsilon: float) -> None:
    job, floats = code.job(NormJob), vector(F32, arithmetic.lanes)
    row_bytes, step = job.columns * WORD, arithmetic.lanes * WORD
    with code.loop(code.begin * row_bytes, code.end * row_bytes, row_bytes) as row:
        squares = [code.value(0, floats)]
        with code.loop(0, row_bytes, step, squares) as at:
            values = (job.source + row + at).load(floats)
            squares[0] += values * values
        mean = folded(squares[0], operator.add) / job.columns.cast("sitofp", F32)
        scale = code.value(code.value(1, F32) / code.square_root(mean + epsilon), floats)
        with code.loop(0, row_bytes, step) as at:
            values = (job.source + row + at).load(floats)
            (job.out + row + at).store(values * scale * (job.weight + at).load(floats))


def write_rope(code: Code, arithmetic: Arithmetic) -> None:
    job, floats = code.job(RopeJob), vector(F32, arithmetic.lanes)
    half = job.size * WORD // 2
    with (
        code.loop(code.begin, code.end) as row,
        code.loop(0, job.heads) as head,
        code.loop(0, half, arithmetic.lanes * WORD) as at,
    ):
        source = job.source + (row * job.heads + head) * job.size * WORD + at
        out = job.out + (row * job.row_stride + head * job.head_stride) * WORD + at
        low, high = source.load(floats), (source + half).load(floats)
        cos = (job.cos + row * job.size * WORD + at).load(floats)
        sin = (job.sin + row * half + at).load(floats)
        out.store(low * cos - high * sin)
        (out + half).store(high * cos + low * sin)


def write_gate(code: Code, arithmetic: Arithmetic, activation: str) -> None:
    """Both activations are x times a sigmoid: of x for SiLU, and of a cubic for GELU."""
    job, floats = code.job(GateJob), vector(F32, arithmetic.lanes)
    row_bytes = job.columns * WORD
    with code.loop(code.begin * row_bytes, code.end * row_bytes, arithmetic.lanes * WORD) as at:
        x = (job.gates + at).load(floats)
        inner = x if activation == "silu" else (x + x * x * x * _GELU_CUBIC) * _GELU_FACTOR
        (job.gates + at).store(x * _sigmoid(inner) * (job.values + at).load(floats))


def write_combine(code: Code, arithmetic: Arithmetic, operation: str) -> None:
    job, combine = code.job(CombineJob), _OPERATIONS[operation]
    whole = job.columns - job.columns % arithmetic.lanes
    with code.loop(code.begin, code.end) as step:
        plane, row = step // job.rows, step % job.rows
        out = job.out + (plane * job.out_plane + row * job.out_row) * WORD
        left = job.left + (plane * job.left_plane + row * job.left_row) * WORD
        right = job.right + (plane * job.right_plane + row * job.right_row) * WORD
        for start, stop, lanes in (
            (code.value(0), whole, arithmetic.lanes),
            (whole, job.columns, 1),
        ):
            with code.when(start.below(stop)), code.loop(start, stop, lanes) as column:
                sides = ((each + column * WORD).load(vector(F32, lanes)) for each in (left, right))
                (out + column * WORD).store(combine(*sides))


def _sigmoid(x: Value) -> Value:
    """From exp(-|x|), which cannot overflow."""
    is_negative = x.below(0)
    small = power_of_two(is_negative.choose(x, x * -1) * math.log2(math.e))
    return is_negative.choose(small, 1) / (small + 1)
