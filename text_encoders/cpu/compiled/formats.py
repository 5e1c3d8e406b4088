"""Code that reads one block of stored weights, as fp32 vectors of 16 values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...weights import nvfp4
from ...weights.gguf_blocks import IQ4_LEVELS
from .code import F16, F32, I8, I16, I32, Value, vector
from .layout import COLUMN_MULTIPLE

RUN = 16


class Format(NamedTuple):
    values: int  # in a block
    size: int  # of a block, in bytes
    read: Callable[..., list[Value]]  # takes the block's address, and for nvfp4 that of its scales


def _plain(element: Any, size: int, widen: Callable[[Value], Value]) -> Format:
    def read(block: Value) -> list[Value]:
        values = widen(block.load(vector(element, COLUMN_MULTIPLE)))
        return [
            values.shuffle(values, range(at, at + RUN)) for at in range(0, COLUMN_MULTIPLE, RUN)
        ]

    return Format(COLUMN_MULTIPLE, COLUMN_MULTIPLE * size, read)


def _from_fp16(bits: Value) -> Value:
    return bits.cast("bitcast", F16).cast("fpext", F32)


def _from_bf16(bits: Value) -> Value:
    return (bits.cast("zext", I32) << 16).cast("bitcast", F32)


def _from_e4m3(codes: Value) -> Value:
    """As in `widen.py`, this gives a code's value / 256."""
    return _from_fp16(codes.cast("sext", I16) << 7 & ~0x4000)


def _from_e5m2(codes: Value) -> Value:
    return _from_fp16(codes.cast("zext", I16) << 8)


def _looked_up(book: Sequence[int], packed: Value) -> tuple[Value, Value]:
    """The int8 entries of `book` for the lower halves of 16 bytes, and for the upper."""
    code, bytes_ = packed.code, packed.type
    table = code.constant(list(book), bytes_)
    lower, upper = (
        code.instruction("vpshufb $2, $1, $0", "=x,x,x", bytes_, table, codes)
        for codes in (packed & 15, packed >> 4)
    )
    return lower, upper


def _nvfp4(block: Value, scales: Value) -> list[Value]:
    """Four of its blocks, since their scales are neighbours. See `weights/nvfp4.py`."""
    codes = scales.load(vector(I8, nvfp4.TILE_BLOCKS))
    # Levels are doubled to be whole numbers, and `_from_e4m3` divides by 256 and hides NaN.
    steps = _from_e4m3(codes) * 128
    steps = (codes & 0x7F).below(0x7F).choose(steps, math.nan)
    book = [int(2 * each) for each in nvfp4.VALUES]
    runs: list[Value] = []
    for half in (0, RUN):
        lower, upper = _looked_up(book, (block + half).load(vector(I8, RUN)))
        for first in (0, RUN // 2):
            levels = upper.shuffle(lower, [first + at // 2 + at % 2 * RUN for at in range(RUN)])
            runs.append(levels.cast("sitofp", F32) * steps.shuffle(steps, [len(runs)] * RUN))
    return runs


# The GGUF layouts are those of `weights/gguf_blocks.py`, and give the same bits.


def _half(address: Value) -> Value:
    return _from_fp16(address.load(I16))


def _field(address: Value, index: int, bits: int) -> Value:
    """The `index`th field, from the lowest, of each of 16 bytes."""
    return address.load(vector(I8, RUN)).cast("zext", I32) >> index * bits & (1 << bits) - 1


def _q8_0(block: Value) -> list[Value]:
    levels = [(block + 2 + at).load(vector(I8, RUN)) for at in (0, RUN)]
    return [each.cast("sitofp", F32) * _half(block) for each in levels]


def _q4_or_q5_k(block: Value, fifth_bit: bool) -> list[Value]:
    packed = [(block + 4 + at).load(vector(I8, 4)).cast("zext", I32) for at in (0, 4, 8)]
    scaled = []  # the eight steps, then the eight floors
    for kind in (0, 1):
        first, last = packed[kind] & 63, packed[2] >> 4 * kind & 15 | packed[kind] >> 6 << 4
        scaled.append(first.shuffle(last, range(8)).cast("sitofp", F32) * _half(block + 2 * kind))
    runs = []
    for group in range(8):
        step, floor = (each.shuffle(each, [group] * RUN) for each in scaled)
        for at in (0, RUN):
            levels = _field(block + (48 if fifth_bit else 16) + group // 2 * 32 + at, group % 2, 4)
            if fifth_bit:
                levels |= _field(block + 16 + at, group, 1) << 4
            runs.append(levels.cast("sitofp", F32) * step - floor)
    return runs


def _q6_k(block: Value) -> list[Value]:
    steps = (block + 192).load(vector(I8, RUN)).cast("sitofp", F32) * _half(block + 208)
    runs = []
    for run in range(16):
        half, at = divmod(run * RUN, 128)
        low = _field(block + half * 64 + at % 64, at // 64, 4)
        high = _field(block + 128 + half * 32 + at % 32, at // 32, 2)
        levels = (low | high << 4) - 32
        runs.append(levels.cast("sitofp", F32) * steps.shuffle(steps, [run] * RUN))
    return runs


def _iq4(packed: Value, step: Value) -> list[Value]:
    halves = _looked_up(IQ4_LEVELS, packed.load(vector(I8, RUN)))
    return [levels.cast("sitofp", F32) * step for levels in halves]


def _iq4_xs(block: Value) -> list[Value]:
    code, words = block.code, vector(I32, 8)
    low, high = (block + 4).load(I32), (block + 2).load(I16).cast("zext", I32)
    low = code.value(low, words) >> code.constant(list(range(0, 32, 4)), words) & 15
    high = code.value(high, words) >> code.constant(list(range(0, 16, 2)), words) & 3
    steps = ((low | high << 4) - 32).cast("sitofp", F32) * _half(block)
    return [
        run
        for group in range(8)
        for run in _iq4(block + (8 + group * RUN), steps.shuffle(steps, [group] * RUN))
    ]


FORMATS = {
    "float32": _plain(F32, 4, lambda values: values),
    "bfloat16": _plain(I16, 2, _from_bf16),
    "float16": _plain(I16, 2, _from_fp16),
    "float8_e4m3fn": _plain(I8, 1, _from_e4m3),
    "float8_e5m2": _plain(I8, 1, _from_e5m2),
    "int8": _plain(I8, 1, lambda levels: levels.cast("sitofp", F32)),
    "nvfp4": Format(64, 32, _nvfp4),
    "Q8_0": Format(32, 34, _q8_0),
    "Q4_K": Format(256, 144, partial(_q4_or_q5_k, fifth_bit=False)),
    "Q5_K": Format(256, 176, partial(_q4_or_q5_k, fifth_bit=True)),
    "Q6_K": Format(256, 210, _q6_k),
    "IQ4_NL": Format(32, 18, lambda block: _iq4(block + 2, _half(block))),
    "IQ4_XS": Format(256, 136, _iq4_xs),
}
