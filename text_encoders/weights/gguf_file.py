"""The GGUF header.

`gguf.GGUFReader` builds arrays for each of the 300,000 strings of a llama.cpp tokenizer, which
takes seconds. This reader steps over them, and takes the format's constants from that package.
"""

import math
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, BinaryIO

import torch

from ..errors import UnsupportedFormat, UnusableFile
from ..files.mapping import WeightFile
from .contents import Contents, Listing, check_spans
from .problems import cut_off, damaged

_LONGEST_HEADER = 64 * 1024**2  # Gemma's takes 7 MB
_MOST_RECORDS = 65536
_MOST_DIMENSIONS = 5  # GGML has four; some converters keep a video patch embedding's five
_DEEPEST_ARRAY = 8
# ComfyUI-GGUF's converter reshapes a matrix to rows of 256 for the K-quants, and notes its shape.
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_CHUNK = 256 * 1024
_LENGTH = struct.Struct("<Q")
_PLAIN_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
# The `struct` codes of GGUF's value types, by their numbers. 8 and 9 are strings and arrays.
_SCALARS = {number: f"<{code}" for number, code in enumerate("BbHhIif?..Qqd") if code != "."}


@dataclass(frozen=True)
class Array:
    """A long setting, which is unpacked only when it is iterated."""

    layout: str | None  # of an item. None for a string, which is given as bytes
    data: bytes

    def __iter__(self) -> Iterator[Any]:
        if self.layout:
            yield from (item for (item,) in struct.iter_unpack(self.layout, self.data))
            return
        end = 0
        while (start := end + 8) <= len(self.data):
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            yield self.data[start:end]


def read_gguf(file: WeightFile) -> Contents:
    gguf = _import_gguf(file)
    with file.open() as stream:
        header = _Header(file, stream, gguf)
        version, tensor_count, setting_count = header.unpack("<4xIQQ")
        if version not in (2, 3):
            raise UnsupportedFormat(
                f"{file.name} is not a little-endian GGUF file of version 2 or 3, the kinds that "
                "can be read."
            )
        if max(tensor_count, setting_count) > _MOST_RECORDS:
            raise damaged(file.name, "its header claims an impossible number of records")
        settings = {header.string(): header.value() for _ in range(setting_count)}
        records = [header.tensor_record() for _ in range(tensor_count)]

    alignment = settings.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment <= 0:
        raise damaged(file.name, "its header gives an impossible alignment")
    data_start = header.position + -header.position % alignment
    entries = {}
    for name, shape, type_number, offset in records:
        if offset % alignment:
            raise damaged(file.name, f"its header puts {name} at an unaligned offset")
        original = settings.get(_ORIGINAL_SHAPE + name)
        entries[name] = _entry(file, gguf, name, shape, original, type_number, data_start + offset)
    check_spans(file, entries)
    return Contents(file.name, entries, (file.stamp,), is_gguf=True, gguf_settings=settings)


def _import_gguf(file: WeightFile) -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise UnusableFile(
            f"{file.name} is a GGUF file, and the gguf package is not installed. Run "
            f'"{sys.executable}" -m pip install gguf, or use a safetensors file.'
        ) from error
    return gguf


def _entry(
    file: WeightFile,
    gguf: ModuleType,
    name: str,
    shape: tuple[int, ...],
    original_shape: object,
    type_number: int,
    start: int,
) -> Listing:
    if type_number not in gguf.GGML_QUANT_SIZES:
        raise UnsupportedFormat(
            f"{file.name} stores {name} as GGML type {type_number}, which the installed gguf "
            "package does not know. Use a Q8_0 or K-quant file."
        )
    type_name = gguf.GGMLQuantizationType(type_number).name
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[type_number]
    dtype, count = _PLAIN_DTYPES.get(type_name), math.prod(shape)
    is_whole = dtype or (shape and count and shape[-1] % block_values == 0)
    if not is_whole or math.prod(filter(None, shape)) >= 2**62:
        raise damaged(file.name, f"{name} cannot have the shape {list(shape)} as {type_name}")
    length, rows = count // block_values * block_bytes, math.prod(shape[:-1])
    if isinstance(original_shape, tuple) and original_shape:
        are_lengths = all(type(each) is int and each > 0 for each in original_shape)
        if not are_lengths or math.prod(original_shape) != count:
            raise damaged(file.name, f"its header gives {name} two shapes of different sizes")
        shape = original_shape
        if shape[-1] % block_values == 0:
            rows = math.prod(shape[:-1])
    span = range(start, start + length)
    if dtype:
        load = partial(file.tensor, start, length, dtype, shape)
        return Listing(shape, dtype, load, None, file.path, span)
    load = partial(file.tensor, start, length, torch.uint8, (rows, length // rows))
    return Listing(shape, torch.uint8, load, type_name, file.path, span)


class _Header:
    """A cursor that reads the file only as far as the header turns out to go."""

    def __init__(self, file: WeightFile, stream: BinaryIO, gguf: ModuleType) -> None:
        self.position = 0
        self._file, self._stream, self._bytes = file, stream, bytearray()
        self._types = gguf.GGUFValueType

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self._bytes, self._advance(struct.calcsize(layout)))

    def string(self) -> str:
        start = self._advance(*self.unpack("<Q"))
        return self._bytes[start : self.position].decode(errors="replace")

    def value(self) -> object:
        """A setting's value. An array that could be a shape is a tuple."""
        (value_type,) = self.unpack("<I")
        if value_type == self._types.STRING:
            return self.string()
        if value_type != self._types.ARRAY:
            return self.unpack(self._scalar_layout(value_type))[0]
        return self._array()

    def _array(self, depth: int = 0) -> tuple[Any, ...] | Array | None:
        item_type, count = self.unpack("<IQ")
        start, layout = self.position, None
        if item_type == self._types.STRING:
            self._skip_strings(count)
        elif item_type == self._types.ARRAY and depth < _DEEPEST_ARRAY:
            self._read_to(self.position + 12 * count)  # each has a type and a length
            for _ in range(count):
                self._array(depth + 1)
            return None
        elif count <= _MOST_DIMENSIONS:
            return tuple(self.unpack(self._scalar_layout(item_type))[0] for _ in range(count))
        else:
            layout = self._scalar_layout(item_type)
            self._advance(count * struct.calcsize(layout))
        return Array(layout, bytes(self._bytes[start : self.position]))

    def tensor_record(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape in torch's order, type and offset."""
        name, (rank,) = self.string(), self.unpack("<I")
        if rank > _MOST_DIMENSIONS:
            raise damaged(self._file.name, f"its header gives {name} {rank} dimensions")
        *shape, type_number, offset = self.unpack(f"<{rank}QIQ")
        return name, tuple(reversed(shape)), type_number, offset

    def _scalar_layout(self, value_type: int) -> str:
        if value_type not in _SCALARS:
            raise damaged(self._file.name, f"its header has a value of unknown type {value_type}")
        return _SCALARS[value_type]

    def _skip_strings(self, count: int) -> None:
        self._read_to(self.position + 8 * count)
        # This loop is most of the time that opening takes, hence the local names.
        position, data, length_at = self.position, self._bytes, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self._read_to(position + 8)
            position += 8 + length_at(data, position)[0]
        self._advance(position - self.position)

    def _advance(self, length: int) -> int:
        """Step over some bytes, and return where they start."""
        start, self.position = self.position, self.position + length
        self._read_to(self.position)
        return start

    def _read_to(self, end: int) -> None:
        if end > _LONGEST_HEADER:
            raise damaged(self._file.name, f"its header claims to be over {end:,} bytes long")
        if len(self._bytes) < end <= self._file.size:
            self._bytes += self._stream.read(end - len(self._bytes) + _CHUNK)
        if end > len(self._bytes):
            raise cut_off(self._file.name, self._file.size)
