"""Compiles kernels, and runs them on torch's own threads."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir

from ..hardware import vector_lanes
from .attention_kernel import write_attention, write_step_attention
from .code import Code
from .layout import Arithmetic
from .matmul_kernel import write_matmul
from .measure_kernel import write_measure
from .rowwise_kernels import write_gate, write_norm, write_rope
from .step_kernel import write_step
from .token_kernels import write_pack, write_quads, write_quantize, write_rotate, write_round
from .vector_kernel import write_vector_matmul

_WRITERS: dict[str, Callable[..., None]] = {
    "attention": write_attention,
    "gate": write_gate,
    "measure": write_measure,
    "norm": write_norm,
    "pack": write_pack,
    "matmul": write_matmul,
    "quads": write_quads,
    "quantize": write_quantize,
    "rope": write_rope,
    "rotate": write_rotate,
    "round": write_round,
    "step": write_step,
    "step attention": write_step_attention,
    "vector matmul": write_vector_matmul,
}
_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_OLDEST_LLVM = (20,)
_VNNI = {"": "", "avxvnni": "+avxvnni", "avx512vnni": "+avx512vnni,+avx512vl"}
_compiling = threading.Lock()


def instruction_set(arithmetic: Arithmetic) -> tuple[str, str]:
    """What LLVM may use: AVX2 or the first AVX-512, and their extensions."""
    level = "x86-64-v4" if arithmetic.lanes == 16 else "x86-64-v3"
    return level, "+avx512bf16" if arithmetic.dtype == torch.bfloat16 else _VNNI[arithmetic.vnni]


def translate(name: str, arithmetic: Arithmetic, *options: object) -> tuple[Any, Any]:
    """A kernel as LLVM's module, and the kind of CPU that it is for, which need not be this one."""
    module = ir.Module()
    code = Code(module, "kernel")
    _WRITERS[name](code, arithmetic, *options)
    code.emit("ret_void")
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    level, extensions = instruction_set(arithmetic)
    machine = target.create_target_machine(cpu=level, features=extensions, jit=True)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed, machine


class Kernel:
    def __init__(self, name: str, arithmetic: Arithmetic, *options: object) -> None:
        with _compiling:
            module, machine = translate(name, arithmetic, *options)
            self._engine = binding.create_mcjit_compiler(module, machine)  # owns the machine code
            self._engine.finalize_object()
            self._address = self._engine.get_function_address("kernel")

    def run(self, steps: int, job: int) -> None:
        """Share `range(steps)` among the threads. `job` is the address of its numbers."""
        if _parallel_for()(0, steps, 1, self._address, job):
            raise RuntimeError("torch could not run a kernel on its threads.")


kernel = functools.cache(Kernel)  # each is compiled once


def obstacle() -> str | None:
    if binding.llvm_version_info < _OLDEST_LLVM:
        return (
            f'they need llvmlite 0.45 or later. Run "{sys.executable}" -m pip install -U llvmlite'
        )
    try:
        _parallel_for()
    except (AttributeError, OSError):
        return "they need torch 2.10 or later"
    try:
        binding.check_jit_execution()
    except OSError:
        return "this system forbids compiling at run time"
    kernel("pack", Arithmetic(torch.float32, vector_lanes()))  # a trial: every encode needs it
    return None


@functools.cache
def _parallel_for() -> Callable[..., int]:
    """From torch's stable C interface, since 2.10. Threads of our own would compete with its."""
    path = Path(torch.__file__).parent / "lib" / _LIBRARY.get(sys.platform, "libtorch_cpu.so")
    function = ctypes.CDLL(str(path)).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function
