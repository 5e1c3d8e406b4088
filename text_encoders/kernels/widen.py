"""Turn a few rows of a stored matrix into bf16 or fp32, quickly, on the CPU."""

import torch
from torch import Tensor

from ..weights import StoredTensor
from ..weights.gguf_blocks import dequantize

# An e4m3 code, sign-extended and shifted left by 7, holds its sign in bits 15 and 14 and the rest
# where fp16 keeps its low exponent and top mantissa bits. Clearing bit 14 leaves an fp16 of the
# code's value / 256, subnormals included: the exponent biases are 7 and 15.
_E4M3_SHIFT, _E4M3_MASK, _E4M3_GAIN = 7, ~0x4000, 256.0
_E5M2_SHIFT = 8  # e5m2 is the upper half of an fp16


class Widener:
    """Widens tiles of at most `tile_rows` rows into one buffer. Multiply results by `gain`.

    torch's own casts from fp8, and from fp16 to bf16, are not vectorised: they take 4 ns and 1 ns
    a weight, where the passes here take 0.3 ns in all.
    """

    def __init__(self, stored: StoredTensor, dtype: torch.dtype, tile_rows: int) -> None:
        self._stored, self._dtype = stored, dtype
        self.gain = _E4M3_GAIN if stored.data.dtype == torch.float8_e4m3fn else 1.0
        shape = (tile_rows, stored.shape[1])
        self._bits = torch.empty(shape, dtype=torch.int16)
        self._floats = torch.empty(shape, dtype=torch.float32)

    def __call__(self, start: int, stop: int) -> Tensor:
        """Rows `start` to `stop`, valid until the next call."""
        tile = self._stored.data[start:stop]
        if self._stored.ggml_type is not None:
            return dequantize(tile, self._stored.ggml_type, self._dtype)
        if tile.dtype == self._dtype:
            return tile
        bits, floats = self._bits[: len(tile)], self._floats[: len(tile)]
        if tile.dtype == torch.float8_e4m3fn:
            bits.copy_(tile.view(torch.int8)).mul_(1 << _E4M3_SHIFT).bitwise_and_(_E4M3_MASK)
            tile = bits.view(torch.float16)
        elif tile.dtype == torch.float8_e5m2:
            tile = bits.copy_(tile.view(torch.int8)).mul_(1 << _E5M2_SHIFT).view(torch.float16)
        if tile.dtype != torch.float32:
            tile = floats.copy_(tile)
        return tile if self._dtype == torch.float32 else bits.view(self._dtype).copy_(tile)


def hides_nan(stored: StoredTensor) -> bool:
    """Whether the matrix holds e4m3's NaN (0x7F or 0xFF), which `Widener` reads as a number."""
    if stored.data.dtype != torch.float8_e4m3fn:
        return False
    signed, unsigned = stored.data.view(torch.int8), stored.data.view(torch.uint8)
    return bool(signed.amax() == 0x7F or unsigned.amax() == 0xFF)
