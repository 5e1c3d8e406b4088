"""A weight as its file stores it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import WeightFileError
from . import gguf_blocks, nvfp4, w4a8
from .head_order import HeadOrder
from .rotation import rotate

# ComfyUI's names for the formats that are one fp8 matrix and one scale.
FP8_FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
# Our own format for GGUF blocks inside a safetensors file. The number is its version.
GGML_BLOCKS_FORMAT = "glyph_ggml_blocks_1"
_TOKEN_TABLES = ("embed_tokens.weight", "shared.weight")


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """To multiply by it on the device that its `parts` are on, with nothing more to upload:

        out = weight.prepare_input(x) @ weight.dequantize(scaled=False).t()
        out = weight.scale_output(out)

    The matmul in the middle may be taken in bf16, and some rows of the weight at a time.
    """

    data: Tensor
    """Usually a view of a read-only mapping, so writing into it kills the process."""
    shape: tuple[int, ...]
    """The shape of the values. Packed formats are stored as uint8 [rows, bytes per row]."""
    scale: Tensor | None = None
    """fp32, by which the stored numbers are multiplied: a scalar, or one for each row."""
    ggml_type: str | None = None
    host_state: dict[str, Tensor] | None = None
    """For a format that only ComfyUI dequantises, the layer's state dict without its bias."""
    block_scales: Tensor | None = None
    """Those of nvfp4 or W4A8, in the file's order. fp8 ones are held as uint8."""
    smoothing: Tensor | None = None
    """AWQ's factor for each column, which ComfyUI calls `pre_quant_scale`."""
    rotation: int = 0
    """The size of the groups of columns that were rotated before they were rounded, if any."""
    adds_one: bool = False
    """Whether a model uses one more than these values, as Gemma's norms do."""
    codebook: Tensor | None = None
    """fp32, of W4A8 and its relatives."""
    order: HeadOrder | None = None
    """If the stored rows or columns are not in the model's order. `Runner.linear` allows for it."""

    @property
    def is_nvfp4(self) -> bool:
        return self.block_scales is not None and self.codebook is None

    @property
    def storage(self) -> str:
        """The name of the format. Its wording is hashed into users' `encoder.json`: keep it."""
        if self.host_state is not None:
            return str(json.loads(bytes(self.host_state["comfy_quant"].tolist()))["format"])
        if self.codebook is not None:
            return w4a8.FORMATS[w4a8.bits_of(self.codebook)]
        if self.is_nvfp4:
            return "nvfp4"
        if self.data.dtype == torch.int8:
            return "int8_convrot" if self.rotation else "int8_tensorwise"
        dtype = str(self.data.dtype).removeprefix("torch.")
        return self.ggml_type or (dtype if self.scale is None else f"scaled {dtype}")

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """Every tensor that a matmul needs, with `data` first."""
        return tuple(self._named_parts().values())

    def with_parts(self, tensors: Iterable[Tensor]) -> "StoredTensor":
        """The same weight over copies of its `parts`, such as those on a GPU."""
        named: dict[str, Any] = dict(zip(self._named_parts(), tensors, strict=True))
        if self.host_state is None:
            return StoredTensor(**vars(self) | named)  # quicker than `replace`
        return replace(self, data=named["weight"], host_state=self.host_state | named)

    def narrowed(self, dtype: torch.dtype) -> "StoredTensor":
        """Rounded to `dtype` in private memory, if it is plain and wider."""
        is_wider = self.data.is_floating_point() and dtype.itemsize < self.data.itemsize
        return replace(self, data=self.data.to(dtype)) if is_wider else self

    def prepare_input(self, x: Tensor) -> Tensor:
        """[rows, in], smoothed and rotated to suit the stored numbers. It may be `x`."""
        x = x if self.smoothing is None else x * self.smoothing
        return rotate(x, self.rotation) if self.rotation else x

    def scale_output(self, out: Tensor) -> Tensor:
        """Scale fp32 [rows, out] in place."""
        return out if self.scale is None else out.mul_(self.scale)

    def dequantize(
        self,
        rows: slice | Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        scaled: bool = True,
    ) -> Tensor:
        """The values, or some rows of them, on the device of `data`. Never write into them.

        Unless `scaled`, they lack what `prepare_input`, `scale_output` and `order` add.
        """
        if self.host_state is not None:
            raise WeightFileError(
                f"Only ComfyUI can dequantise {self.storage} weights. Use a bf16, fp8 or GGUF file."
            )
        if scaled and (order := self.order):
            values = order.as_in_model(
                replace(self, order=None).dequantize(None, dtype), order.axis
            )
            return values if rows is None else values[rows]
        if not scaled or self.scale is None:
            return self._numbers(rows, dtype)
        scale = self.scale
        if scale.ndim:
            scale = (scale if rows is None else scale[rows])[:, None]
        values = self._numbers(rows, torch.float32) * scale
        values = rotate(values, self.rotation) if self.rotation else values
        return (values if self.smoothing is None else values.mul_(self.smoothing)).to(dtype)

    def _numbers(self, rows: slice | Tensor | None, dtype: torch.dtype) -> Tensor:
        data = self.data
        if self.block_scales is not None:
            rows = slice(None) if rows is None else rows
            if self.codebook is not None:
                return w4a8.dequantize(data[rows], self.block_scales[rows], self.codebook, dtype)
            # Both sides may be padded to a multiple of 16.
            values = nvfp4.dequantize(data[: self.shape[0]], self.block_scales, rows, dtype)
            return values[:, : self.shape[1]]
        if isinstance(rows, Tensor):  # as bytes, since torch cannot index fp8
            data = data.view(torch.uint8).index_select(0, rows).view(data.dtype)
        elif rows is not None:
            data = data[rows]
        if not self.ggml_type:  # even an idle `to` shows in an encode, which reads every norm
            return data if data.dtype == dtype else data.to(dtype)
        values = gguf_blocks.dequantize(data, self.ggml_type, dtype)
        return values.view(self.shape) if rows is None else values

    def _named_parts(self) -> dict[str, Tensor]:
        if self.host_state is not None:  # ComfyUI reads the marker on the CPU
            others = self.host_state.keys() - {"weight", "comfy_quant"}
            return {"weight": self.data} | {name: self.host_state[name] for name in sorted(others)}
        names = "data", "scale", "block_scales", "smoothing", "codebook"
        return {name: part for name in names if (part := getattr(self, name)) is not None}


def with_whole_rows(stored: StoredTensor) -> StoredTensor:
    """Dequantised, if a converter reshaped the matrix so that its GGUF blocks span rows."""
    block = gguf_blocks.block_size(stored.ggml_type) if stored.ggml_type else None
    if block and stored.shape[-1] % block[0]:
        return StoredTensor(stored.dequantize(), stored.shape)
    return stored


def marker_tensor(settings: object) -> Tensor:
    """A layer's `comfy_quant` entry: JSON as bytes."""
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def comfy_state(stored: StoredTensor) -> dict[str, Tensor] | None:
    """The layer's state dict without its bias, if the weight is in one of ComfyUI's formats."""
    if stored.host_state is not None or (scale := stored.scale) is None:
        return stored.host_state
    if stored.codebook is not None:
        return _w4a8_state(stored)
    state = {"weight": stored.data, "weight_scale": scale[:, None] if scale.ndim == 1 else scale}
    settings: dict[str, object] = {"format": stored.storage.removeprefix("scaled ")}
    if stored.block_scales is not None:
        state["weight_scale"] = stored.block_scales.view(torch.float8_e4m3fn)
        state["weight_scale_2"] = scale
    elif stored.rotation:
        settings = {"format": "int8_tensorwise", "convrot": True}
        settings["convrot_groupsize"] = stored.rotation
    elif settings["format"] not in (*FP8_FORMATS, "int8_tensorwise"):
        return None
    if stored.smoothing is not None:
        state["pre_quant_scale"] = stored.smoothing
    return state | {"comfy_quant": marker_tensor(settings)}


def _w4a8_state(stored: StoredTensor) -> dict[str, Tensor]:
    groups, codebook = stored.block_scales, stored.codebook
    assert groups is not None and codebook is not None and stored.scale is not None
    settings = {"format": stored.storage, "group_size": stored.shape[1] // groups.shape[1]}
    is_even = torch.equal(codebook, w4a8.even_codebook(w4a8.bits_of(codebook)))
    return {
        "weight": stored.data.view(torch.int8),
        w4a8.GROUP_SCALES: groups.view(torch.float8_e4m3fn) if groups.itemsize == 1 else groups,
        w4a8.ROW_SCALES: stored.scale,
        **({} if is_even else {w4a8.CODEBOOK: codebook}),
        "comfy_quant": marker_tensor(settings | {"convrot_groupsize": stored.rotation}),
    }


def saved_entries(key: str, stored: StoredTensor) -> dict[str, Tensor]:
    """The safetensors entries from which the same values are read back.

    ComfyUI's own loader reads all of them but GGUF blocks. Those are kept as they are, because
    only fp32 holds their values exactly, and Qwen would then take 30 GB of memory to save.
    """
    layer, stored = key.removesuffix("weight"), with_whole_rows(stored)
    if stored.order:
        return {
            key: stored.dequantize(dtype=torch.float32 if stored.ggml_type else stored.data.dtype)
        }
    if (state := comfy_state(stored)) and not _comfyui_would_misread(key, stored):
        return {layer + suffix: tensor for suffix, tensor in state.items()}
    if stored.ggml_type and stored.scale is None and key.endswith(".weight"):
        settings = {"format": GGML_BLOCKS_FORMAT, "type": stored.ggml_type, "shape": stored.shape}
        return {key: stored.data, f"{layer}comfy_quant": marker_tensor(settings)}
    if stored.scale is not None or stored.ggml_type:
        return {key: stored.dequantize().contiguous()}
    return {key: stored.data}


def _comfyui_would_misread(key: str, stored: StoredTensor) -> bool:
    """It smooths only nvfp4, and reads a table only as int8, or as fp8 with one scale."""
    has_row_scales = stored.scale is not None and stored.scale.ndim > 0
    if key.endswith(_TOKEN_TABLES) and stored.data.dtype != torch.int8:
        return stored.is_nvfp4 or has_row_scales or stored.smoothing is not None
    return stored.smoothing is not None and not stored.is_nvfp4
