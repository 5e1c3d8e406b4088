"""The dequantisers of `comfy-kitchen`, where ComfyUI has loaded it with kernels for this GPU.

Each gives the bits of our plain torch, in one launch, as `trial.py` makes sure.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..weights import StoredTensor, nvfp4
from ..weights.constants import constant
from ..weights.stored import FP8_FORMATS


def dequantize(weight: StoredTensor, rows: slice | None, dtype: torch.dtype) -> Tensor | None:
    """Of a matrix that it `may_serve`: with the scale of each row, but without the matrix's."""
    kernel = kernel_for(weight.data.dtype, weight.data.device, dtype)
    return kernel(**_call(weight, rows, dtype)[1]) if kernel else None


def may_serve(weight: StoredTensor) -> bool:
    data = weight.data
    if weight.is_nvfp4:
        is_known = data.shape == (weight.shape[0], weight.shape[1] // 2)
        is_known &= not (len(data) % nvfp4.TILE_ROWS or data.shape[1] % 32)  # whole tiles of scales
    else:
        is_fp8 = data.dtype in FP8_FORMATS.values() and not has_row_scales(weight)
        is_known = is_fp8 or (data.dtype == torch.int8 and not weight.ggml_type)
    return is_known and "comfy_kitchen" in sys.modules and data.is_contiguous()


def kind_of(stored: torch.dtype) -> str:
    name = "nvfp4" if stored == torch.uint8 else str(stored).removeprefix("torch.")
    return f"unpack {name} with comfy-kitchen"


def has_row_scales(weight: StoredTensor) -> bool:
    return weight.scale is not None and weight.scale.ndim > 0


@functools.cache
def kernel_for(
    stored: torch.dtype, gpu: torch.device, dtype: torch.dtype
) -> Callable[..., Tensor] | None:
    far = sample(stored)
    near = far.with_parts(torch.empty_like(part, device=gpu) for part in far.parts)
    name, arguments = _call(near, None, dtype)
    registry = sys.modules["comfy_kitchen"].registry
    if (backend := registry.get_capable_backend(name, arguments)) == "eager":
        return None  # that is plain torch too, in more launches than ours
    kernel: Callable[..., Tensor] = registry.get_implementation(name, backend)
    return kernel


def _call(
    weight: StoredTensor, rows: slice | None, dtype: torch.dtype
) -> tuple[str, dict[str, Any]]:
    data, rows = (weight.data[rows], rows) if rows else (weight.data, slice(None))
    one = constant(torch.ones, data.device, 1)
    if weight.block_scales is not None:
        scales = weight.block_scales.view(len(weight.data), -1)[rows].view(torch.float8_e4m3fn)
        given = {"qx": data, "per_tensor_scale": one, "block_scales": scales, "output_type": dtype}
        return "dequantize_nvfp4", given
    if data.dtype == torch.int8:
        scale = weight.scale[rows, None] if weight.scale is not None and weight.scale.ndim else one
        code = sys.modules["comfy_kitchen"].DTYPE_TO_CODE[dtype]
        return "dequantize_int8_simple_dtype", {
            "q": data,
            "scale": scale,
            "output_dtype_code": code,
        }
    return "dequantize_per_tensor_fp8", {"x": data, "scale": one, "output_type": dtype}


def sample(stored: torch.dtype) -> StoredTensor:
    """Every finite code, in four tiles of nvfp4's scales."""
    codes = (torch.arange(256 * 64) * 7 // 3).to(torch.uint8).view(256, 64)
    if stored == torch.uint8:
        return StoredTensor(codes, (256, 128), block_scales=codes[:32].reshape(256, 8) % 127)
    if stored == torch.int8:
        return StoredTensor(codes.view(stored), (256, 64), torch.linspace(0.001, 0.1, 256))
    return StoredTensor((codes * codes.view(stored).float().isfinite()).view(stored), (256, 64))
