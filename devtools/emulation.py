"""Lets tests run the bf16 and VNNI kernels on a CPU without those instructions.

Each is written out in plainer ones, from Intel's description, with no care for NaN or subnormals.
That checks all of a kernel but the instruction itself, and says nothing of its speed.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest


def emulate(monkeypatch: "pytest.MonkeyPatch") -> None:
    from ..text_encoders.kernels.compiled import engine
    from ..text_encoders.kernels.compiled.code import F32, I8, I16, I32, Code, Value, vector

    def bytes_times_bytes(total: Value, unsigned: Value, signed: Value) -> Value:
        for shift in range(0, 32, 8):
            level = (signed >> shift).cast("trunc", I8).cast("sext", I32)
            total += (unsigned >> shift & 255) * level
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

    plain: dict[str, Any] = {
        "vpdpbusd": bytes_times_bytes,
        "vdpbf16ps": bf16_times_bf16,
        "vcvtne2ps2bf16": to_bf16,
    }
    real = Code.instruction

    def instruction(code: Code, text: str, constraints: str, result: Any, *operands: Value) -> Any:
        written = plain.get(text.removeprefix("{vex} ").split()[0])
        return written(*operands) if written else real(code, text, constraints, result, *operands)

    monkeypatch.setattr(Code, "instruction", instruction)
    monkeypatch.setattr(engine, "extensions", lambda _: "")
    monkeypatch.setattr(engine, "kernel", _emulated_kernel)


@functools.cache
def _emulated_kernel(*arguments: Any) -> object:
    from ..text_encoders.kernels.compiled.engine import Kernel

    return Kernel(*arguments)
