"""The kernel for one generated token. Weights go from memory to the sums, without a stop."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from .code import F32, I8, I16, I32, I64, Code, Value, vector
from .formats import BYTE_RUN, K_QUANTS, LEVELS, RUN
from .layout import WORD, Arithmetic, StepJob
from .stored_rows import LINE, StoredRows
from .vectors import folded, rounded

_STREAMS = 4  # rows that are read at once, from far apart. Memory serves one stream more slowly
_AHEAD = 512  # bytes. The CPU's own prefetching stops at the end of each page
_LANES = RUN // 2  # of the sums of integer products
_LEAST_PEAK = 0x0DA24260  # 1e-30, which spares a token of zeros a division

Add = Callable[[Value, Value], Value]  # takes the sums so far and a block's index


class _Dot(NamedTuple):
    """The product of a row with the token."""

    zero: Value
    passes: Callable[[Value, int], list[Add]]  # over the blocks of a row, in one of the streams
    scale: Value | float = 1


def write_step(code: Code, arithmetic: Arithmetic, element: str, may_round: bool) -> None:
    """Each step of the range is a worker.

    Widening GGUF's levels to fp32 takes longer than fetching them. If the token `may_round` to
    integers, they are multiplied as they are, and only their sums are scaled. Each worker rounds
    the token for itself, which is quicker than waiting for another.
    """
    job = code.job(StepJob)
    rows = StoredRows(job, arithmetic, element)
    in_integers = _in_int8 if element in K_QUANTS else _in_int16
    dot = (
        in_integers(job, rows, element) if may_round and element in LEVELS else _in_fp32(job, rows)
    )
    with code.each_unclaimed(job.row_tasks) as task:
        start, stop = ((job.bounds + task * 8 + at).load(I64) for at in (0, 8))
        apart = (stop - start) // _STREAMS
        with code.loop(start, start + apart) as first:
            streams = [first + apart * at for at in range(_STREAMS)]
            sums = [dot.zero] * _STREAMS
            for adders in zip(*map(dot.passes, streams, range(_STREAMS)), strict=True):
                with code.loop(0, job.columns // rows.format.values, carried=sums) as index:
                    sums[:] = [add(total, index) for add, total in zip(adders, sums, strict=True)]
            for row, total in zip(streams, sums, strict=True):
                scale = (job.row_scales + row * WORD).load(F32) * dot.scale
                (job.out + row * WORD).store(folded(total, operator.add) * scale)


def _in_fp32(job: StepJob[Value], rows: StoredRows) -> _Dot:
    code, floats, (values, size, _) = job.token.code, vector(F32, RUN), rows.format

    def passes(row: Value, _: int) -> list[Add]:
        source, read = rows.address(row, code.value(0)), rows.reader(row, code.value(0))

        def add(total: Value, index: Value) -> Value:
            _prefetch(source + index * size, size)
            token = (job.token + index * (values * WORD)).opaque()
            for at, run in enumerate(read(index)):
                total = code.fused_multiply_add(run, (token + at * RUN * WORD).load(floats), total)
            return total

        return [add]

    return _Dot(code.value(0, floats), passes)


def _in_int16(job: StepJob[Value], rows: StoredRows, element: str) -> _Dot:
    """For levels that are int8, of which two runs share a step."""
    code, (values, size, _), (read, _) = job.token.code, rows.format, LEVELS[element]
    token, words = job.scratch + code.begin * job.columns * WORD, vector(I32, _LANES)
    step = _step_of(job.token, job.columns, 32767)
    inverse = code.value(1, F32) / step
    with code.loop(0, job.columns, _LANES) as column:
        run = (job.token + column * WORD).load(vector(F32, _LANES))
        (token + column * 2).store(rounded(run * inverse).cast("trunc", I16))

    def add(source: Value, total: Value, index: Value) -> Value:
        _prefetch(block := source + index * size, size)
        (runs, steps, _), own = read(block, I16), token + index * (values * 2)
        parts = [
            code.instruction(f"vpmaddwd {at * RUN * 2}($2), $1, $0", "=x,x,r", words, run, own)
            for at, run in enumerate(runs)
        ]
        for at, (low, high) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            whole = (low + high).cast("sitofp", F32)
            total = code.fused_multiply_add(whole, steps.shuffle(steps, [at] * _LANES), total)
        return total

    def passes(row: Value, _: int) -> list[Add]:
        return [functools.partial(add, rows.address(row, code.value(0)))]

    return _Dot(code.value(0, vector(F32, _LANES)), passes, step)


def _in_int8(job: StepJob[Value], rows: StoredRows, element: str) -> _Dot:
    """For levels of 4 to 6 bits. Each 32 numbers of the token have a step of their own.

    That moves a result by 0.5%, where such levels have moved it by 2% to 7%. A first pass unpacks
    a row's steps, for which the multiplications would otherwise wait.
    """
    code, floats, (values, size, _) = job.token.code, vector(F32, _LANES), rows.format
    read, group = LEVELS[element]
    groups, length = vector(F32, values // group), job.columns // group * WORD
    token = job.scratch + code.begin * job.columns * WORD  # int8 [columns]
    # fp32 [columns / group]: the token's steps, its sums, and each stream's steps.
    token_steps, token_sums, *steps = (
        token + job.columns + length * n for n in range(2 + _STREAMS)
    )
    _round_to_bytes(job, token, token_steps, token_sums, group)
    ones, words = code.constant(1, vector(I16, 2 * _LANES)), vector(I32, _LANES)

    def passes(row: Value, stream: int) -> list[Add]:
        source = rows.address(row, code.value(0))

        def unpack(total: Value, index: Value) -> Value:
            levels, first = read((source + index * size).opaque(), I8), index * groups.count * WORD
            assert levels.floors is not None
            (steps[stream] + first).store(levels.steps * (token_steps + first).load(groups))
            floors = levels.floors * (token_sums + first).load(groups)
            for at in range(0, groups.count, _LANES):
                total -= floors.shuffle(floors, range(at, at + _LANES))
            return total

        def multiply(total: Value, index: Value) -> Value:
            block, own = (source + index * size).opaque(), token + index * values
            _prefetch(block + rows.row_bytes, size)
            scales = (steps[stream] + index * groups.count * WORD).opaque()
            sums = [total, code.value(0, floats)]  # so that no addition waits for the one before
            for at, run in enumerate(read(block, I8).runs):
                text = f"vpmaddubsw {at * BYTE_RUN}($2), $1, $0"
                pairs = code.instruction(text, "=x,x,r", ones.type, run, own)
                whole = code.instruction("vpmaddwd $2, $1, $0", "=x,x,x", words, pairs, ones)
                low, high = (
                    code.value((scales + (at * BYTE_RUN + n) // group * WORD).load(F32), floats)
                    for n in (0, BYTE_RUN - 1)
                )
                step = low if group == BYTE_RUN else low.shuffle(high, (0, 1, 2, 3, 12, 13, 14, 15))
                sums.append(code.fused_multiply_add(whole.cast("sitofp", F32), step, sums.pop(0)))
            return sums[0] + sums[1]

        return [unpack, multiply]

    return _Dot(code.value(0, floats), passes)


def _round_to_bytes(
    job: StepJob[Value], levels: Value, steps: Value, sums: Value, group: int
) -> None:
    """Each `group` of the token gets its step, and the sum of its rounded values."""
    code, places = levels.code, range(0, BYTE_RUN, _LANES)
    with code.loop(0, job.columns, BYTE_RUN) as column:
        source = job.token + column * WORD
        step = _step_of(source, code.value(BYTE_RUN), 127)
        inverse = code.value(1, F32) / step
        runs = [rounded((source + at * WORD).load(vector(F32, _LANES)) * inverse) for at in places]
        for at, run in zip(places, runs, strict=True):
            (levels + column + at).store(run.cast("trunc", I8))
        for at in range(0, BYTE_RUN, group):
            total = functools.reduce(operator.add, runs[at // _LANES : (at + group) // _LANES])
            place = (column + at) // group * WORD
            (steps + place).store(step)
            (sums + place).store(folded(total, operator.add).cast("sitofp", F32) * step)


def _step_of(numbers: Value, count: Value, largest_level: int) -> Value:
    """What one level stands for, if the largest of these fp32 numbers gets the largest level."""
    code, words = numbers.code, vector(I32, _LANES)
    peak = [code.value(_LEAST_PEAK, words)]  # as an integer NaN is the largest, and so is kept
    with code.loop(0, count, _LANES, peak) as at:
        peak[0] = peak[0].at_least((numbers + at * WORD).load(words) & 0x7FFFFFFF)
    return folded(peak[0], Value.at_least).cast("bitcast", F32) / largest_level


def _prefetch(block: Value, size: int) -> None:
    for at in range(0, size, LINE):
        block.prefetch(_AHEAD + at)
