"""Code that reads one block of stored weights, as fp32 vectors of 16 values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...weights import nvfp4, w4a8
from ...weights.gguf_blocks import IQ4_LEVELS, block_size
from .code import F16, F32, I8, I16, I32, I64, Value, vector
from .layout import COLUMN_MULTIPLE

RUN = 16
BYTE_RUN = 32  # of the K-quants' levels if they are asked for as bytes, which are then unsigned


class Format(NamedTuple):
    values: int  # in a block
    size: int  # of a block, in bytes
    read: Callable[..., list[Value]]  # takes the addresses of the block, and of what it needs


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
    return _entries(table, packed & 15), _entries(table, packed >> 4)


def _entries(table: Value, codes: Value) -> Value:
    """Of 16 bytes, by the lower half of each of 16 codes below 128."""
    return table.code.instruction("vpshufb $2, $1, $0", "=x,x,x", table.type, table, codes)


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


_W4A8_BLOCK = 64
# The bits of a code and the size of a group, by the format's name. See `weights/w4a8.py`.
W4A8 = {f"{name}/{n}": (bits, n) for name, bits in w4a8.BITS.items() for n in (16, 32, 64)}


def _w4a8(bits: int, group: int) -> Format:
    widths, table_bytes = w4a8.PLANES[bits], max(RUN, 2**bits)

    def read(planes: Sequence[Value], scales: Value, level_table: Value) -> list[Value]:
        codes, *high = map(_fields, planes, widths)
        codes = codes | high[0] << widths[0] if high else codes
        runs = []
        for first in range(0, _W4A8_BLOCK, RUN):
            own = codes.shuffle(codes, range(first, first + RUN))
            table = level_table + (scales + first // group).load(I8).cast("zext", I64) * table_bytes
            levels = _entries(table.load(own.type), own)
            for at in range(RUN, table_bytes, RUN):
                levels = own.below(at).choose(levels, _entries((table + at).load(own.type), own))
            runs.append(levels.cast("sitofp", F32))
        return runs

    return Format(_W4A8_BLOCK, _W4A8_BLOCK * bits // 8, read)


def _fields(plane: Value, width: int) -> Value:
    """A byte for each of a block's fields of `width` bits."""
    fields, held = plane.load(vector(I8, _W4A8_BLOCK * width // 8)), 8
    while held > width:
        held, count = held // 2, fields.type.count
        places = [at // 2 + at % 2 * count for at in range(2 * count)]
        fields = (fields & 2**held - 1).shuffle(fields >> held, places)
    return fields


# The GGUF layouts are those of `weights/gguf_blocks.py`, and give the same bits.


class Levels(NamedTuple):
    """A block whose values are `level * step - floor`, with one of each for a group of runs."""

    runs: list[Value]  # whole numbers, of the type that was asked for
    steps: Value  # fp32 [groups]
    floors: Value | None = None

    def values(self) -> list[Value]:
        values = []
        for at, run in enumerate(self.runs):
            group = [at * self.steps.type.count // len(self.runs)] * RUN
            scaled = run.cast("sitofp", F32) * self.steps.shuffle(self.steps, group)
            values.append(
                scaled - self.floors.shuffle(self.floors, group) if self.floors else scaled
            )
        return values


def _half(address: Value, count: int = 1) -> Value:
    return address.code.value(_from_fp16(address.load(I16)), vector(F32, count))


def _field(address: Value, index: int, bits: int, whole: Any) -> Value:
    """The `index`th field, from the lowest, of each of a run's bytes."""
    packed = address.load(vector(I8, BYTE_RUN if whole == I8 else RUN))
    return (packed if whole == I8 else packed.cast("zext", whole)) >> index * bits & (1 << bits) - 1


def _q8_0(block: Value, whole: Any) -> Levels:
    runs = [(block + 2 + at).load(vector(I8, RUN)).cast("sext", whole) for at in (0, RUN)]
    return Levels(runs, _half(block))


def _q4_or_q5_k(block: Value, whole: Any, fifth_bit: bool) -> Levels:
    # Its 6-bit numbers are unpacked in plain registers, since the vector units have enough to do.
    packed = [(block + 4 + at).load(I32).cast("zext", I64) for at in (0, 4, 8)]
    units, scaled = _from_fp16(block.load(vector(I16, 2))), []  # eight steps, then eight floors
    for kind in (0, 1):
        last = packed[2] >> 4 * kind & 0x0F0F0F0F | packed[kind] >> 2 & 0x30303030
        numbers = block.code.emit("bitcast", packed[kind] & 0x3F3F3F3F | last << 32, vector(I8, 8))
        scaled.append(numbers.cast("uitofp", F32) * units.shuffle(units, [kind] * 8))
    runs, low = [], block + (48 if fifth_bit else 16)
    for group in range(8):
        for at in (0,) if whole == I8 else (0, RUN):
            levels = _field(low + group // 2 * 32 + at, group % 2, 4, whole)
            runs.append(
                levels | _field(block + 16 + at, group, 1, whole) << 4 if fifth_bit else levels
            )
    return Levels(runs, *scaled)


def _q6_k(block: Value, whole: Any) -> Levels:
    steps = (block + 192).load(vector(I8, RUN)).cast("sitofp", F32) * _half(block + 208, RUN)
    runs = []
    for first in range(0, 256, BYTE_RUN if whole == I8 else RUN):
        half, at = divmod(first, 128)
        low = _field(block + half * 64 + at % 64, at // 64, 4, whole)
        runs.append(low | _field(block + 128 + half * 32 + at % 32, at // 32, 2, whole) << 4)
    if whole == I8:
        return Levels(runs, steps, steps * 32)
    return Levels([run - 32 for run in runs], steps)


def _iq4(packed: Value, whole: Any) -> list[Value]:
    return [
        each.cast("sext", whole) for each in _looked_up(IQ4_LEVELS, packed.load(vector(I8, RUN)))
    ]


def _iq4_xs(block: Value, whole: Any) -> Levels:
    code, words = block.code, vector(I32, 8)
    low, high = (block + 4).load(I32), (block + 2).load(I16).cast("zext", I32)
    low = code.value(low, words) >> code.constant(list(range(0, 32, 4)), words) & 15
    high = code.value(high, words) >> code.constant(list(range(0, 16, 2)), words) & 3
    steps = ((low | high << 4) - 32).cast("sitofp", F32) * _half(block, 8)
    return Levels([run for at in range(8) for run in _iq4(block + (8 + at * RUN), whole)], steps)


# How to read each, and how many of its values share a step.
LEVELS: dict[str, tuple[Callable[[Value, Any], Levels], int]] = {
    "Q8_0": (_q8_0, 32),
    "Q4_K": (partial(_q4_or_q5_k, fifth_bit=False), 32),
    "Q5_K": (partial(_q4_or_q5_k, fifth_bit=True), 32),
    "Q6_K": (_q6_k, 16),
    "IQ4_NL": (lambda block, whole: Levels(_iq4(block + 2, whole), _half(block)), 32),
    "IQ4_XS": (_iq4_xs, 32),
}
K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")


def _gguf(name: str) -> Format:
    size, (read, _) = block_size(name), LEVELS[name]
    assert size is not None
    return Format(*size, lambda block: read(block, I32).values())


FORMATS = {
    "float32": _plain(F32, 4, lambda values: values),
    "bfloat16": _plain(I16, 2, _from_bf16),
    "float16": _plain(I16, 2, _from_fp16),
    "float8_e4m3fn": _plain(I8, 1, _from_e4m3),
    "float8_e5m2": _plain(I8, 1, _from_e5m2),
    "int8": _plain(I8, 1, lambda levels: levels.cast("sitofp", F32)),
    "nvfp4": Format(64, 32, _nvfp4),
    **{name: _w4a8(*sizes) for name, sizes in W4A8.items()},
    **{name: _gguf(name) for name in LEVELS},
}
