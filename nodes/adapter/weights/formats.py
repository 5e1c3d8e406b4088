"""The formats that only ComfyUI can dequantise."""

import functools
from typing import Any

import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor

from ....text_encoders.errors import WeightFileError
from ....text_encoders.weights import StoredTensor

_SMOOTHING = "pre_quant_scale"  # applied here, since older hosts would silently ignore it


def obstacle(weight: StoredTensor) -> str | None:
    if weight.host_state is None or weight.storage in comfy.quant_ops.QUANT_ALGOS:
        return None
    return "which this ComfyUI cannot dequantise. A newer ComfyUI may"


def dequantize(weight: StoredTensor) -> Tensor:
    """The file's values as fp32, where its parts are. Do not write into them."""
    if weight.host_state is None:
        return weight.dequantize()
    (outputs, inputs), state = weight.shape, dict(weight.host_state)
    smoothing = state.pop(_SMOOTHING, None)
    layer = _operations().Linear(inputs, outputs, bias=False, device=weight.data.device)
    _, unexpected = layer.load_state_dict(state, strict=False)  # which copies nothing
    if ignored := [key for key in unexpected if key != "input_scale"]:
        raise WeightFileError(
            f"This ComfyUI does not apply the {ignored[0]} of {weight.storage} weights. Update "
            "ComfyUI, or use a bf16, fp8 or GGUF file."
        )
    values: Tensor = layer.weight.dequantize().float()
    return values if smoothing is None else values * smoothing.to(values)


@functools.cache
def _operations() -> Any:
    return comfy.ops.mixed_precision_ops({}, torch.float32, full_precision_mm=True)
