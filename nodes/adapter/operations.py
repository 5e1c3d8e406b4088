"""The encoders' layers inside ComfyUI: moved by `comfy.ops`, and open to patches."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor

from ...text_encoders.errors import WeightFileError
from ...text_encoders.kernels import portable
from ...text_encoders.kernels.hardware import CPU, product_dtype
from ...text_encoders.models import layers
from ...text_encoders.weights import EncoderWeights, StoredTensor
from .patches import Patch


class HostLayer(layers.StoredLayer):
    # By parameter name, and only while a patcher lends them.
    patches: Mapping[str, Patch] = MappingProxyType({})

    def value(self, name: str, device: torch.device) -> Tensor:
        value = self.unpatched(name, device)
        return self.patches[name].merge(value) if name in self.patches else value

    def unpatched(self, name: str, device: torch.device) -> Tensor:
        if name != "weight" or (state := self.stored.host_state) is None:
            return super().value(name, device)
        layer = _host_format_linear(self.stored, self.stored.data.to(device), torch.float32)
        weight: Tensor = layer.weight.dequantize().float()
        return (
            weight * state["pre_quant_scale"].to(weight) if "pre_quant_scale" in state else weight
        )

    def convert_weight(self, weight: Tensor, **_: object) -> Tensor:
        """ComfyUI's name for turning stored numbers into values, which its merge nodes call."""
        return self.unpatched("weight", weight.device).clone()


class Linear(HostLayer, layers.Linear, comfy.ops.manual_cast.Linear):
    def forward(self, x: Tensor) -> Tensor:
        comfy.ops.run_every_op()  # raises if the user has cancelled
        return super().forward(x)

    def multiply(self, x: Tensor) -> Tensor:
        patch = self.patches.get("weight")
        pairs = patch.low_rank(self.stored.shape, x.device) if patch else []
        if pairs is None:
            return x @ self.value("weight", x.device).t()
        out = super().multiply(x) if self.stored.host_state is None else self._multiply_in_host(x)
        for up, down in pairs:
            out += x @ down.t() @ up.t()
        return out

    def multiply_on_gpu(self, x: Tensor) -> Tensor:
        with self._data_on(x.device) as data:
            return portable.multiply(x, data, self.stored, product_dtype(self.precision, x.device))

    def _multiply_in_host(self, x: Tensor) -> Tensor:
        # Applied here, since older hosts would silently ignore it.
        if (smoothing := (self.stored.host_state or {}).get("pre_quant_scale")) is not None:
            x = x * smoothing.to(x)
        dtype = product_dtype(self.precision, x.device)
        with self._data_on(x.device) as data:
            out: Tensor = _host_format_linear(self.stored, data, dtype)(x.to(dtype))
        return out.float()

    @contextlib.contextmanager
    def _data_on(self, device: torch.device) -> Iterator[Tensor]:
        """The stored numbers, carried over on ComfyUI's copy streams unless they are held there."""
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self, dtype=self.weight.dtype, device=device, bias_dtype=torch.float32, offloadable=True
        )
        try:
            yield weight
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)


class Embedding(HostLayer, layers.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        patch = self.patches.get("weight")
        pairs = patch.low_rank(self.stored.shape, CPU) if patch else []
        if pairs is None:
            return self.value("weight", CPU)[ids]
        rows = (
            super().forward(ids) if self.stored.host_state is None else self._look_up_in_host(ids)
        )
        for up, down in pairs:
            rows += up[ids] @ down
        return rows

    def _look_up_in_host(self, ids: Tensor) -> Tensor:
        if self.stored.storage != "int8_tensorwise":  # block formats cannot be read by the row
            return self.unpatched("weight", CPU)[ids]
        table = _host_formats(torch.float32).Embedding(*self.stored.shape, device="meta")
        table.load_state_dict(dict(self.stored.host_state or {}), strict=False)
        rows: Tensor = table(ids, out_dtype=torch.float32)
        return rows


class RMSNorm(HostLayer, layers.RMSNorm):
    pass


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if queries.device == CPU:
        return layers.Operations().attention(queries, keys, values, mask)
    function = comfy.ldm.modules.attention.optimized_attention_for_device(
        queries.device, mask=True, small_input=True
    )
    mixed: Tensor = function(
        queries, keys, values, queries.shape[1], mask, skip_reshape=True, skip_output_reshape=True
    )
    return mixed


OPERATIONS = layers.Operations(Linear, Embedding, RMSNorm, attention)


def check_formats(weights: EncoderWeights) -> None:
    for stored in weights.tensors.values():
        if stored.host_state is not None and stored.storage not in comfy.quant_ops.QUANT_ALGOS:
            raise WeightFileError(
                f"{weights.name} is quantised as {stored.storage}, which this ComfyUI cannot "
                "expand. Update ComfyUI, or use a bf16, fp8 or GGUF file."
            )


@functools.cache
def _host_formats(dtype: torch.dtype) -> Any:
    return comfy.ops.mixed_precision_ops({}, dtype, full_precision_mm=True)


def _host_format_linear(stored: StoredTensor, data: Tensor, dtype: torch.dtype) -> Any:
    """ComfyUI's own layer for a format that only it can expand. It wraps `data` without a copy."""
    outputs, inputs = stored.shape
    layer = _host_formats(dtype).Linear(inputs, outputs, bias=False, device=data.device)
    state = {**(stored.host_state or {}), "weight": data}
    state.pop("pre_quant_scale", None)
    layer.load_state_dict(state, strict=False)
    return layer
