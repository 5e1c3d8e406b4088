"""The kernels for the steps between matmuls. Each step of a range is a row."""

import math
import operator

from .code import F32, Code, Value, vector
from .layout import WORD, Arithmetic, GateJob, NormJob, RopeJob
from .vectors import folded, power_of_two

_GELU_FACTOR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # of its tanh form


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
        rotation = job.rotations + row * job.size * (2 * WORD) + at
        cos, sin = rotation.load(floats), (rotation + half).load(floats)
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


def _sigmoid(x: Value) -> Value:
    """From exp(-|x|), which cannot overflow."""
    is_negative = x.below(0)
    small = power_of_two(is_negative.choose(x, x * -1) * math.log2(math.e))
    return is_negative.choose(small, 1) / (small + 1)
