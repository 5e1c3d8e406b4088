"""The kernel for one written token. Weights go from memory to the sums, without a stop."""

import functools
import operator
from collections.abc import Callable

from .code import F32, I16, I32, I64, Code, Value, vector
from .formats import LEVELS, RUN
from .layout import WORD, Arithmetic, StepJob
from .stored_rows import LINE, StoredRows
from .vectors import folded, rounded

_AHEAD = 2048  # bytes. The CPU's own prefetching stops at the end of each page
_SUMS = 4  # so that no addition waits for the one before
_LANES = RUN // 2  # of the sums of int16 products
_FLOOR_GROUP = 32  # values that share a floor
_LEAST_PEAK = 0x0DA24260  # 1e-30, which spares a token of zeros a division


def write_step(code: Code, arithmetic: Arithmetic, element: str, may_round: bool) -> None:
    """Each step of the range is a worker.

    Widening GGUF's levels to fp32 takes longer than fetching them. If the token `may_round` to
    int16, they are multiplied as they are, and only their sums are scaled.
    """
    job = code.job(StepJob)
    rows = StoredRows(job, arithmetic, element)
    is_rounded = may_round and element in LEVELS
    dot = _in_int16(job, rows, element, arithmetic.lanes) if is_rounded else _in_fp32(job, rows)
    with code.each_unclaimed(job.row_tasks) as task:
        start, stop = ((job.bounds + task * 8 + at).load(I64) for at in (0, 8))
        with code.loop(start, stop) as row:
            (job.out + row * WORD).store(dot(row) * (job.row_scales + row * WORD).load(F32))


def _in_fp32(job: StepJob[Value], rows: StoredRows) -> Callable[[Value], Value]:
    code, floats, (values, size, _) = job.token.code, vector(F32, RUN), rows.format

    def dot(row: Value) -> Value:
        sums, start = [code.value(0, floats)] * _SUMS, rows.address(row, code.value(0))
        with rows.blocks(row, code.value(0), job.columns, sums) as (index, runs):
            _prefetch(start + index * size, size)
            for at, run in enumerate(runs):
                token = (job.token + index * (values * WORD) + at * RUN * WORD).load(floats)
                sums.append(code.fused_multiply_add(run, token, sums.pop(0)))
        return _total(sums)

    return dot


def _in_int16(
    job: StepJob[Value], rows: StoredRows, element: str, lanes: int
) -> Callable[[Value], Value]:
    """Each worker rounds the token for itself, which is quicker than waiting for another."""
    code, floats, (values, size, _) = job.token.code, vector(F32, _LANES), rows.format
    steps = job.scratch + code.begin * (job.columns * WORD + LINE)  # of the block at hand
    token = steps + LINE  # int16 [columns]
    group_sums = token + job.columns * 2  # of its levels, fp32 [columns / floor group]
    token_step = _round(job, token, group_sums)

    read, step_values = LEVELS[element]
    # With AVX-512, two runs that share a step are one vector.
    is_wide = lanes == RUN and step_values > RUN
    wide = vector(F32, RUN if is_wide else _LANES)

    def products(levels: Value, address: Value) -> Value:
        operands = levels, address.load(levels.type)
        return code.instruction("vpmaddwd $2, $1, $0", "=v,v,v", vector(I32, wide.count), *operands)

    def dot(row: Value) -> Value:
        sums, start = [code.value(0, wide)] * _SUMS, rows.address(row, code.value(0))
        sums.append(code.value(0, floats))  # of the floors
        with code.loop(0, job.columns // values, carried=sums) as index:
            _prefetch(block := start + index * size, size)
            levels, own = read(block, I16), token + index * (values * 2)
            steps.store(levels.steps)  # a load repeats a number more cheaply than a shuffle does
            runs = levels.runs
            if is_wide:
                pairs = zip(runs[::2], runs[1::2], strict=True)
                runs = [low.shuffle(high, range(2 * RUN)) for low, high in pairs]
            share = len(runs) // levels.steps.type.count
            parts = (products(run, own + at * run.type.count * 2) for at, run in enumerate(runs))
            for at, group in enumerate(zip(*[parts] * share, strict=True)):
                whole = functools.reduce(operator.add, group).cast("sitofp", F32)
                step = code.value((steps + at * WORD).load(F32), wide)
                sums.insert(_SUMS - 1, code.fused_multiply_add(whole, step, sums.pop(0)))
            if levels.floors:
                sums[-1] += levels.floors * (group_sums + index * (_LANES * WORD)).load(floats)
        return (_total(sums[:-1]) - _total(sums[-1:])) * token_step

    return dot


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


def _prefetch(block: Value, size: int) -> None:
    for at in range(0, size, LINE):
        (block + (_AHEAD + at)).prefetch()


def _total(sums: list[Value]) -> Value:
    return folded(functools.reduce(operator.add, sums), operator.add)
