"""Which matmuls this machine is really fast at.

The answers come from instruction sets, never from a timing: a choice that changed from one start
to the next would change the bits of a result.
"""

import functools
import os
import platform

import torch


@functools.cache
def cpu_has_bf16() -> bool:
    # oneDNN alone also says yes where it merely emulates bf16, which is slower than fp32.
    return _avx512_with("avx512_bf16", "_is_avx512_bf16_supported") and has_onednn_linear(
        torch.bfloat16
    )


@functools.cache
def torch_multiplies_int8() -> bool:
    """Whether `torch._int_mm` is quick and exact."""
    # torch hands it to oneDNN only with these instructions; otherwise it runs a plain loop.
    if not _avx512_with("avx512_vnni", "_is_vnni_supported"):
        return False
    # Kernels without VNNI add pairs of products in 16 bits, which the largest values overflow.
    largest = torch.full((64, 256), 127, dtype=torch.int8)
    return bool(torch._int_mm(largest, largest.t()).eq(127 * 127 * 256).all())


@functools.cache
def vnni(lanes: int) -> str:
    """LLVM's name for the extension that adds up integer products in vectors this wide, or ""."""
    if lanes == 16:
        return "avx512vnni" if _avx512_with("avx512_vnni", "_is_vnni_supported") else ""
    # oneDNN's own switch, which also takes AVX2_VNNI, holds our kernels to AVX2 along with its.
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() == "AVX2":
        return ""
    if _chip_has("avx_vnni"):
        return "avxvnni"
    return "avx512vnni" if _chip_has("avx512_vnni", "_is_vnni_supported") else ""


@functools.cache
def cpu_has_amx() -> bool:
    return _avx512_with("amx_tile", "_is_amx_tile_supported")


@functools.cache
def vector_lanes() -> int:
    """How many fp32 an x86 vector holds, or 0 before AVX2 and on other architectures."""
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 0)


@functools.cache
def has_onednn_linear(dtype: torch.dtype = torch.float32) -> bool:
    """Whether such matmuls can go to oneDNN, whose fp32 on AMD is about 1.5x as fast as MKL's."""
    return (
        vector_lanes() > 0
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and (dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))
    )


def rounding_traits() -> str:
    """All that decides how this CPU rounds."""
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {capability} {cpu_has_bf16()} {torch.get_num_threads()}"


def _avx512_with(capability: str, older_probe: str) -> bool:
    # The first test follows ATEN_CPU_CAPABILITY; the probes below read the chip regardless.
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not has_onednn_linear():
        return False
    return _chip_has(capability, older_probe)


def _chip_has(capability: str, older_probe: str = "") -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(capability))
    return bool(getattr(torch.cpu, older_probe, bool)())
