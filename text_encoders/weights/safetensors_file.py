"""The safetensors header. The package's own reader offers no read-only mapping or diagnosis."""

import json
import math
from functools import partial
from typing import Any

import torch

from .contents import Contents, Entry, check_spans
from .disk import WeightFile
from .problems import cut_off, damaged

_LONGEST_HEADER = 100_000_000  # the format's own limit
_MOST_DIMENSIONS = 8
_TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES: dict[str, torch.dtype] = {
    label: getattr(torch, name) for label, name in _TORCH_NAMES.items() if hasattr(torch, name)
}


def read_safetensors(file: WeightFile) -> Contents:
    header, data_start = _read_header(file)
    metadata = header.pop("__metadata__", None)
    entries, spans = {}, []
    for key, record in header.items():
        dtype, shape, offset, length = _read_record(file, key, record)
        start = data_start + offset
        entries[key] = Entry(shape, dtype, partial(file.tensor, start, length, dtype, shape))
        spans.append((start, length, key))
    check_spans(file, spans)
    return Contents(file.name, entries, (file.stamp,), _layer_markers(file, metadata))


def _read_header(file: WeightFile) -> tuple[dict[str, Any], int]:
    with file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _LONGEST_HEADER:
            raise damaged(file.name, f"its header claims to be {length:,} bytes long")
        if 8 + length > file.size:
            raise cut_off(file.name, file.size)
        try:
            return dict(json.loads(stream.read(length))), 8 + length
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(file.name, "its header is not valid JSON") from error


def _read_record(
    file: WeightFile, key: str, record: object
) -> tuple[torch.dtype, tuple[int, ...], int, int]:
    """A tensor's dtype, shape, offset and length in bytes."""
    match record:
        case {"dtype": str(label), "shape": [*shape], "data_offsets": [start, end]} if (
            len(shape) <= _MOST_DIMENSIONS
            and all(type(number) is int and 0 <= number < 2**62 for number in (*shape, start, end))
            and math.prod(filter(None, shape)) < 2**62
            and start <= end
        ):
            length = end - start
        case _:
            raise damaged(file.name, f"its header's record of {key} is malformed")
    if label not in _DTYPES:
        # Raw bytes, which no encoder accepts. They may belong to another model in the same file.
        return torch.uint8, (length,), start, length
    if math.prod(shape) * _DTYPES[label].itemsize != length:
        raise damaged(file.name, f"its header gives {key} the shape {shape} but {length:,} bytes")
    return _DTYPES[label], tuple(shape), start, length


def _layer_markers(file: WeightFile, metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, dict) or "_quantization_metadata" not in metadata:
        return {}
    try:
        return dict(json.loads(metadata["_quantization_metadata"])["layers"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(file.name, "its header's _quantization_metadata is malformed") from error
