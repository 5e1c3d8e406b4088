"""Lets tests run the AVX-512, bf16 and VNNI kernels on a CPU that has only AVX2.

A wide instruction becomes two narrow ones. A missing one is written out in plainer ones, from
Intel's description, with no care for NaN or subnormals.
That checks all of a kernel but the instruction itself, and says nothing of its speed.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest


def emulate(monkeypatch: "pytest.MonkeyPatch") -> None:
    from ..text_encoders.cpu.compiled import compiler
    from ..text_encoders.cpu.compiled.code import F32, I8, I16, I32, Code, Value, vector

    def bytes_times_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
        for shift in range(0, 32, 8):
            level = (signed >> shift).cast("trunc", I8).cast("sext", I32)
            total += (unsigned >> shift & 255) * level
        return total

    def halves_times_halves(total: Value, left: Value, right: Value) -> Value:
        for shift in (0, 16):
            a, b = ((each >> shift).cast("trunc", I16).cast("sext", I32) for each in (left, right))
            total += a * b
        return total

    def bf16_times_bf16(total: Value, left: Value, right: Value) -> Value:
        total = total.cast("bitcast", F32)
        for shift in (0, 16):
            a, b = ((each << shift & ~0xFFFF).cast("bitcast", F32) for each in (left, right))
            total += a * b
        return total.cast("bitcast", I32)

    def to_bf16(low: Value, high: Value) -> Value:
        count = low.type.count
        bits = low.shuffle(high, range(2 * count)).cast("bitcast", I32)
        halves = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).cast("trunc", I16)
        return low.code.emit("bitcast", halves, vector(I32, count))

    def split(wide: Value) -> list[Value]:
        half = wide.type.count // 2
        return [wide.shuffle(wide, range(at, at + half)) for at in (0, half)]

    plain: dict[str, Any] = {
        "vpdpbusd": bytes_times_bytes,
        "vpdpwssd": halves_times_halves,
        "vdpbf16ps": bf16_times_bf16,
        "vcvtne2ps2bf16": to_bf16,
    }
    real = Code.instruction

    def instruction(code: Code, text: str, constraints: str, result: Any, *operands: Value) -> Any:
        if written := plain.get(text.removeprefix("{vex} ").split()[0]):
            return written(*operands)
        if result not in (vector(I32, 16), vector(I16, 32)):
            return real(code, text, constraints, result, *operands)
        half = vector(result.element, result.count // 2)
        low, high = (
            real(code, text, constraints, half, *parts)
            for parts in zip(*map(split, operands), strict=True)
        )
        return low.shuffle(high, range(result.count))

    monkeypatch.setattr(Code, "instruction", instruction)
    monkeypatch.setattr(compiler, "instruction_set", lambda _: ("x86-64-v3", ""))
    monkeypatch.setattr(compiler, "kernel", _emulated_kernel)


@functools.cache
def _emulated_kernel(*arguments: Any) -> object:
    from ..text_encoders.cpu.compiled.compiler import Kernel

    return Kernel(*arguments)
