"""Dequantise GGUF's quantised blocks in plain torch, on any device.

Every format is `step * level + offset`, with one step and offset for each group of 16 or 32 levels.
The levels are unpacked as bytes, so that only the last two or three passes touch floats. Byte
offsets follow the block structures in llama.cpp's `ggml-common.h`. The rarer types are left to the
`gguf` package, which is slow and works on the CPU alone.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import buffers
from ..errors import WeightFileError
from .constants import constant, look_up

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Groups(NamedTuple):
    levels: Tensor  # 8-bit integers, [blocks, ...] in the order of the values
    steps: Tensor  # fp32 [blocks, groups]
    offsets: Tensor | None = None


def dequantize(blocks: Tensor, ggml_type: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Turn uint8 [rows, bytes] into [rows, columns]: llama.cpp's fp32 values, rounded once."""
    if (size := block_size(ggml_type)) is None:
        raise WeightFileError(
            f"GGUF type {ggml_type} cannot be dequantised. Use Q8_0 or a K-quant."
        )
    block_values, block_bytes = size
    rows, row_bytes = blocks.shape
    columns = row_bytes // block_bytes * block_values
    if blocks.numel() == 0:
        return blocks.new_empty((rows, columns), dtype=dtype)
    if ggml_type not in _FORMATS:
        return _through_gguf(blocks, ggml_type).to(blocks.device, dtype)
    levels, steps, offsets = _FORMATS[ggml_type][2](blocks.reshape(-1, block_bytes))
    if not blocks.is_cpu:  # one kernel, which computes in fp32. A CPU would make fp32 copies first
        out = torch.empty(rows, columns, dtype=dtype, device=blocks.device)
        _scale_into(out, _Groups(levels, steps, offsets))
        return out
    out = buffers.empty(rows, columns, device=blocks.device)
    values = out.view(levels.shape).copy_(levels).view(*steps.shape, -1).mul_(steps[..., None])
    if offsets is not None:
        values.add_(offsets[..., None])
    return out.to(dtype)


def _scale_into(out: Tensor, groups: _Groups) -> None:
    """A level times its step is exact in fp32, so a fused multiply and add moves no bit."""
    levels, steps, offsets = groups
    size = levels.numel() // steps.numel()
    if size <= levels.shape[-1]:
        levels = torch.unflatten(levels, -1, (-1, size))
        shape = *levels.shape[:-1], 1
    else:  # a group of IQ4 spans the last two dimensions
        shape = *levels.shape[:-2], 1, 1
    if offsets is None:
        torch.mul(levels, steps.view(shape), out=out.view(levels.shape))
    else:
        values = out.view(levels.shape)
        torch.addcmul(offsets.view(shape), levels, steps.view(shape), out=values)


@functools.cache
def block_size(ggml_type: str) -> tuple[int, int] | None:
    """The values and the bytes in a block, if the type can be dequantised."""
    if ggml_type in _FORMATS:
        return _FORMATS[ggml_type][:2]
    try:
        import gguf

        size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]
        _through_gguf(torch.zeros(1, size[1], dtype=torch.uint8, device="cpu"), ggml_type)
    except (ImportError, KeyError, NotImplementedError):
        return None
    return size


def packed_shape(shape: Sequence[int], ggml_type: str) -> tuple[int, int] | None:
    """The shape of the bytes that hold values of this shape, if its rows are whole blocks."""
    if (size := block_size(ggml_type)) is None or shape[-1] % size[0]:
        return None
    return math.prod(shape[:-1]), shape[-1] // size[0] * size[1]


def _through_gguf(blocks: Tensor, ggml_type: str) -> Tensor:
    import gguf

    packed = blocks.cpu().contiguous().numpy()
    return torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType[ggml_type]))


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _split(packed: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields: each run of bytes gives its lowest fields first, then the next.

    The result is a view, [blocks, runs, fields, run]: torch vectorises only long, contiguous loops.
    """
    fields = buffers.empty(8 // bits, *packed.shape, dtype=torch.uint8, device=packed.device)
    packed = packed.contiguous() if packed.shape[1] < 64 else packed
    torch.bitwise_right_shift(packed, constant(_shifts, packed.device, bits), out=fields)
    fields[:-1].bitwise_and_(2**bits - 1)
    return fields.view(len(fields), len(packed), -1, run).permute(1, 2, 0, 3)


def _shifts(bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8).view(-1, 1, 1)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    return _split(packed, bits, run).flatten(1)


def _centred(levels: Tensor, middle: int) -> Tensor:
    return levels.view(torch.int8).sub_(middle)


def _five_bit_levels(blocks: Tensor, offset: int) -> Tensor:
    """Q5_0 and Q5_1: a little-endian word of top bits, then the nibbles."""
    shifts = constant(_shifts, blocks.device, 1).flatten()
    top = (blocks[:, offset : offset + 4, None] >> shifts).bitwise_and_(1).flatten(1)
    return _fields(blocks[:, offset + 4 :], 4, 16).add_(top, alpha=16)


def _six_bit_steps_and_offsets(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_K and Q5_K. A matmul puts their bits together in one call, where shifts took a dozen."""
    masks, places = (constant(make, blocks.device) for make in (_six_bit_masks, _six_bit_places))
    pieces = (blocks[:, None, 4:16] & masks).flatten(1).float()
    units = blocks[:, :4].view(torch.float16)[..., None]
    both = (pieces @ places).view(-1, 2, 8).mul_(units)
    return both[:, 0], both[:, 1]


def _six_bit_masks() -> Tensor:
    low = torch.tensor([0x3F] * 8 + [0x0F] * 4, dtype=torch.uint8)
    return torch.stack([low, ~low])


def _six_bit_places() -> Tensor:
    """The last four steps, and floors, keep their top two bits above the first four."""
    # From [low or high piece, three runs of four bytes] to [steps or floors, first or last four].
    places = torch.zeros(2, 3, 2, 2)
    places[0, 0, 0, 0] = places[0, 1, 1, 0] = places[0, 2, 0, 1] = 1
    places[1, 0, 0, 1] = places[1, 1, 1, 1] = 1 / 4
    places[1, 2, 1, 1] = 1 / 16
    places[:, :, 1] *= -1  # an offset is a floor's negative
    return torch.kron(places.view(6, 4), torch.eye(4))


def _iq4_levels(packed: Tensor) -> Tensor:
    """Each run of 16 bytes holds the first 16 codes in its lower halves."""
    pairs = look_up(constant(_iq4_pairs, packed.device), packed).view(torch.int8)
    return pairs.view(len(packed), -1, 16, 2).transpose(2, 3)


def _iq4_pairs() -> Tensor:
    levels = torch.tensor(IQ4_LEVELS, dtype=torch.int8)
    return torch.cartesian_prod(levels, levels).flip(1).view(torch.int16).flatten()


def _q8_0(blocks: Tensor) -> _Groups:
    return _Groups(blocks[:, 2:].view(torch.int8), _half(blocks, 0))


def _q4_0(blocks: Tensor) -> _Groups:
    return _Groups(_centred(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0))


def _q4_1(blocks: Tensor) -> _Groups:
    return _Groups(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Tensor) -> _Groups:
    return _Groups(_centred(_five_bit_levels(blocks, 2), 16), _half(blocks, 0))


def _q5_1(blocks: Tensor) -> _Groups:
    return _Groups(_five_bit_levels(blocks, 4), _half(blocks, 0), _half(blocks, 2))


def _q2_k(blocks: Tensor) -> _Groups:
    steps, floors = blocks[:, :16] & 15, blocks[:, :16] >> 4
    levels = _fields(blocks[:, 16:80], 2, 32)
    return _Groups(levels, _half(blocks, 80) * steps, -_half(blocks, 82) * floors)


def _q3_k(blocks: Tensor) -> _Groups:
    levels = _fields(blocks[:, 32:96], 2, 32).add_(_fields(blocks[:, :32], 1, 32), alpha=4)
    steps = _fields(blocks[:, 96:104], 4, 8).add_(_fields(blocks[:, 104:108], 2, 4), alpha=16)
    return _Groups(_centred(levels, 4), _half(blocks, 108) * _centred(steps, 32))


def _q4_k(blocks: Tensor) -> _Groups:
    return _Groups(_split(blocks[:, 16:], 4, 32), *_six_bit_steps_and_offsets(blocks))


def _q5_k(blocks: Tensor) -> _Groups:
    levels = _fields(blocks[:, 48:], 4, 32).add_(_fields(blocks[:, 16:48], 1, 32), alpha=16)
    return _Groups(levels, *_six_bit_steps_and_offsets(blocks))


def _q6_k(blocks: Tensor) -> _Groups:
    low, high = _split(blocks[:, :128], 4, 64), _split(blocks[:, 128:192], 2, 32)
    levels = low.view(-1, 2, 2, 2, 32).add_(high.view(-1, 2, 2, 2, 32), alpha=16)
    return _Groups(_centred(levels, 32), _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


def _iq4_nl(blocks: Tensor) -> _Groups:
    return _Groups(_iq4_levels(blocks[:, 2:]), _half(blocks, 0))


def _iq4_xs(blocks: Tensor) -> _Groups:
    steps = _fields(blocks[:, 4:8], 4, 1).add_(_fields(blocks[:, 2:4], 2, 1), alpha=16)
    return _Groups(_iq4_levels(blocks[:, 8:]), _half(blocks, 0) * _centred(steps, 32))


# Values in a block, bytes in a block, and how to unpack it.
_FORMATS: dict[str, tuple[int, int, Callable[[Tensor], _Groups]]] = {
    "Q8_0": (32, 34, _q8_0),
    "Q4_0": (32, 18, _q4_0),
    "Q4_1": (32, 20, _q4_1),
    "Q5_0": (32, 22, _q5_0),
    "Q5_1": (32, 24, _q5_1),
    "Q2_K": (256, 84, _q2_k),
    "Q3_K": (256, 110, _q3_k),
    "Q4_K": (256, 144, _q4_k),
    "Q5_K": (256, 176, _q5_k),
    "Q6_K": (256, 210, _q6_k),
    "IQ4_NL": (32, 18, _iq4_nl),
    "IQ4_XS": (256, 136, _iq4_xs),
}
