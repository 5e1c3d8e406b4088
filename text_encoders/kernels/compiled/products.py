"""Products of tensors through the compiled kernels."""

import ctypes
import functools
import math

import torch
from torch import Tensor

from ... import buffers
from ...weights import nvfp4
from .. import hardware
from . import layout
from .availability import why_not
from .layout import Arithmetic, PackJob, ProductJob, QuantizeJob, RotateJob, VectorJob

_SLICE_BYTES = 1 << 18  # of packed tokens, which are to stay in the second-level cache
_LARGEST_BLOCK = 256  # values in a block of any format
_SHUFFLE_TOKENS = 3  # the vector kernel's shuffles cost about as much as this many more tokens
# That kernel is compiled anew for each number of tokens, which a smaller matrix cannot repay.
_LEAST_VECTOR_WEIGHTS = 1 << 20


def takes(shape: tuple[int, ...], element: str, dtype: torch.dtype) -> bool:
    """Whether there is a kernel for such a matrix. `element` is a key of `formats.FORMATS`."""
    # With AMX, oneDNN has matrix instructions, which these kernels do not use.
    if why_not() is not None or (dtype != torch.float32 and hardware.cpu_has_amx()):
        return False
    from .formats import FORMATS

    return (
        element in FORMATS
        and (dtype != torch.bfloat16 or hardware.cpu_has_bf16())
        and (dtype != torch.int8 or element == "int8")
        and shape[0] % layout.ROW_MULTIPLE == 0
        and shape[1] % math.lcm(layout.COLUMN_MULTIPLE, FORMATS[element].values) == 0
    )


def suits(data: Tensor, columns: int, element: str, dtype: torch.dtype) -> bool:
    """Whether `multiply` takes these weights."""
    rows = data.shape[0]
    if not takes((rows, columns), element, dtype):
        return False
    from .formats import FORMATS

    values, size, _ = FORMATS[element]
    is_whole = data.nbytes == rows * columns // values * size > 0
    return is_whole and data.device == buffers.CPU and data.is_contiguous()


def multiply(
    x: Tensor,
    data: Tensor,
    element: str,
    dtype: torch.dtype,
    scale: Tensor | float,
    block_scales: Tensor | None = None,
    rotation: int = 0,
) -> Tensor:
    """[tokens, in] -> fp32 [tokens, out]. A token's bits depend on no other, nor on the threads.

    `scale` is one number, or one for each row of `data`. The next two are as in `StoredTensor`.
    """
    from . import engine

    (tokens, columns), rows = x.shape, data.shape[0]
    # The kernels get bare addresses, so no later step would notice a mistake.
    if not (
        x.device == data.device
        and tokens
        and suits(data, columns, element, dtype)
        and columns % (rotation or 1) == 0
        and (element != "nvfp4" or _are_whole(block_scales, rows, columns))
    ):
        raise ValueError(f"Cannot multiply {tuple(x.shape)} by {element} {tuple(data.shape)}.")
    lanes, workers = hardware.vector_lanes(), torch.get_num_threads()
    arithmetic = Arithmetic(dtype, lanes, hardware.vnni(lanes) if dtype == torch.int8 else "")
    x, bounds, counter = x.float().contiguous(), task_bounds(rows, workers), ctypes.c_int64()
    if rotation and dtype != torch.int8:
        source, x = x, buffers.like(x)
        engine.kernel("rotate", arithmetic, rotation).run(tokens, RotateJob(source, x, columns))
    shared: dict[str, Tensor | int] = {
        "weights": data,
        "block_scales": 0 if block_scales is None else block_scales,
        "rows": rows,
        "columns": columns,
        "counter": ctypes.addressof(counter),
        "bounds": bounds,
        "row_tasks": bounds.numel() - 1,
    }
    padded = math.ceil(tokens / lanes) * lanes
    if _suits_vector_kernel(tokens, padded, rows * columns, arithmetic):
        out = buffers.empty(tokens, rows)
        quads = x.view(tokens, -1, layout.QUAD * arithmetic.per_word).transpose(0, 1)
        quads = buffers.empty(*quads.shape, dtype=dtype).copy_(quads)
        scratch = buffers.empty(workers, layout.VECTOR_BYTES, dtype=torch.uint8)
        vector = VectorJob(tokens=quads, out=out, scratch=scratch, **shared)
        engine.kernel("vector product", arithmetic, element, tokens).run(workers, vector)
        return out.mul_(scale)

    starts, token_scales = _zeros_and_ones(padded)
    if dtype == torch.int8:
        starts, token_scales = starts.clone(), token_scales.clone()
        levels = buffers.empty(tokens, columns, dtype=dtype)
        rounding = QuantizeJob(x, levels, token_scales, starts, columns)
        engine.kernel("quantize", arithmetic, rotation).run(tokens, rounding)
        x = levels
    out = buffers.empty(padded, rows)
    job = ProductJob(
        packed=pack(x, padded, arithmetic),
        out=out,
        starts=starts,
        token_scales=token_scales,
        row_scales=torch.as_tensor(scale, dtype=out.dtype, device=out.device)
        .expand(rows)
        .contiguous(),
        scratch=buffers.empty(workers, layout.WORKER_BYTES, dtype=torch.uint8),
        padded_tokens=padded,
        slice_columns=_slice_words(padded) * arithmetic.per_word,
        **shared,
    )
    engine.kernel("product", arithmetic, element).run(workers, job)
    return out[:tokens]


def pack(x: Tensor, padded_tokens: int, arithmetic: Arithmetic) -> Tensor:
    """Contiguous fp32 or int8 [tokens, columns], laid out as the kernels read it."""
    from . import engine

    tokens, columns = x.shape
    packed = buffers.empty(padded_tokens, columns, dtype=arithmetic.dtype)
    steps = columns // arithmetic.per_word // arithmetic.lanes
    engine.kernel("pack", arithmetic).run(steps, PackJob(x, packed, tokens, padded_tokens, columns))
    return packed


def _suits_vector_kernel(tokens: int, padded: int, weights: int, arithmetic: Arithmetic) -> bool:
    return (
        arithmetic.dtype != torch.int8
        and tokens <= min(arithmetic.most_vector_tokens, padded - _SHUFFLE_TOKENS)
        and weights >= _LEAST_VECTOR_WEIGHTS
    )


def _are_whole(block_scales: Tensor | None, rows: int, columns: int) -> bool:
    return (
        block_scales is not None
        and block_scales.device == buffers.CPU
        and block_scales.is_contiguous()
        and block_scales.nbytes >= nvfp4.scale_count(rows, columns)
    )


@functools.lru_cache(maxsize=64)
def _zeros_and_ones(count: int) -> tuple[Tensor, Tensor]:
    ones = torch.ones(count, dtype=torch.float32, device=buffers.CPU)
    return torch.zeros_like(ones, dtype=torch.int32), ones


def _slice_words(tokens: int) -> int:
    words = _SLICE_BYTES // layout.WORD // min(tokens, layout.TASK_TOKENS)
    return min(words // _LARGEST_BLOCK * _LARGEST_BLOCK, layout.MOST_WORDS)


@functools.lru_cache(maxsize=64)
def task_bounds(rows: int, workers: int) -> Tensor:
    """Tasks shrink towards the end, so that even workers of unequal speed finish together."""
    bounds, even = [0], layout.EVEN_TASK_ROWS
    while left := rows - bounds[-1]:
        # Half of an even share. The smallest tasks waste two rows of their last group.
        share = round(left / (2 * workers * even)) * even or layout.ROW_MULTIPLE
        bounds.append(bounds[-1] + min(share, layout.MOST_TASK_ROWS, left))
    return torch.tensor(bounds, dtype=torch.int64, device=buffers.CPU)
