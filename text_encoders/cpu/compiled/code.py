"""Write an LLVM function with Python's operators and `with` blocks. Addresses are integers."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
vector = ir.VectorType
Job = TypeVar("Job")


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", "Operand"], "Value"]:
    def apply(left: "Value", right: "Operand") -> "Value":
        name = on_floats if left.is_float else on_integers
        return left.code.emit(name, left, left.code.value(right, left.type))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a vector of the function being written. Integers are unsigned."""

    code: "Code"
    ir: Any

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")

    @property
    def type(self) -> Any:
        return self.ir.type

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.type, "element", self.type) == F32)

    def cast(self, instruction: str, element: Any) -> "Value":
        """Convert each element, with one of LLVM's casts such as `zext` or `bitcast`."""
        count = getattr(self.type, "count", None)
        return self.code.emit(instruction, self, vector(element, count) if count else element)

    def below(self, other: "Operand") -> "Value":
        comparison = "fcmp_ordered" if self.is_float else "icmp_unsigned"
        return self.code.emit(comparison, "<", self, self.code.value(other, self.type))

    def equals(self, other: "Operand") -> "Value":
        return self.code.emit("icmp_unsigned", "==", self, self.code.value(other, self.type))

    def choose(self, if_so: "Value", otherwise: "Operand") -> "Value":
        return self.code.emit("select", self, if_so, self.code.value(otherwise, if_so.type))

    def at_most(self, limit: "Operand") -> "Value":
        return self.below(limit).choose(self, limit)

    def at_least(self, limit: "Value") -> "Value":
        return self.below(limit).choose(limit, self)

    def shuffle(self, other: "Value", places: Sequence[int]) -> "Value":
        mask = self.code.constant(list(places), vector(I32, len(places)))
        return self.code.emit("shuffle_vector", self, other, mask)

    def load(self, type_: Any) -> "Value":
        return self.code.emit("load", self._pointer(type_), align=1)

    def store(self, value: "Value") -> None:
        self.code.emit("store", value, self._pointer(value.type), align=1)

    def opaque(self) -> "Value":
        """The same address. Otherwise LLVM gives each offset from it a counter of its own."""
        return self.code.instruction("# $0", "=r,0", I64, self)

    def prefetch(self, offset: int = 0) -> None:
        """Never faults, whatever the address."""
        signature = ir.FunctionType(ir.VoidType(), [I64])
        text = f"prefetcht1 {offset}($0)"
        self.code.emit("asm", signature, text, "r", [self.ir], side_effect=True)

    def _pointer(self, type_: Any) -> "Value":
        return self.code.emit("inttoptr", self, type_.as_pointer())


Operand = Value | float


class Code:
    """`void name(begin, end, job)`, as torch's `parallel_for` calls it, with `job_numbers`."""

    def __init__(self, module: Any, name: str) -> None:
        self._function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), name)
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self.begin, self.end, self._job = (Value(self, each) for each in self._function.args)

    def job(self, kind: type[Job]) -> Job:
        count = len(dataclasses.fields(kind))  # type: ignore[arg-type]
        self._counter = self._job + 8 * count
        return kind(*((self._job + 8 * index).load(I64) for index in range(count)))

    def constant(self, numbers: float | Sequence[float], type_: Any) -> Value:
        return Value(self, ir.Constant(type_, numbers))

    def emit(self, instruction: str, *operands: object, **options: object) -> Value:
        plain = [each.ir if isinstance(each, Value) else each for each in operands]
        return Value(self, getattr(self._builder, instruction)(*plain, **options))

    def value(self, operand: Operand, type_: Any = I64) -> Value:
        """`operand` as `type_`, repeated in every lane if need be."""
        if not isinstance(operand, Value):
            return self.constant(operand, type_)
        if operand.type == type_:
            return operand
        first = self.emit("insert_element", ir.Constant(type_, None), operand, I32(0))
        return first.shuffle(first, [0] * type_.count)

    def instruction(self, text: str, constraints: str, result: Any, *operands: Value) -> Value:
        """Inline assembly, which unlike LLVM's intrinsics is the same in all its versions."""
        signature = ir.FunctionType(result, [each.type for each in operands])
        plain = [each.ir for each in operands]
        return self.emit("asm", signature, text, constraints, plain, side_effect=False)

    def fused_multiply_add(self, *operands: Value) -> Value:
        """Of three fp32 vectors. Unlike assembly, it lets LLVM read a factor from memory."""
        return self._intrinsic(f"llvm.fma.v{operands[0].type.count}f32", *operands)

    def square_root(self, number: Value) -> Value:
        return self._intrinsic("llvm.sqrt.f32", number)

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carried: list[Value] | None = None
    ) -> Iterator[Value]:
        """Runs at least once. What the body puts in `carried` is there in its next round."""
        carried = [] if carried is None else carried
        before, body = self._builder.block, self._new_block()
        phis = []
        for first in (self.value(start), *carried):
            phis.append(self.emit("phi", first.type))
            phis[-1].ir.add_incoming(first.ir, before)
        index, carried[:] = phis[0], phis[1:]
        yield index
        following = index + step
        for phi, value in zip(phis, (following, *carried), strict=True):
            phi.ir.add_incoming(value.ir, self._builder.block)
        after = self._function.append_basic_block()
        self.emit("cbranch", following.below(stop), body, after)
        self._builder.position_at_end(after)

    @contextlib.contextmanager
    def each_unclaimed(self, count: Value) -> Iterator[Value]:
        """Numbers below `count` that no other thread has taken, so that no core waits."""
        claim = self._new_block()
        pointer = self.emit("inttoptr", self._counter, I64.as_pointer())
        number = self.emit("atomic_rmw", "add", pointer, I64(1), "monotonic")
        with self.when(number.below(count)):
            yield number
            self.emit("branch", claim)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.ir):
            yield

    def _intrinsic(self, name: str, *operands: Value) -> Value:
        signature = ir.FunctionType(operands[0].type, [each.type for each in operands])
        function = self._function.module.declare_intrinsic(name, fnty=signature)
        return self.emit("call", function, [each.ir for each in operands])

    def _new_block(self) -> Any:
        block = self._function.append_basic_block()
        self.emit("branch", block)
        self._builder.position_at_end(block)
        return block
