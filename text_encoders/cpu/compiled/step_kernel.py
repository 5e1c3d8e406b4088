"""The kernel for one written token. Weights go from memory to the sums, without a stop."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from .code import F32, I16, I32, I64, Code, Value, vector
from .formats import LEVELS, RUN
from .layout import WORD, Arithmetic, StepJob
from .stored_rows import LINE, StoredRows
from .vectors import folded, rounded

# Rows that are read at once, from far apart. Memory serves four streams faster than one.
_STREAMS = 4
_AHEAD = 512  # bytes. The CPU's own prefetching stops at the end of each page
_LANES = RUN // 2  # of the sums of int16 products
_FLOOR_GROUP = 32  # values that share a floor
_LEAST_PEAK = 0x0DA24260  # 1e-30, which spares a token of zeros a division


class _Dot(NamedTuple):
    """The product of one row with the token."""

    zero: Value
    # For a row, what takes the sums so far and a block's index, and adds that block.
    adder: Callable[[Value], Callable[[Value, Value], Value]]
    scale: Value | float = 1


def write_step(code: Code, arithmetic: Arithmetic, element: str, may_round: bool) -> None:
    """Each step of the range is a worker.

    Widening GGUF's levels to fp32 takes longer than fetching them. If the token `may_round` to
    int16, they are multiplied as they are, and only their sums are scaled. Each worker rounds
    the token for itself, which is quicker than waiting for another.
    """
    job = code.job(StepJob)
    rows = StoredRows(job, arithmetic, element)
    if may_round and element in LEVELS:
        dot = _in_int16(job, rows, element, arithmetic.lanes)
    else:
        dot = _in_fp32(job, rows)
    (values, size, _), left = rows.format, code.value(0)
    with code.each_unclaimed(job.row_tasks) as task:
        start, stop = ((job.bounds + task * 8 + at).load(I64) for at in (0, 8))
        apart = (stop - start) // _STREAMS
        with code.loop(start, start + apart) as first:
            streams = [first + apart * at for at in range(_STREAMS)]
            parts = [(rows.address(row, left), dot.adder(row)) for row in streams]
            sums = [dot.zero] * _STREAMS
            with code.loop(0, job.columns // values, carried=sums) as index:
                for at, (source, add) in enumerate(parts):
                    for line in range(0, size, LINE):
                        (source + index * size).prefetch(_AHEAD + line)
                    sums[at] = add(sums[at], index)
            for row, total in zip(streams, sums, strict=True):
                scale = (job.row_scales + row * WORD).load(F32) * dot.scale
                (job.out + row * WORD).store(_total([total]) * scale)


def _in_fp32(job: StepJob[Value], rows: StoredRows) -> _Dot:
    code, floats, values = job.token.code, vector(F32, RUN), rows.format.values

    def adder(row: Value) -> Callable[[Value, Value], Value]:
        read = rows.reader(row, code.value(0))

        def add(total: Value, index: Value) -> Value:
            token = (job.token + index * (values * WORD)).opaque()
            for at, run in enumerate(read(index)):
                total = code.fused_multiply_add(run, (token + at * RUN * WORD).load(floats), total)
            return total

        return add

    return _Dot(code.value(0, floats), adder)


def _in_int16(job: StepJob[Value], rows: StoredRows, element: str, lanes: int) -> _Dot:
    code, floats, (values, size, _) = job.token.code, vector(F32, _LANES), rows.format
    steps = job.scratch + code.begin * (job.columns * WORD + LINE)  # of the block at hand
    token = steps + LINE  # int16 [columns]
    group_sums = token + job.columns * 2  # of its levels, fp32 [columns / floor group]
    token_step = _round(job, token, group_sums)

    read, step_values = LEVELS[element]
    # With AVX-512, two runs that share a step are one vector.
    is_wide = lanes == RUN and step_values > RUN
    wide = vector(F32, RUN if is_wide else _LANES)

    def add(source: Value, total: Value, index: Value) -> Value:
        levels, own = read((source + index * size).opaque(), I16), token + index * (values * 2)
        if levels.steps.type.count > 1:
            steps.store(levels.steps)  # a load repeats a number more cheaply than a shuffle does
        runs = levels.runs
        if is_wide:
            pairs = zip(runs[::2], runs[1::2], strict=True)
            runs = [low.shuffle(high, range(2 * RUN)) for low, high in pairs]
        share = len(runs) // levels.steps.type.count
        parts = (_products(run, own, at) for at, run in enumerate(runs))
        for at, group in enumerate(zip(*[parts] * share, strict=True)):
            whole = functools.reduce(operator.add, group).cast("sitofp", F32)
            if levels.steps.type.count > 1:
                step = code.value((steps + at * WORD).load(F32), wide)
            else:
                step = levels.steps.shuffle(levels.steps, [0] * wide.count)
            total = code.fused_multiply_add(whole, step, total)
        if levels.floors:
            floors = levels.floors * (group_sums + index * (_LANES * WORD)).load(floats)
            total -= floors.shuffle(code.value(0, floats), range(wide.count))
        return total

    def adder(row: Value) -> Callable[[Value, Value], Value]:
        return functools.partial(add, rows.address(row, code.value(0)))

    return _Dot(code.value(0, wide), adder, token_step)


def _products(levels: Value, token: Value, number: int) -> Value:
    """With the `number`th vector of the token. Each two neighbours are added."""
    code, count = levels.code, levels.type.count
    words, offset = vector(I32, count // 2), number * count * 2
    if count > RUN:
        own = (token + offset).load(levels.type)
        return code.instruction("vpmaddwd $2, $1, $0", "=v,v,v", words, levels, own)
    # AVX2 has no register to spare for the token.
    return code.instruction(f"vpmaddwd {offset}($2), $1, $0", "=v,v,r", words, levels, token)


def _round(job: StepJob[Value], levels: Value, group_sums: Value) -> Value:
    """Returns what one level stands for."""
    code, floats, words = levels.code, vector(F32, _LANES), vector(I32, _LANES)
    peak = [code.value(_LEAST_PEAK, words)]  # as an integer NaN is the largest, and so is kept
    with code.loop(0, job.columns, _LANES, peak) as column:
        peak[0] = peak[0].at_least((job.token + column * WORD).load(words) & 0x7FFFFFFF)
    step = folded(peak[0], Value.at_least).cast("bitcast", F32) / 32767
    inverse = code.value(1, F32) / step
    with code.loop(0, job.columns, _FLOOR_GROUP) as column:
        total = code.value(0, words)
        for at in range(0, _FLOOR_GROUP, _LANES):
            run = rounded((job.token + (column + at) * WORD).load(floats) * inverse)
            (levels + (column + at) * 2).store(run.cast("trunc", I16))
            total += run
        place = group_sums + column // _FLOOR_GROUP * WORD
        place.store(folded(total, operator.add).cast("sitofp", F32))
    return step


def _total(sums: list[Value]) -> Value:
    return folded(functools.reduce(operator.add, sums), operator.add)
