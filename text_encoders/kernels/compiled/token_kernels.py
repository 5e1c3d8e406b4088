"""The kernels that get tokens ready for a product."""

import operator
import struct

import torch

from .code import F32, I8, I32, Code, Value, vector
from .layout import INT8_OFFSET, ROTATION_GROUP, WORD, Arithmetic, PackJob, QuantizeJob
from .vectors import bf16_pairs, folded, rounded, swapped, transposed

[_NEARLY_ZERO] = struct.unpack("I", struct.pack("f", 1e-30))  # spares a row of zeros a division


def write_pack(code: Code, arithmetic: Arithmetic) -> None:
    """Each step of the range is a vector's worth of words, of all tokens."""
    job, lanes, panel = code.job(PackJob), arithmetic.lanes, arithmetic.panel_tokens
    words = job.columns // arithmetic.per_word
    parts = 2 if arithmetic.dtype == torch.bfloat16 else 1  # source words in a packed one
    with code.loop(0, job.padded_tokens, lanes) as token:
        first = token - token % panel
        width = (job.padded_tokens - first).at_most(panel)
        target = job.packed + (first * words + token % panel) * WORD
        # The padding repeats the last token.
        rows = [(token + lane).at_most(job.tokens - 1) * words for lane in range(lanes)]
        with code.loop(code.begin * lanes, code.end * lanes, lanes) as word:
            square: list[Value] = []
            for row in rows:
                source = job.source + (row + word) * (parts * WORD)
                runs = [
                    (source + at * lanes * WORD).load(vector(F32, lanes)) for at in range(parts)
                ]
                square += bf16_pairs(runs) if parts == 2 else runs
            for offset, column in enumerate(transposed(square)):
                (target + (word + offset) * width * WORD).store(column)


def write_quantize(code: Code, arithmetic: Arithmetic) -> None:
    """Rotate and round as `int8.py` does. Each step of the range is a token."""
    job, lanes = code.job(QuantizeJob), arithmetic.lanes
    floats, words = vector(F32, lanes), vector(I32, lanes)
    with code.loop(code.begin, code.end) as token:
        first = token * job.columns
        stop, places = first + job.columns, range(0, ROTATION_GROUP, lanes)

        def rotated(group: Value) -> list[Value]:
            return _hadamard([(job.source + (group + at) * WORD).load(floats) for at in places])

        # Compared as integers, NaN is the largest of all, and so reaches the result.
        largest = [code.value(_NEARLY_ZERO, words)]
        with code.loop(first, stop, ROTATION_GROUP, largest) as group:
            for run in rotated(group):
                largest[0] = largest[0].at_least(run.cast("bitcast", I32) & 0x7FFFFFFF)
        step = folded(largest[0], Value.at_least).cast("bitcast", F32) / 127
        (job.scales + token * WORD).store(step * ROTATION_GROUP**-0.5)

        total, inverse = [code.value(0, words)], code.value(1, F32) / step
        with code.loop(first, stop, ROTATION_GROUP, total) as group:
            for at, run in zip(places, rotated(group), strict=True):
                levels = rounded(run * inverse)
                (job.levels + group + at).store(levels.cast("trunc", I8))
                total[0] += levels
        (job.starts + token * WORD).store(folded(total[0], operator.add) * -INT8_OFFSET)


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
