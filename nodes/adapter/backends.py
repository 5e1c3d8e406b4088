"""What ComfyUI adds to a backend: its attention, and formats only it knows."""

import functools
from collections.abc import Iterable
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import comfy.quant_ops
import torch
from comfy.cli_args import args as flags
from torch import Tensor

from ...text_encoders.backends.base import BaseBackend
from ...text_encoders.backends.gpu import GpuBackend
from ...text_encoders.buffers import CPU
from ...text_encoders.files.working_set import let_go
from ...text_encoders.kernels.tiled import float_dtype
from ...text_encoders.weights import StoredTensor

_SMOOTHING = "pre_quant_scale"  # applied here, since older hosts would silently ignore it


class ComfyGpuBackend(GpuBackend):
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        attend = comfy.ldm.modules.attention.optimized_attention_for_device(
            self.device, mask=True, small_input=True
        )
        heads = queries.shape[1]
        mixed: Tensor = attend(
            queries, keys, values, heads, mask, skip_reshape=True, skip_output_reshape=True
        )
        return mixed


class WithHostFormats:
    """A wrapper that hands to ComfyUI's operations what the backend cannot multiply."""

    def __init__(self, inner: BaseBackend) -> None:
        self._inner = inner
        self.device, self.attend, self.walk = inner.device, inner.attend, inner.walk
        self.bring, self.operands = inner.bring, inner.operands

    @staticmethod
    def obstacle(weight: StoredTensor) -> str | None:
        if weight.host_state is None or weight.storage in comfy.quant_ops.QUANT_ALGOS:
            return None
        return "which this ComfyUI cannot expand. A newer ComfyUI may"

    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        comfy.ops.run_every_op()  # raises if the user has cancelled; a long prompt's block is slow
        if weight.host_state is None:
            return self._inner.multiply(weight, x)
        with self._inner.fetched(weight) as fetched:
            if (smoothing := (fetched.host_state or {}).get(_SMOOTHING)) is not None:
                x = x * smoothing.to(x)
            dtype = float_dtype(self._inner.dtype)
            out: Tensor = _host_linear(fetched, dtype)(x.to(dtype))
        return out.float()

    def values(self, weight: StoredTensor, device: torch.device) -> Tensor:
        return values_of(self._inner.on(weight, device), device)

    def look_up(self, table: StoredTensor, ids: Tensor) -> Tensor:
        if table.host_state is None:
            return self._inner.look_up(table, ids)
        if table.storage != "int8_tensorwise":  # block formats cannot be read by the row
            return values_of(table, CPU)[ids]
        layer = _host_operations(torch.float32).Embedding(*table.shape, device="meta")
        layer.load_state_dict(dict(table.host_state), strict=False)
        rows: Tensor = layer(ids, out_dtype=torch.float32)
        return rows


def values_of(weight: StoredTensor, device: torch.device) -> Tensor:
    """The file's values as fp32, whoever has to expand them. Do not write into them."""
    if weight.data.device != device:
        weight = weight.with_parts(part.to(device) for part in weight.parts)
    if (state := weight.host_state) is None:
        return weight.expand()
    values: Tensor = _host_linear(weight, torch.float32).weight.dequantize().float()
    return values * state[_SMOOTHING].to(values) if _SMOOTHING in state else values


def let_go_of(tensors: Iterable[Tensor]) -> None:
    """ComfyUI sizes its pinned memory by what is available, and does this for its own files."""
    if not flags.disable_mmap:
        let_go(tensors)


@functools.cache
def _host_operations(dtype: torch.dtype) -> Any:
    return comfy.ops.mixed_precision_ops({}, dtype, full_precision_mm=True)


def _host_linear(weight: StoredTensor, dtype: torch.dtype) -> Any:
    """ComfyUI's own layer. It wraps the weight without a copy."""
    outputs, inputs = weight.shape
    layer = _host_operations(dtype).Linear(inputs, outputs, bias=False, device=weight.data.device)
    state = dict(weight.host_state or {})
    state.pop(_SMOOTHING, None)
    layer.load_state_dict(state, strict=False)
    return layer
