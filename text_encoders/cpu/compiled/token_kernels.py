"""The kernels that get tokens ready for a matmul."""

import operator
import struct

import torch

from .code import F32, I8, I32, Code, Value, vector
from .layout import (
    INT8_OFFSET,
    QUAD,
    ROTATION_GROUP,
    WORD,
    Arithmetic,
    PackJob,
    QuadsJob,
    QuantizeJob,
    RotateJob,
    RoundJob,
)
from .measure_kernel import store_step
from .stored_rows import StoredRows
from .vectors import bf16_pairs, folded, rounded, swapped, transposed

[_NEARLY_ZERO] = struct.unpack("I", struct.pack("f", 1e-30))  # spares a row of zeros a division


def write_pack(code: Code, arithmetic: Arithmetic) -> None:
    """Each step of the range is a vector's worth of words, of all tokens."""
    job, lanes, panel = code.job(PackJob), arithmetic.lanes, arithmetic.panel_tokens
    words = job.columns // arithmetic.per_word
    with code.loop(0, job.padded_tokens, lanes) as token:
        first = token - token % panel
        width = (job.padded_tokens - first).at_most(panel)
        target = job.packed + (first * words + token % panel) * WORD
        # The padding repeats the last token.
        rows = [(token + lane).at_most(job.tokens - 1) * words for lane in range(lanes)]
        with code.loop(code.begin * lanes, code.end * lanes, lanes) as word:
            square = [_words(job.source, row + word, arithmetic) for row in rows]
            for offset, column in enumerate(transposed(square)):
                (target + (word + offset) * width * WORD).store(column)


def write_quads(code: Code, arithmetic: Arithmetic) -> None:
    """The same for the vector kernel."""
    job, lanes = code.job(QuadsJob), arithmetic.lanes
    with (
        code.loop(code.begin * lanes, code.end * lanes, lanes) as word,
        code.loop(0, job.tokens) as token,
    ):
        words = _words(job.source, token * job.columns // arithmetic.per_word + word, arithmetic)
        for at in range(0, lanes, QUAD):
            target = job.quads + (job.tokens * (word + at) + token * QUAD) * WORD
            target.store(words.shuffle(words, range(at, at + QUAD)))


def write_rotate(code: Code, arithmetic: Arithmetic, rotation: int) -> None:
    """As `weights/rotation.py` does, but in a fixed order. Each step of the range is a token."""
    job, lanes = code.job(RotateJob), arithmetic.lanes
    size = max(rotation, lanes)
    with code.loop(code.begin * job.columns, code.end * job.columns, size) as group:
        places = [(group + at) * WORD for at in range(0, size, lanes)]
        runs = _convrot([(job.source + at).load(vector(F32, lanes)) for at in places], rotation)
        for at, run in zip(places, runs, strict=True):
            (job.out + at).store(run * rotation**-0.5)


def write_round(code: Code, arithmetic: Arithmetic) -> None:
    """To int16, as the weights are. Each step of the range is a token."""
    job = code.job(RoundJob)
    rows = StoredRows(job, arithmetic, "float32")
    with code.loop(code.begin, code.end) as token:
        store_step(job, rows, token)
        levels = job.levels + token * job.columns * arithmetic.dtype.itemsize
        rows.widen(token, code.value(0), job.columns, levels)


def write_quantize(code: Code, arithmetic: Arithmetic, rotation: int) -> None:
    """Rotate and round as `int8.py` does. Each step of the range is a token.

    Without VNNI, two neighbours times unsigned weights of up to 255 are added in 16 bits. The step
    is then chosen so that their sum too is within 127, or 128 once rounded, which cannot saturate.
    That costs half a bit, where the usual 7-bit levels would cost a whole one.
    """
    job, lanes, size = code.job(QuantizeJob), arithmetic.lanes, rotation or ROTATION_GROUP
    floats, words = vector(F32, lanes), vector(I32, lanes)
    with code.loop(code.begin, code.end) as token:
        first = token * job.columns
        stop, places = first + job.columns, range(0, size, lanes)

        def rotated(group: Value) -> list[Value]:
            runs = [(job.source + (group + at) * WORD).load(floats) for at in places]
            return _convrot(runs, rotation) if rotation else _hadamard(runs)

        # Compared as integers, NaN is the largest of all, and so reaches the result.
        largest = [code.value(_NEARLY_ZERO, words)]
        with code.loop(first, stop, size, largest) as group:
            for run in rotated(group):
                for each in (run, run + swapped(run, 1)) if arithmetic.adds_pairs else (run,):
                    largest[0] = largest[0].at_least(each.cast("bitcast", I32) & 0x7FFFFFFF)
        step = folded(largest[0], Value.at_least).cast("bitcast", F32) / 127
        (job.scales + token * WORD).store(step * size**-0.5)

        total, inverse = [code.value(0, words)], code.value(1, F32) / step
        with code.loop(first, stop, size, total) as group:
            for at, run in zip(places, rotated(group), strict=True):
                levels = rounded(run * inverse)
                (job.levels + group + at).store(levels.cast("trunc", I8))
                total[0] += levels
        (job.starts + token * WORD).store(folded(total[0], operator.add) * -INT8_OFFSET)


def _words(source: Value, first: Value, arithmetic: Arithmetic) -> Value:
    """A vector of words, from the `first` on. Each of bf16's is made of two in the source."""
    floats = vector(F32, arithmetic.lanes)
    if arithmetic.dtype != torch.bfloat16:
        return (source + first * WORD).load(floats)
    runs = [(source + (first * 2 + at) * WORD).load(floats) for at in (0, arithmetic.lanes)]
    return bf16_pairs(runs)[0]


def _convrot(runs: list[Value], size: int) -> list[Value]:
    """ComfyUI's matrix, unscaled. Of each four, a number gets the sum less twice its opposite."""
    lanes = runs[0].type.count

    def partners(runs: list[Value], distance: int) -> list[Value]:
        if distance < lanes:
            return [swapped(run, distance) for run in runs]
        return [runs[at ^ distance // lanes] for at in range(len(runs))]

    for distance in (1 << bit for bit in range(0, size.bit_length() - 1, 2)):
        pairs = list(zip(runs, partners(runs, distance), strict=True))
        differences = partners([run - near for run, near in pairs], 2 * distance)
        runs = [run + near + far for (run, near), far in zip(pairs, differences, strict=True)]
    return runs


def _hadamard(runs: list[Value]) -> list[Value]:
    """Sylvester's matrix, unscaled, as sums and differences at doubling distances."""
    code, lanes = runs[0].code, runs[0].type.count
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        signs = code.constant([-1 if at & distance else 1 for at in range(lanes)], runs[0].type)
        runs = [swapped(run, distance) + run * signs for run in runs]
    for distance in (1 << bit for bit in range(len(runs).bit_length() - 1)):
        runs = [
            runs[at ^ distance] - run if at & distance else runs[at ^ distance] + run
            for at, run in enumerate(runs)
        ]
    return runs
