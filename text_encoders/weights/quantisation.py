"""Join each weight with the scales and markers stored beside it, in any of their conventions."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..errors import UnusableFile
from .contents import Listing, entries_of
from .gguf_blocks import GGML_TYPES, packed_shape
from .problems import damaged
from .stored import FP8_FORMATS, GGML_BLOCKS_FORMAT, StoredTensor, marker_tensor

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, *FP8_FORMATS.values())
_OLD_SUFFIXES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_SCALES = ("weight_scale", "weight_scale_2", "pre_quant_scale", "input_scale")
_REQUIRED_SCALES = {"nvfp4": ("weight_scale", "weight_scale_2")}
_VALUES_PER_BYTE = {"nvfp4": 2, "convrot_w4a4": 2, "mxfp8": 1, "int8_tensorwise": 1}
_PADDING = 32  # ComfyUI pads block-scaled matrices to a multiple of 16 or 32
_LONGEST_MARKER = 4096
# Key endings that give away another tool's quantisation.
_FOREIGN_SCHEMES = {
    ".qweight": "AWQ or GPTQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_inv": "block-scaled fp8",
    ".weight._data": "Quanto",
    ".biases": "MLX",
}
USE_ANOTHER = "Use a bf16, fp16, fp8 or GGUF file."


@dataclass(frozen=True)
class Weight:
    """A tensor's entry with all that is needed to interpret it, still unread."""

    entry: Listing
    scales: dict[str, Listing] = field(default_factory=dict)
    marker: dict[str, Any] | None = None
    host_only: bool = False

    @classmethod
    def of(cls, stored: StoredTensor) -> "Weight":
        """The description of a tensor that is already loaded, so that it can be checked."""
        if stored.host_state is None:
            scales = entries_of({"weight_scale": stored.scale})
            entry = Listing(stored.shape, stored.data.dtype, stored.data.detach, stored.ggml_type)
            return cls(entry, scales)
        entries = entries_of(stored.host_state)
        return cls(entries.pop("weight"), entries, {"format": stored.storage}, host_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.marker and len(self.entry.shape) == 2:
            rows, columns = self.entry.shape
            return rows, columns * _VALUES_PER_BYTE.get(self.marker["format"], 1)
        return self.entry.shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        if not (self.host_only and self.marker and len(self.shape) == len(shape) == 2):
            return self.shape == shape
        rows, columns = (
            wanted <= actual <= wanted + -wanted % _PADDING
            for actual, wanted in zip(self.shape, shape, strict=True)
        )
        # A later ComfyUI may pack a row in a way that is unknown here.
        return rows and (columns or self.marker["format"] not in _VALUES_PER_BYTE)

    def obstacle(self) -> str | None:
        """Why nobody can tell the weight's values, to follow "stores KEY"."""
        if self.host_only:
            return None
        if self.entry.ggml_type:
            if self.entry.ggml_type in GGML_TYPES:
                return None
            supported = ", ".join(GGML_TYPES)
            return f"as GGUF type {self.entry.ggml_type}, but only {supported} are supported"
        if self.entry.dtype not in _FLOATS:
            return f"as {self.entry.dtype}, with no marker that says how to expand it"
        if any(math.prod(scale.shape) != 1 for scale in self.scales.values()):
            return "with a scale for each row or block, and no ComfyUI marker"
        return None

    def lacking_scales(self) -> list[str]:
        required = _REQUIRED_SCALES.get(self.marker["format"], _SCALES[:1]) if self.marker else ()
        return [suffix for suffix in required if suffix not in self.scales]

    def load(self, shape: tuple[int, ...] | None = None) -> StoredTensor:
        data, shape = self.entry.load(), shape or self.shape
        if self.host_only:
            state = {suffix: scale.load() for suffix, scale in self.scales.items()}
            state.update(weight=data, comfy_quant=marker_tensor(self.marker))
            return StoredTensor(data, shape, host_state=state)
        scale = None
        if "weight_scale" in self.scales:
            scale = self.scales["weight_scale"].load().to(torch.float32, copy=True).squeeze()
        stored = StoredTensor(data, shape, scale, self.entry.ggml_type)
        packed = stored.ggml_type or scale is not None
        if len(shape) == 1 and packed and not self.obstacle():
            return StoredTensor(stored.expand(), shape)  # the models take vectors as plain tensors
        return stored


def foreign_scheme(entries: Mapping[str, Listing]) -> str | None:
    endings = tuple(_FOREIGN_SCHEMES)
    key = next((key for key in entries if key.endswith(endings)), "")
    return next((name for ending, name in _FOREIGN_SCHEMES.items() if key.endswith(ending)), None)


def join_weights(
    name: str, entries: Mapping[str, Listing], header_markers: Mapping[str, Any]
) -> dict[str, Weight]:
    """Every entry that is not a scale or a marker, with those that belong to it."""
    companions: dict[str, dict[str, Listing]] = defaultdict(dict)
    weights = {}
    for key, entry in entries.items():
        layer, _, suffix = key.rpartition(".")
        suffix = _OLD_SUFFIXES.get(suffix, suffix)
        if suffix in (*_SCALES, "comfy_quant") and f"{layer}.weight" in entries:
            companions[layer][suffix] = entry
        elif key != "scaled_fp8":
            weights[key] = Weight(entry)

    for layer in dict.fromkeys([*companions, *header_markers]):
        if f"{layer}.weight" not in entries:
            continue
        scales = companions[layer]
        marker = _marker(name, layer, scales.pop("comfy_quant", None), header_markers.get(layer))
        if marker and marker["format"] == GGML_BLOCKS_FORMAT:
            weight = Weight(_saved_blocks(name, layer, entries[f"{layer}.weight"], marker))
        else:
            weight = _interpret(entries[f"{layer}.weight"], scales, marker)
        weights[f"{layer}.weight"] = weight
        # Activations are never quantised here, but CLIPSave keeps their scales.
        for suffix in scales.keys() - weight.scales.keys():
            weights[f"{layer}.{suffix}"] = Weight(scales[suffix])
    return weights


def _interpret(entry: Listing, scales: dict[str, Listing], marker: dict[str, Any] | None) -> Weight:
    weight_scales = {suffix: scale for suffix, scale in scales.items() if suffix != "input_scale"}
    if marker is None:
        return Weight(entry, weight_scales)
    one_scale = all(
        suffix == "weight_scale" and math.prod(scale.shape) == 1
        for suffix, scale in weight_scales.items()
    )
    if marker["format"] not in FP8_FORMATS or not one_scale:
        return Weight(entry, scales, marker, host_only=True)
    # The dtype outranks the marker, because ComfyUI labels all of the older files e4m3fn.
    if entry.dtype == torch.uint8:
        dtype, load_bytes = FP8_FORMATS[marker["format"]], entry.load
        entry = replace(entry, dtype=dtype, load=lambda: load_bytes().view(dtype))
    return Weight(entry, weight_scales, marker)


def _saved_blocks(name: str, layer: str, entry: Listing, marker: dict[str, Any]) -> Listing:
    match marker:
        case {"type": str(ggml_type), "shape": [*shape]} if (
            shape
            and all(type(length) is int and length > 0 for length in shape)
            and entry.dtype == torch.uint8
            and (ggml_type not in GGML_TYPES or packed_shape(shape, ggml_type) == entry.shape)
        ):
            return replace(entry, shape=tuple(shape), ggml_type=ggml_type)
    raise _malformed(name, layer)


def _malformed(name: str, layer: str) -> UnusableFile:
    return damaged(name, f"the quantisation marker of {layer} is malformed")


def _marker(
    name: str, layer: str, entry: Listing | None, settings: object
) -> dict[str, Any] | None:
    if settings is None and entry is not None:
        if entry.dtype != torch.uint8 or math.prod(entry.shape) > _LONGEST_MARKER:
            raise _malformed(name, layer)
        try:
            settings = json.loads(bytes(entry.load().flatten().tolist()))
        except (ValueError, RecursionError) as error:
            raise _malformed(name, layer) from error
    elif settings is None:
        return None
    if not isinstance(settings, dict) or not isinstance(settings.get("format"), str):
        raise _malformed(name, layer)
    return settings
