"""Code on vectors that several kernels share."""

import math
from collections.abc import Callable

import torch

from .code import F32, I16, I32, Value, vector
from .layout import WORD, Arithmetic

_MULTIPLY_ADD = {torch.bfloat16: "vdpbf16ps", torch.int16: "vpdpwssd", torch.int8: "vpdpbusd"}
_WHOLE = 1.5 * 2**23  # added to an fp32, it leaves the nearest whole number in the lowest bits
_LEAST_EXPONENT = -100  # smaller powers count as 0: subnormal products are slow
_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(8)]  # of 2 ** x


def add_products(
    sums: list[Value], rows: list[Value], panel: Value, arithmetic: Arithmetic
) -> None:
    """To `sums` [rows, vectors], add the word at each of `rows` times the vectors at `panel`."""
    code, type_, count = panel.code, sums[0].type, len(sums) // len(rows)
    vectors = [(panel + at * arithmetic.lanes * WORD).load(type_) for at in range(count)]
    for row, address in enumerate(rows):
        word = code.value(address.load(type_.element), type_)
        for at, each in enumerate(vectors, row * count):
            sums[at] = multiply_add(sums[at], word, each, arithmetic)


def multiply_add(total: Value, weights: Value, tokens: Value, arithmetic: Arithmetic) -> Value:
    """To each word of `total`, add the products of the numbers in that word of the others."""
    code, type_ = total.code, total.type
    if arithmetic.dtype == torch.float32:
        floats = (each.cast("bitcast", F32) for each in (weights, tokens, total))
        return code.fused_multiply_add(*floats).cast("bitcast", type_.element)
    if arithmetic.dtype != torch.bfloat16 and not arithmetic.vnni:
        if arithmetic.adds_pairs:  # `write_quantize` keeps these 16-bit sums from saturating
            ones = code.constant(1, vector(I16, 2 * type_.count))
            pairs = code.instruction("vpmaddubsw $2, $1, $0", "=v,v,v", ones.type, weights, tokens)
            weights, tokens = pairs, ones
        return total + code.instruction("vpmaddwd $2, $1, $0", "=v,v,v", type_, weights, tokens)
    encoding = "{vex} " * (arithmetic.vnni == "avxvnni")  # without it, AVX-512's is assembled
    text = f"{encoding}{_MULTIPLY_ADD[arithmetic.dtype]} $3, $2, $0"
    return code.instruction(text, "=v,0,v,v", type_, total, weights, tokens)


def bf16_pairs(runs: list[Value]) -> list[Value]:
    """Round fp32 vectors, two at a time, into vectors of words."""
    code, words = runs[0].code, vector(I32, runs[0].type.count)
    return [
        code.instruction("vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", words, low, high)
        for low, high in zip(runs[::2], runs[1::2], strict=True)
    ]


def int16_pairs(runs: list[Value], step: Value) -> list[Value]:
    """The same for multiples of `step`. A word gets a lane of each, which needs no shuffle."""
    code, floats = step.code, runs[0].type
    factors = code.value(code.value(1, F32) / step, floats), code.value(_WHOLE, floats)
    levels = [code.fused_multiply_add(run, *factors).cast("bitcast", I32) for run in runs]
    return [low & 0xFFFF | high << 16 for low, high in zip(levels[::2], levels[1::2], strict=True)]


def rounded(values: Value) -> Value:
    """The nearest int32s."""
    words = vector(I32, values.type.count)
    return values.code.instruction("vcvtps2dq $1, $0", "=v,v", words, values)


def power_of_two(exponents: Value) -> Value:
    """To fp32's precision, for exponents of 0 or less. NaN stays NaN."""
    code = exponents.code
    whole = rounded(exponents)
    rest, power = exponents - whole.cast("sitofp", F32), code.value(_SERIES[-1], exponents.type)
    for coefficient in reversed(_SERIES[:-1]):
        power = power * rest + coefficient
    power *= (whole + 127 << 23).cast("bitcast", F32)
    return exponents.below(_LEAST_EXPONENT).choose(code.value(0, power.type), power)


def transposed(square: list[Value]) -> list[Value]:
    """Interleaving the two halves, log2(size) times, exchanges rows and columns."""
    size, half = len(square), len(square) // 2
    zipped = [at + side for at in range(size) for side in (0, size)]
    for _ in range(half.bit_length()):
        square = [
            upper.shuffle(lower, places)
            for upper, lower in zip(square[:half], square[half:], strict=True)
            for places in (zipped[:size], zipped[size:])
        ]
    return square


def swapped(values: Value, distance: int) -> Value:
    """Each lane changes places with the one `distance`, a power of two, away."""
    return values.shuffle(values, [lane ^ distance for lane in range(values.type.count)])


def folded(values: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined into one number."""
    for bit in range(values.type.count.bit_length() - 1):
        values = combine(values, swapped(values, 1 << bit))
    return values.code.emit("extract_element", values, I32(0))
