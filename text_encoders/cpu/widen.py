"""Turn a few rows of a stored matrix into bf16 or fp32, quickly, on the CPU.

torch's own casts from fp8, and from fp16 to bf16, are not vectorised: they take 4 ns and 1 ns a
weight, where the passes here take 0.3 ns or less in all.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import buffers
from ..weights import StoredTensor

_E4M3 = torch.float8_e4m3fn
_E4M3_GAIN = 256.0  # both ways of moving its bits give a code's value / 256
_SCAN_ROWS = 256
_MOST_SUBNORMALS = 1 / 128  # of a matrix; listing more would cost more than it saves


@dataclass(frozen=True)
class _Subnormals:
    """The e4m3 codes of a matrix whose exponent is 0. A scaled file has about one in a thousand."""

    places: Tensor  # int32, ascending, in the flattened matrix
    values: Tensor  # bf16, divided by the gain


class Widener:
    """Multiply what is computed from its tiles by `gain`."""

    def __init__(self, stored: StoredTensor, dtype: torch.dtype) -> None:
        self._stored, self._dtype = stored, dtype
        self.gain = _E4M3_GAIN if stored.data.dtype == _E4M3 else 1.0

    @functools.cached_property
    def hides_nan(self) -> bool:
        """Whether the matrix holds e4m3's NaN (0x7F or 0xFF), which its tiles show as a number."""
        stored = self._stored
        codes = stored.data if stored.data.dtype == _E4M3 else None
        if stored.codebook is not None:
            codes = stored.block_scales
        if codes is None or codes.itemsize > 1:
            return False
        return bool(codes.view(torch.int8).amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF)

    def tiles(self, rows: int) -> Iterator[Tensor]:
        """`rows` rows at a time. A tile is valid until the next is asked for."""
        stored, dtype = self._stored, self._dtype
        if stored.data.dtype == dtype:
            yield from torch.split(stored.data, rows)
        elif self._subnormals is not None:
            yield from _e4m3_to_bf16(
                torch.split(stored.data.view(torch.int8), rows), self._subnormals
            )
        elif stored.block_scales is not None or stored.data.dtype == torch.int8:
            for start in range(0, stored.shape[0], rows):
                yield stored.dequantize(slice(start, start + rows), dtype, scaled=False)
        else:
            yield from _through_fp32(stored, rows, dtype)

    @functools.cached_property
    def _subnormals(self) -> _Subnormals | None:
        data = self._stored.data
        if (data.dtype, self._dtype) != (_E4M3, torch.bfloat16) or data.shape[1] % 8:
            return None
        found, allowed = [], data.numel() * _MOST_SUBNORMALS
        for start in range(0, len(data), _SCAN_ROWS):
            codes = data[start : start + _SCAN_ROWS].view(torch.uint8)
            # Searching eight bytes at a time is three times as fast.
            words = (codes & 0x78).eq_(0).flatten().view(torch.int64)
            hits = words.nonzero()[:, 0]
            bytes_ = words[hits].view(torch.uint8).nonzero()[:, 0]
            found.append(hits[bytes_ // 8] * 8 + bytes_ % 8 + start * data.shape[1])
            if (allowed := allowed - len(bytes_)) < 0:
                return None
        places = torch.cat(found)
        values = data.view(torch.uint8).flatten()[places].view(_E4M3).float() / _E4M3_GAIN
        return _Subnormals(places.int(), values.bfloat16())


def _e4m3_to_bf16(tiles: tuple[Tensor, ...], subnormals: _Subnormals) -> Iterator[Tensor]:
    """Three times as fast as the way through fp32, since it stays in 16 bits."""
    size = tiles[0].numel()
    bits = buffers.empty(*tiles[0].shape, dtype=torch.int16)
    floats = bits.view(torch.bfloat16)
    sign_and_digits, exponent_bias = torch.tensor([0x087F, 0x3800], dtype=torch.int16)
    counts = torch.bincount(subnormals.places // size, minlength=len(tiles)).tolist()
    places = torch.split(subnormals.places.long() % size, counts)
    for tile, at, values in zip(tiles, places, torch.split(subnormals.values, counts), strict=True):
        if len(tile) < len(bits):
            bits, floats = bits[: len(tile)], floats[: len(tile)]
        # s eeee mmm becomes s 0111eeee mmm0000, which is right unless eeee is 0.
        bits.copy_(tile).bitwise_and_(sign_and_digits)
        torch.add(exponent_bias, bits, alpha=1 << 4, out=bits)
        yield floats.put_(at, values)


def _through_fp32(stored: StoredTensor, rows: int, dtype: torch.dtype) -> Iterator[Tensor]:
    shape = min(rows, stored.shape[0]), stored.shape[1]
    whole = [buffers.empty(*shape, dtype=each) for each in (torch.int16, torch.float32)]
    for start in range(0, stored.shape[0], rows):
        tile = stored.data[start : start + rows]
        bits, floats = (buffer[: len(tile)] for buffer in whole)
        if stored.ggml_type is not None:
            tile = stored.dequantize(slice(start, start + rows), scaled=False)
        elif tile.dtype == _E4M3:
            # s eeee mmm becomes the fp16 s 0eeee mmm0000000, which is right for subnormals too.
            bits.copy_(tile.view(torch.int8)).mul_(1 << 7).bitwise_and_(~0x4000)
            tile = bits.view(torch.float16)
        elif tile.dtype == torch.float8_e5m2:  # the upper half of an fp16
            tile = bits.copy_(tile.view(torch.int8)).mul_(1 << 8).view(torch.float16)
        if tile.dtype != torch.float32:
            tile = floats.copy_(tile)
        yield tile if dtype == torch.float32 else bits.view(dtype).copy_(tile)
