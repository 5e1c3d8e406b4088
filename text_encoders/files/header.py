"""The safetensors header.

The package's own reader maps files copy-on-write and gives no diagnosis. Its writer orders
metadata at random, and cannot write a tensor at a time.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import torch

METADATA = "__metadata__"
_LONGEST = 100_000_000  # the format's own limit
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
DTYPES: dict[str, torch.dtype] = {
    label: getattr(torch, name) for label, name in _TORCH_NAMES.items() if hasattr(torch, name)
}
_LABELS = {dtype: label for label, dtype in DTYPES.items()}

Header = dict[str, Any]
Outline = tuple[str, torch.dtype, tuple[int, ...]]  # a tensor's key, type and shape


def read_header(stream: BinaryIO) -> Header:
    """Leaves the stream at the data. Raises `EOFError`, or `ValueError` with the fault."""
    length = int.from_bytes(stream.read(8), "little")
    if length > _LONGEST:
        raise ValueError(f"its header claims to be {length:,} bytes long")
    if 8 + length > stream.seek(0, 2):
        raise EOFError
    stream.seek(8)
    try:
        return dict(json.loads(stream.read(length)))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError("its header is not valid JSON") from error


def header_for(tensors: Iterable[Outline], metadata: Mapping[str, str]) -> Header:
    """The header of tensors that will be written in this order."""
    header: Header = {METADATA: dict(metadata)}
    end = 0
    for key, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _LABELS[dtype], "shape": shape, "data_offsets": (start, end)}
    return header


def encode_header(header: Header, alignment: int = 8) -> bytes:
    """All that comes before the data, which then starts at a multiple of `alignment`."""
    text = canonical(header)
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text


def canonical(header: Header) -> bytes:
    return json.dumps(header, sort_keys=True, separators=(",", ":")).encode("ascii")
