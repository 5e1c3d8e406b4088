"""The tensors that a safetensors header lists, checked against each other and the file."""

import json
import math
from functools import partial
from typing import Any

import torch

from ..files.header import DTYPES, METADATA, read_header
from ..files.mapping import WeightFile
from .contents import Contents, Listing, check_spans
from .problems import cut_off, damaged, unknown_marker

_MOST_DIMENSIONS = 8


def read_safetensors(file: WeightFile) -> Contents:
    with file.open() as stream:
        try:
            header, data_start = read_header(stream), stream.tell()
        except EOFError:
            raise cut_off(file.name, file.size) from None
        except ValueError as error:
            raise damaged(file.name, str(error)) from error
    metadata = header.pop(METADATA, None)
    entries = {}
    for key, record in header.items():
        dtype, shape, offset, length = _read_record(file, key, record)
        start = data_start + offset
        load = partial(file.tensor, start, length, dtype, shape)
        entries[key] = Listing(shape, dtype, load, None, file.path, range(start, start + length))
    check_spans(file, entries)
    return Contents(file.name, entries, (file.stamp,), _layer_markers(file, metadata))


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
    if label not in DTYPES:
        # Raw bytes, which no encoder accepts. They may belong to another model in the same file.
        return torch.uint8, (length,), start, length
    if math.prod(shape) * DTYPES[label].itemsize != length:
        raise damaged(file.name, f"its header gives {key} the shape {shape} but {length:,} bytes")
    return DTYPES[label], tuple(shape), start, length


def _layer_markers(file: WeightFile, metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, dict) or "_quantization_metadata" not in metadata:
        return {}
    text = metadata["_quantization_metadata"]
    try:
        return dict(json.loads(text)["layers"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise unknown_marker(file.name, "its header", text) from error
