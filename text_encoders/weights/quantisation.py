"""Join each weight with the scales and markers stored beside it, in any of their conventions."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import UnusableFile
from . import nvfp4, w4a8
from .contents import Listing, entries_of
from .gguf_blocks import block_size
from .markers import Marker, read_marker, rotation_of, saved_blocks
from .stored import (
    FP8_FORMATS,
    GGML_BLOCKS_FORMAT,
    StoredTensor,
    comfy_state,
    marker_tensor,
    with_whole_rows,
)

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, *FP8_FORMATS.values())
_OLD_SUFFIXES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_SCALES = ("weight_scale", "weight_scale_2", "pre_quant_scale")
# The formats of ComfyUI's that are read here, and the type of their data.
_OUR_FORMATS = {**FP8_FORMATS, "int8_tensorwise": torch.int8, "nvfp4": torch.uint8}
_VALUES_PER_BYTE = {"nvfp4": 2, "convrot_w4a4": 2, "mxfp8": 1, "int8_tensorwise": 1}
_PADDING = 32  # ComfyUI pads block-scaled matrices to a multiple of 16 or 32


@dataclass(frozen=True)
class Weight:
    """A tensor's entry with all that is needed to interpret it, still unread."""

    entry: Listing
    scales: dict[str, Listing] = field(default_factory=dict)
    marker: Marker | None = None
    host_only: bool = False

    @classmethod
    def of(cls, stored: StoredTensor) -> "Weight":
        """The description of a tensor that is already loaded, so that it can be checked."""
        if (state := comfy_state(stored)) is None:
            scales = entries_of({"weight_scale": stored.scale})
            entry = Listing(stored.shape, stored.data.dtype, stored.data.detach, stored.ggml_type)
            return cls(entry, scales)
        return join_weights("", entries_of({f".{k}": v for k, v in state.items()}), {})[".weight"]

    @property
    def format(self) -> str:
        return self.marker["format"] if self.marker else ""

    @property
    def is_known(self) -> bool:
        """Whether it is known here which tensors the format has, and in which shapes."""
        return self.format in ("", *_OUR_FORMATS, *_VALUES_PER_BYTE)

    @property
    def _is_w4a8(self) -> bool:
        """Or one of its relatives, in a form that is read here."""
        return self.format in w4a8.BITS and not self.host_only

    @property
    def shape(self) -> tuple[int, ...]:
        if self._is_w4a8:
            return self.entry.shape[0], self.entry.shape[1] * 8 // w4a8.BITS[self.format]
        if len(self.entry.shape) == 2:
            rows, columns = self.entry.shape
            return rows, columns * _VALUES_PER_BYTE.get(self.format, 1)
        return self.entry.shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        may_be_padded = self.host_only or self.format == "nvfp4"
        if not (may_be_padded and len(self.shape) == len(shape) == 2):
            return self.shape == shape
        if (smoothing := self.scales.get("pre_quant_scale")) and smoothing.shape[-1:] != shape[1:]:
            return False  # unlike the matrix, it is never padded
        rows, columns = (
            wanted <= actual <= wanted + -wanted % _PADDING
            for actual, wanted in zip(self.shape, shape, strict=True)
        )
        # A later ComfyUI may pack a row in a way that is unknown here.
        return rows and (columns or self.format not in _VALUES_PER_BYTE)

    def obstacle(self) -> str | None:
        """Why nobody can tell the weight's values, to follow "stores KEY"."""
        if self.host_only or self._is_w4a8:
            return None
        if (ggml_type := self.entry.ggml_type) and not block_size(ggml_type):
            return f"as GGUF type {ggml_type}, which the gguf package cannot dequantise"
        dtype, shape = self.entry.dtype, self.shape
        if self.marker and self.format not in FP8_FORMATS:
            if dtype != _OUR_FORMATS[self.format] or len(shape) != 2:
                return f"as {dtype} of the shape {list(shape)}, which {self.format} cannot be"
        elif not (
            ggml_type or dtype in _FLOATS or (dtype == torch.int8 and "weight_scale" in self.scales)
        ):
            return f"as {dtype}, with no marker that says how to dequantise it"
        if (group := rotation_of(self.marker)) is None or (group and shape[1] % group):
            return "rotated in groups that cannot be undone"
        if self.format == "nvfp4" and (lacking := self.lacking_scales()):
            return f"without its {lacking[0]}"
        for suffix, scale in self.scales.items():
            if not self.takes(suffix, scale):
                return f"with a {suffix} of the shape {list(scale.shape)}, which does not fit it"
        return None

    def lacking_scales(self) -> list[str]:
        """Nothing can be said to be missing from a format that is unknown here."""
        if not (self.marker and self.is_known):
            return []
        required = _SCALES[:2] if self.format == "nvfp4" else _SCALES[:1]
        return [suffix for suffix in required if suffix not in self.scales]

    def load(self, shape: tuple[int, ...] | None = None) -> StoredTensor:
        """Given the `shape` that a model needs, it is also made ready to be multiplied."""
        data, is_needed, shape = self.entry.load(), shape is not None, shape or self.shape
        parts = {suffix: scale.load() for suffix, scale in self.scales.items()}
        obstacle = self.obstacle()  # a tensor that is not needed is kept, whatever it is
        if self.host_only or (obstacle and self.marker):
            parts.update(weight=data, comfy_quant=marker_tensor(self.marker))
            return StoredTensor(data, shape, host_state=parts)
        if self._is_w4a8:
            return self._loaded_w4a8(data, parts)
        block_scales = None
        if self.format == "nvfp4":
            block_scales = parts["weight_scale"].contiguous().view(torch.uint8)
            parts["weight_scale"] = parts["weight_scale_2"]
        if "pre_quant_scale" in parts or self.format == "int8_tensorwise":
            parts.setdefault("weight_scale", torch.ones(()))
        scale, smoothing = (
            parts[suffix].to(torch.float32, copy=True).squeeze() if suffix in parts else None
            for suffix in ("weight_scale", "pre_quant_scale")
        )
        ggml_type, rotation = self.entry.ggml_type, rotation_of(self.marker) or 0
        stored = StoredTensor(
            data, shape, scale, ggml_type, None, block_scales, smoothing, rotation
        )
        stored = replace(stored, order=order) if (order := self.entry.order) else stored
        if len(shape) == 1 and (ggml_type or scale is not None) and not obstacle:
            return StoredTensor(stored.dequantize(), shape)  # the models take vectors plain
        return with_whole_rows(stored) if is_needed else stored

    def _loaded_w4a8(self, data: Tensor, parts: dict[str, Tensor]) -> StoredTensor:
        assert self.marker is not None
        groups = parts[w4a8.GROUP_SCALES].contiguous()
        codebook = parts.get(w4a8.CODEBOOK, w4a8.even_codebook(w4a8.BITS[self.format]))
        return StoredTensor(
            data.view(torch.uint8),
            self.shape,
            parts[w4a8.ROW_SCALES].to(torch.float32, copy=True).flatten(),
            block_scales=groups.view(torch.uint8) if groups.itemsize == 1 else groups,
            rotation=w4a8.rotation_of(self.marker),
            codebook=codebook.to(torch.float32, copy=True),
        )

    def takes(self, suffix: str, scale: Listing) -> bool:
        """Whether a scale of this name and shape can be applied here."""
        count, is_nvfp4 = math.prod(scale.shape), self.format == "nvfp4"
        if len(self.shape) != 2:
            return suffix == "weight_scale" and count == 1
        rows, columns = self.shape
        if suffix == "weight_scale" and is_nvfp4:
            is_whole = scale.dtype.itemsize == 1 and columns % nvfp4.BLOCK == 0
            return is_whole and count == nvfp4.scale_count(rows, columns)
        if suffix == "weight_scale":
            return count == 1 or scale.shape in ((rows,), (rows, 1))
        if suffix == "pre_quant_scale":
            return scale.shape[-1:] == (count,) and 0 <= columns - count < (16 if is_nvfp4 else 1)
        return suffix == "weight_scale_2" and is_nvfp4 and count == 1


def join_weights(
    name: str, entries: Mapping[str, Listing], header_markers: Mapping[str, Any]
) -> dict[str, Weight]:
    """Every entry that is not a scale or a marker, with those that belong to it."""
    layers: dict[str, dict[str, Listing]] = defaultdict(dict)
    for key, entry in entries.items():
        layer, _, suffix = key.rpartition(".")
        if f"{layer}.weight" in entries and suffix not in ("weight", "bias"):
            layers[layer][suffix] = entry

    weights = {key: Weight(entry) for key, entry in entries.items() if key != "scaled_fp8"}
    for layer in dict.fromkeys([*layers, *header_markers]):
        if f"{layer}.weight" not in entries:
            continue
        entry = entries[f"{layer}.weight"]
        for suffix in layers[layer]:
            del weights[f"{layer}.{suffix}"]
        others = {_OLD_SUFFIXES.get(suffix, suffix): each for suffix, each in layers[layer].items()}
        marker = read_marker(
            name, layer, others.pop("comfy_quant", None), header_markers.get(layer), entry.dtype
        )
        if marker and marker["format"] == GGML_BLOCKS_FORMAT:
            weight = Weight(saved_blocks(name, layer, entry, marker))
        elif marker and marker["format"].startswith(GGML_BLOCKS_FORMAT.rpartition("_")[0]):
            raise UnusableFile(f"{name} was saved by a later Glyph Encoder. Update Glyph Encoder.")
        else:
            weight = _interpret(entry, others, marker)
        weights[f"{layer}.weight"] = weight
        # Activations are never quantised here, but CLIPSave keeps their scales.
        for suffix in others.keys() - weight.scales.keys():
            weights[f"{layer}.{suffix}"] = Weight(others[suffix])
    return weights


def experts_of(bank: StoredTensor, shape: tuple[int, ...]) -> list[StoredTensor]:
    """The matrices of a bank, whose tensors have one more axis in front. None if it misfits."""
    if bank.data.shape[:1] != shape[:1] or bank.data.ndim != 3:
        return []
    scale = {} if bank.scale is None else {"weight_scale": bank.scale}
    state = bank.host_state or {"weight": bank.data, **scale}
    experts = []
    for number in range(shape[0]):
        own = {
            f".{name}": part[number] if part.ndim and name != "comfy_quant" else part
            for name, part in state.items()
        }
        weight = join_weights("", entries_of(own), {})[".weight"]
        if weight.obstacle() or not weight.fits(shape[1:]):
            return []
        experts.append(weight.load(shape[1:]))
    return experts


def _interpret(entry: Listing, others: dict[str, Listing], marker: Marker | None) -> Weight:
    """`others` are the layer's tensors besides its weight, its bias and its marker."""
    # Only int8 can have a zero point, and then it is not the int8 that is read here.
    wanted = [*_SCALES, *["weight_zero_point"] * (entry.dtype == torch.int8)]
    scales = {suffix: others[suffix] for suffix in wanted if suffix in others}
    if marker is None:
        return Weight(entry, scales)
    if w4a8.is_readable(marker, entry, others):
        return Weight(entry, {name: others[name] for name in w4a8.PARTS if name in others}, marker)
    for_the_host = Weight(entry, others, marker, host_only=True)
    if for_the_host.is_known:  # ComfyUI would pass over any other tensor in silence
        for_the_host = replace(for_the_host, scales=scales)
    if marker["format"] not in _OUR_FORMATS:
        return for_the_host
    # The dtype outranks the marker, because ComfyUI labels all of the older files e4m3fn.
    if entry.dtype == torch.uint8:
        dtype, load_bytes = _OUR_FORMATS[marker["format"]], entry.load
        entry = replace(entry, dtype=dtype, load=lambda: load_bytes().view(dtype))
    ours = Weight(entry, scales, marker)
    # ComfyUI multiplies fp8 by any scale that torch can broadcast.
    fits = all(ours.takes(*each) for each in scales.items())
    is_broadcast = marker["format"] in FP8_FORMATS and rotation_of(marker) == 0
    return for_the_host if is_broadcast and not fits else ours
