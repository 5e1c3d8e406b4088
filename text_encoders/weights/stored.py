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
        """The name of the format. Its wording is hashed into users' `encoder.json`: keep it."""
        if self.host_state is not None:
            return str(json.loads(bytes(self.host_state["comfy_quant"].tolist()))["format"])
        dtype = str(self.data.dtype).removeprefix("torch.")
        return self.ggml_type or (dtype if self.scale is None else f"scaled {dtype}")

    def expand(
        self,
        rows: slice | Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        scaled: bool = True,
    ) -> Tensor:
        """The values, or some rows of them, on the device of `data`. Never write into them."""
        if self.host_state is not None:
            raise WeightFileError(
                f"Only ComfyUI can expand {self.storage} weights. Use a bf16, fp8 or GGUF file."
            )
        data = self.data
        if isinstance(rows, Tensor):  # as bytes, since torch cannot index fp8
            data = data.view(torch.uint8).index_select(0, rows).view(data.dtype)
        elif rows is not None:
            data = data[rows]
        if self.ggml_type:
            values = dequantize(data, self.ggml_type, dtype)
            values = values.view(self.shape) if rows is None else values
        else:
            values = data.to(dtype)
        return values * self.scale if scaled and self.scale is not None else values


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
