"""Dequantise ComfyUI's W4A8 and its relatives in plain torch, on any device.

They are rotated int8 weights, packed further. A level is an entry of the matrix's codebook times
the scale of its group, rounded. A row holds the low bits of all its codes, and then the high bits.
In a byte the first code lies lowest.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .constants import constant, look_up
from .contents import Listing
from .markers import Marker, settings_of
from .rotation import GROUP_SIZES

FORMATS = {3: "w3a8_int8", 4: "asym_w4a8_int8", 5: "w5a8_int8", 6: "w6a8_int8"}  # by a code's bits
BITS = {name: bits for bits, name in FORMATS.items()}
# How many of a code's bits lie in each part of a row.
PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}
GROUP_SCALES, ROW_SCALES, CODEBOOK = PARTS = "weight_s_rel", "weight_s_channel", "weight_codebook"
_E4M3 = torch.float8_e4m3fn
_LARGEST_LEVEL = 127


def is_readable(marker: Marker, entry: Listing, others: Mapping[str, Listing]) -> bool:
    """Whether a layer has just the tensors that are known here. If not, ComfyUI may know more."""
    bits, group = BITS.get(marker["format"]), settings_of(marker).get("group_size", 16)
    if not (bits and entry.dtype == torch.int8 and len(entry.shape) == 2 and type(group) is int):
        return False
    rows, columns = entry.shape[0], entry.shape[1] * 8 // bits
    return (
        {GROUP_SCALES, ROW_SCALES} <= others.keys() <= {*PARTS, "input_scale"}
        and entry.shape[1] % bits == 0
        and group > 0
        and rotation_of(marker) in GROUP_SIZES
        and columns % math.lcm(group, rotation_of(marker)) == 0
        and others[GROUP_SCALES].shape == (rows, columns // group)
        and others[GROUP_SCALES].dtype in (_E4M3, torch.uint8, torch.float32)
        and others[ROW_SCALES].shape in ((rows,), (rows, 1))
        and (CODEBOOK not in others or others[CODEBOOK].shape == (2**bits,))
    )


def rotation_of(marker: Marker) -> int:
    size = settings_of(marker).get("convrot_groupsize", 256)
    return size if type(size) is int else 0


def bits_of(codebook: Tensor) -> int:
    return len(codebook).bit_length() - 1


def even_codebook(bits: int) -> Tensor:
    """For a layer that has none of its own."""
    return torch.arange(-(1 << bits - 1), 1 << bits - 1, dtype=torch.float32)


def dequantize(data: Tensor, group_scales: Tensor, codebook: Tensor, dtype: torch.dtype) -> Tensor:
    """The levels, which even bf16 holds exactly. uint8 `group_scales` are the bytes of e4m3."""
    if group_scales.dtype == torch.uint8:
        group_scales = group_scales.view(_E4M3).float()
    values = look_up(codebook, _codes(data, bits_of(codebook)))
    values.view(*group_scales.shape, -1).mul_(group_scales[..., None])
    return _rounded(values).to(dtype)


def level_table(codebook: Tensor) -> Tensor:
    """int8 [256, 16 or more]: each code's level under each e4m3 scale."""
    scales = torch.arange(256, dtype=torch.uint8).view(_E4M3).float().nan_to_num()
    padded = torch.nn.functional.pad(codebook, (0, -len(codebook) % 16))
    return _rounded(scales[:, None] * padded).to(torch.int8)


def _rounded(values: Tensor) -> Tensor:
    return values.round_().clamp_(-_LARGEST_LEVEL, _LARGEST_LEVEL)


def _codes(data: Tensor, bits: int) -> Tensor:
    widths = PLANES[bits]
    planes = torch.split(data, [data.shape[1] // bits * width for width in widths], dim=1)
    low, *high = (
        (plane[..., None] >> constant(_shifts, data.device, width))
        .bitwise_and_(2**width - 1)
        .flatten(1)
        for plane, width in zip(planes, widths, strict=True)
    )
    return low.add_(high[0], alpha=2 ** widths[0]) if high else low


def _shifts(width: int) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8)
