"""A weight as its file stores it."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import WeightFileError
from .gguf_blocks import dequantize

# ComfyUI's names for the formats that are one fp8 matrix and one scale.
FP8_FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
# Our own format for GGUF blocks inside a safetensors file. The number is its version.
GGML_BLOCKS_FORMAT = "glyph_ggml_blocks_1"


@dataclass(frozen=True, eq=False)
class StoredTensor:
    data: Tensor
    """Usually a view of a read-only mapping, so writing into it kills the process."""
    shape: tuple[int, ...]
    """The shape of the values. GGUF blocks are stored as uint8 [rows, bytes per row]."""
    scale: Tensor | None = None
    """The fp32 scalar by which scaled fp8 is multiplied."""
    ggml_type: str | None = None
    host_state: dict[str, Tensor] | None = None
    """For a format that only ComfyUI expands, the layer's state dict without its bias."""

    @property
    def storage(self) -> str:
        """The name of the format, for people."""
        if self.host_state is not None:
            return str(json.loads(bytes(self.host_state["comfy_quant"].tolist()))["format"])
        dtype = str(self.data.dtype).removeprefix("torch.")
        return self.ggml_type or (dtype if self.scale is None else f"scaled {dtype}")

    def expand(self) -> Tensor:
        """The values, as a new fp32 tensor."""
        if self.host_state is not None:
            raise WeightFileError(
                f"Only ComfyUI can expand {self.storage} weights. Use a bf16, fp8 or GGUF file."
            )
        if self.ggml_type:
            return dequantize(self.data, self.ggml_type, torch.float32).view(self.shape)
        values = self.data.to(torch.float32, copy=True)
        return values if self.scale is None else values.mul_(self.scale)


def marker_tensor(settings: object) -> Tensor:
    """A layer's `comfy_quant` entry: JSON as bytes."""
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def saved_entries(key: str, stored: StoredTensor) -> dict[str, Tensor]:
    """The safetensors entries from which the same values are read back.

    ComfyUI's own loader reads all of them but GGUF blocks. Those are kept as they are, because
    only fp32 holds their values exactly, and Qwen would then take 30 GB of memory to save.
    """
    layer = key.removesuffix("weight")
    if stored.host_state is not None:
        return {layer + suffix: tensor for suffix, tensor in stored.host_state.items()}
    if stored.scale is not None and stored.data.dtype in FP8_FORMATS.values():
        marker = marker_tensor({"format": str(stored.data.dtype).removeprefix("torch.")})
        return {key: stored.data, f"{key}_scale": stored.scale, f"{layer}comfy_quant": marker}
    if stored.ggml_type and key.endswith(".weight"):
        settings = {"format": GGML_BLOCKS_FORMAT, "type": stored.ggml_type, "shape": stored.shape}
        return {key: stored.data, f"{layer}comfy_quant": marker_tensor(settings)}
    if stored.scale is not None or stored.ggml_type:
        return {key: stored.expand()}
    return {key: stored.data}
