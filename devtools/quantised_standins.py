"""Stand-ins in the layouts of ComfyUI's quantised files, made a matrix at a time."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..text_encoders.files.header import encode_header, header_for
from ..text_encoders.weights import nvfp4, w4a8
from ..text_encoders.weights.rotation import rotate
from ..text_encoders.weights.stored import marker_tensor
from .standins import Recipe

STORAGES = ("int8_convrot", "int8_tensorwise", "fp8_by_row", "nvfp4", "nvfp4_awq", *w4a8.BITS)
_FP8, _LARGEST_FP8 = torch.float8_e4m3fn, 448
_ROTATION = 256


def quantised_layer(values: Tensor, storage: str) -> dict[str, Tensor]:
    """A layer's `weight`, scales and marker, which stand for a rounding of the matrix `values`."""
    if storage not in STORAGES:
        raise ValueError(f"{storage} is none of {', '.join(STORAGES)}.")
    values = values.float()
    settings: dict[str, object] = {"format": "int8_tensorwise"}
    if storage.startswith("nvfp4"):
        layer, settings["format"] = _nvfp4(values, smoothed=storage == "nvfp4_awq"), "nvfp4"
    elif storage in w4a8.BITS:
        layer, settings["format"] = _w4a8(values, w4a8.BITS[storage]), storage
    elif storage == "fp8_by_row":
        scale, settings["format"] = _largest(values) / _LARGEST_FP8, "float8_e4m3fn"
        layer = {"weight": (values / scale).to(_FP8), "weight_scale": scale}
    else:
        if storage == "int8_convrot":
            settings |= {"convrot": True, "convrot_groupsize": _ROTATION}
            values = rotate(values, _ROTATION)
        scale = (_largest(values) if "convrot" in settings else _largest(values).amax()) / 127
        layer = {"weight": (values / scale).round_().to(torch.int8), "weight_scale": scale}
    return layer | {"comfy_quant": marker_tensor(settings)}


def quantised_state(
    state: Mapping[str, Tensor], storage: str, tables: bool = False
) -> dict[str, Tensor]:
    """The decoder's matrices (and token table, if `tables`) in `storage`, the rest as bf16."""
    entries: dict[str, Tensor] = {}
    for key, values in state.items():
        is_chosen = key.endswith("embed_tokens.weight") and tables
        if is_chosen or (re.search(r"_proj(_qkv|_z)?\.weight$", key) and "visual." not in key):
            layer = quantised_layer(values, storage)
            entries |= {key.removesuffix("weight") + suffix: each for suffix, each in layer.items()}
        else:
            entries[key] = values.bfloat16()
    return entries


def write_quantised(
    path: Path,
    recipes: Iterable[Recipe],
    storage: str,
    seed: int = 0,
    tables: bool = False,
    extras: Mapping[str, Tensor] | None = None,
) -> Path:
    """Stream `quantised_state` of the recipes to a file, holding one block at a time.

    Every block gets the values of the first, since rounding the largest model would take an hour.
    """
    recipes = list(recipes)
    shapes = {recipe.key: torch.empty(recipe.shape, device="meta") for recipe in recipes}
    outlines = quantised_state(shapes, storage, tables) | dict(extras or {})
    header = header_for([(key, each.dtype, each.shape) for key, each in outlines.items()], {})
    with path.open("wb") as file:
        file.write(encode_header(header))
        first_block: dict[str, dict[str, Tensor]] = {}
        for recipe in recipes:
            name, in_block = re.subn(r"layers\.[0-9]+", "", f"{recipe.key} {recipe.shape}")
            entries = first_block.get(name)
            entries = entries or quantised_state({recipe.key: recipe.make(seed)}, storage, tables)
            if in_block:
                first_block[name] = entries
            for each in entries.values():
                file.write(each.reshape(-1).view(torch.uint8).numpy().data)
        for each in (extras or {}).values():
            file.write(each.numpy().data)
    return path


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True).clamp_min_(1e-20)


def _nvfp4(values: Tensor, smoothed: bool) -> dict[str, Tensor]:
    layer, pad = {}, torch.nn.functional.pad
    if smoothed:
        phases = torch.arange(values.shape[1], device=values.device)
        layer["pre_quant_scale"] = phases.sin().exp2().bfloat16()  # from a half to two
        values = values / layer["pre_quant_scale"]
    values = pad(values, (0, -values.shape[1] % nvfp4.BLOCK, 0, -len(values) % 16))
    blocks = values.view(len(values), -1, nvfp4.BLOCK)
    steps = _largest(blocks) / max(nvfp4.VALUES)
    scale = steps.amax() / _LARGEST_FP8
    block_scales = (steps / scale).clamp_(2**-9, _LARGEST_FP8).to(_FP8)
    sizes = blocks.abs().div_(block_scales.float() * scale)
    # Codes are half a unit apart up to 2, one unit up to 4, and two units beyond.
    codes = torch.minimum(sizes + sizes.clamp_max(2), sizes.mul_(0.5).add_(4))
    codes = codes.round_().clamp_max_(7).to(torch.uint8).add_(blocks.signbit(), alpha=8).flatten(1)

    flat = block_scales.view(torch.uint8).flatten(1)
    flat = pad(flat, (0, -flat.shape[1] % nvfp4.TILE_BLOCKS, 0, -len(flat) % nvfp4.TILE_ROWS))
    tiles = flat.view(len(flat) // nvfp4.TILE_ROWS, 4, nvfp4.QUARTER, -1, nvfp4.TILE_BLOCKS)
    return layer | {
        "weight": codes[:, 1::2].add(codes[:, ::2], alpha=16),
        "weight_scale": tiles.permute(0, 3, 2, 1, 4).reshape(flat.shape).view(_FP8),
        "weight_scale_2": scale,
    }


def _w4a8(values: Tensor, bits: int) -> dict[str, Tensor]:
    """Four bits get a codebook, which is near the even one that the others have."""
    values, half = rotate(values, _ROTATION), 2 ** (bits - 1)
    scale = _largest(values) / 127
    groups = (values / scale).view(len(values), -1, 16)
    steps = (_largest(groups) / (half - 0.5)).clamp_min_(2**-9).to(_FP8)
    codes = (groups / steps.float()).round_().clamp_(-half, half - 1).add_(half).to(torch.uint8)
    planes = []
    for width in w4a8.PLANES[bits]:
        fields, codes = (codes % 2**width).view(len(values), -1, 8 // width), codes // 2**width
        planes.append(sum(each << at * width for at, each in enumerate(fields.unbind(-1))))
    book = torch.linspace(-7.9, 7.1, 16, device=values.device)
    return {
        "weight": torch.cat(planes, dim=1).view(torch.int8),  # type: ignore[arg-type]
        w4a8.GROUP_SCALES: steps[..., 0],
        w4a8.ROW_SCALES: scale[:, 0],
        **({w4a8.CODEBOOK: book} if bits == 4 else {}),
    }
