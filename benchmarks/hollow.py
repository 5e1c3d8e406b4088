"""Stand-ins whose matrices are holes in a sparse file, for a simulated card that reads none."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..devtools.standins import Recipe
from ..text_encoders.files.header import encode_header, header_for
from ..text_encoders.weights import StoredTensor, nvfp4, saved_entries
from ..text_encoders.weights.gguf_blocks import packed_shape

_TABLES = ("embed_tokens", "shared", "relative_attention_bias", "lm_head", "visual.")
_ROTATION = 256  # the group size of the published int8_convrot files


def write_hollow(path: Path, recipes: Iterable[Recipe], storage: str, **extras: Tensor) -> Path:
    """`storage` is bf16, fp16, fp8, fp8_scaled, int8_convrot, nvfp4 or the name of a GGML type."""
    entries = dict(_entries(recipes, storage)) | extras
    header = header_for([(key, t.dtype, tuple(t.shape)) for key, t in entries.items()], {})
    with path.open("wb") as file:
        file.write(encode_header(header))
        for tensor in entries.values():
            if tensor.is_meta:
                file.seek(tensor.nbytes, 1)
            else:
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        file.truncate()
    return path


def _entries(recipes: Iterable[Recipe], storage: str) -> Iterator[tuple[str, Tensor]]:
    plain = torch.float16 if storage == "fp16" else torch.bfloat16
    for recipe in recipes:
        stored = StoredTensor(_hole(recipe.shape, plain), recipe.shape)
        if storage == "fp8" and len(recipe.shape) == 1:  # by which ComfyUI chooses its own type
            stored = StoredTensor(_hole(recipe.shape, torch.float8_e4m3fn), recipe.shape)
        is_matrix = len(recipe.shape) == 2 and not any(name in recipe.key for name in _TABLES)
        if is_matrix and storage not in ("bf16", "fp16"):
            stored = _quantised(recipe.shape, storage)
        for key, tensor in saved_entries(recipe.key, stored).items():
            if key.endswith("comfy_quant"):  # JSON may end in spaces, which keeps the rest aligned
                tensor = torch.nn.functional.pad(tensor, (0, -len(tensor) % 8), value=ord(" "))
            yield key, tensor


def _quantised(shape: tuple[int, ...], storage: str) -> StoredTensor:
    (rows, columns), one = shape, torch.ones(())
    if storage.startswith("fp8"):
        scale = one if storage == "fp8_scaled" else None
        return StoredTensor(_hole(shape, torch.float8_e4m3fn), shape, scale)
    if storage == "int8_convrot":
        return StoredTensor(_hole(shape, torch.int8), shape, torch.ones(rows), rotation=_ROTATION)
    if storage == "nvfp4":
        scales = _hole((nvfp4.scale_count(rows, columns),), torch.uint8).view(rows, -1)
        data = _hole((rows, columns // 2), torch.uint8)
        return StoredTensor(data, shape, one, block_scales=scales, smoothing=torch.ones(columns))
    packed = packed_shape(shape, storage)
    assert packed is not None
    return StoredTensor(_hole(packed, torch.uint8), shape, ggml_type=storage)


def _hole(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
