"""ComfyUI's `comfy_quant` markers, which say in which format a layer is stored."""

import json
import math
from dataclasses import replace
from typing import Any

import torch

from ..errors import UnusableFile
from .contents import Listing
from .gguf_blocks import block_size, packed_shape
from .problems import damaged
from .rotation import GROUP_SIZES

Marker = dict[str, Any]

_LONGEST_MARKER = 4096


def read_marker(name: str, layer: str, entry: Listing | None, settings: object) -> Marker | None:
    """From the `settings` in the file's header if there are any, or else from the tensor."""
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


def rotation_of(marker: Marker | None) -> int | None:
    """The size of an int8 weight's rotated groups: 0 if there are none, None if it is unknown."""
    if marker is None or marker["format"] != "int8_tensorwise":
        return 0
    nested = marker.get("params")
    settings = (nested if isinstance(nested, dict) else {}) | marker
    if not settings.get("convrot"):
        return 0
    size = settings.get("convrot_groupsize", 256)
    return int(size) if size in GROUP_SIZES else None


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
