"""ComfyUI's `comfy_quant` markers, which say in which format a layer is stored."""

import json
import math
from dataclasses import replace
from typing import Any

import torch

from ..errors import UnusableFile
from .contents import Listing
from .gguf_blocks import block_size, packed_shape
from .problems import damaged, unknown_marker
from .rotation import GROUP_SIZES

Marker = dict[str, Any]

_LONGEST_MARKER = 65536
# All that ComfyUI-INT8-Fast writes. Its tensors are those of `int8_tensorwise`.
_INT8_SETTINGS = {"convrot", "convrot_groupsize", "per_row"}


def read_marker(
    name: str, layer: str, entry: Listing | None, settings: object, dtype: torch.dtype
) -> Marker | None:
    """From the `settings` in the file's header if there are any, or else from the tensor."""
    if settings is None and entry is not None:
        settings = _parse(name, layer, entry)
    elif settings is None:
        return None
    elif isinstance(settings, str):  # the header's short form
        settings = {"format": settings}
    if isinstance(settings, dict):
        if isinstance(settings.get("format"), str):
            return settings
        if dtype == torch.int8 and settings.keys() <= _INT8_SETTINGS:
            return {"format": "int8_tensorwise", **settings}
    raise unknown_marker(name, layer, settings)


def _parse(name: str, layer: str, entry: Listing) -> object:
    if entry.dtype not in (torch.uint8, torch.int8) or math.prod(entry.shape) > _LONGEST_MARKER:
        raise unknown_marker(name, layer, f"{entry.dtype} {list(entry.shape)}")
    content = entry.load().flatten().view(torch.uint8).numpy().tobytes()
    text = content.decode(errors="replace").rstrip("\0")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if content.endswith(b"\0") or content.startswith(b"\0"):
            raise UnusableFile(
                f"{name} is an incomplete download: it has zeros where the quantisation marker of "
                f"{layer} belongs. Let the download finish, or download it again."
            ) from error
        if "\ufffd" in text or not "".join(text.split()).isprintable():
            raise _malformed(name, layer) from error
        raise unknown_marker(name, layer, text) from error


def settings_of(marker: Marker) -> Marker:
    nested = marker.get("params")
    return (nested if isinstance(nested, dict) else {}) | marker


def rotation_of(marker: Marker | None) -> int | None:
    """The size of a weight's rotated groups: 0 if there are none, None if it cannot be undone."""
    if marker is None:
        return 0
    settings = settings_of(marker)
    if not settings.get("convrot"):
        return 0
    size = settings.get("convrot_groupsize", 256)
    return int(size) if size in GROUP_SIZES and marker["format"] == "int8_tensorwise" else None


def saved_blocks(name: str, layer: str, entry: Listing, marker: Marker) -> Listing:
    """The GGUF tensor that `saved_entries` put into a safetensors file."""
    match marker:
        case {"type": str(ggml_type), "shape": [*shape]} if (
            shape
            and all(type(length) is int and length > 0 for length in shape)
            and entry.dtype == torch.uint8
            and (not block_size(ggml_type) or packed_shape(shape, ggml_type) == entry.shape)
        ):
            return replace(entry, shape=tuple(shape), ggml_type=ggml_type)
    raise _malformed(name, layer)


def _malformed(name: str, layer: str) -> UnusableFile:
    return damaged(name, f"the quantisation marker of {layer} is malformed")
