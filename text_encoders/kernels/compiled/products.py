"""Products of tensors through the compiled kernels."""

import functools
import math

import torch
from torch import Tensor

from ... import buffers
from .. import hardware
from . import layout
from .availability import why_not
from .layout import Arithmetic, PackJob, ProductJob, QuantizeJob, VectorJob

_SLICE_BYTES = 1 << 18  # of packed tokens, which are to stay in the second-level cache
_LARGEST_BLOCK = 256  # values in a block of any format


def suits(data: Tensor, columns: int, element: str, dtype: torch.dtype) -> bool:
    """Whether `multiply` takes these weights. `element` is a GGUF type or a dtype's name."""
    # With AMX, oneDNN has matrix instructions, which these kernels do not use.
    if why_not() is not None or (dtype != torch.float32 and hardware.cpu_has_amx()):
        return False
    from .formats import FORMATS

    if element not in FORMATS or not hardware.cpu_multiplies(dtype):
        return False
    values, size, _ = FORMATS[element]
    return (
        (element == "int8") == (dtype == torch.int8)
        and data.device == buffers.CPU
        and data.is_contiguous()
        and len(data) % layout.ROW_MULTIPLE == 0
        and columns % math.lcm(layout.COLUMN_MULTIPLE, values) == 0
        and data.nbytes == len(data) * columns // values * size > 0
    )


def multiply(
    x: Tensor, data: Tensor, element: str, dtype: torch.dtype, scale: Tensor | float
) -> Tensor:
    """[tokens, in] -> fp32 [tokens, out]. `scale` is one number, or one for each row of `data`."""
    from . import engine

    (tokens, columns), rows = x.shape, len(data)
    # The kernels get bare addresses, so no later step would notice a mistake.
    if not (x.device == data.device and tokens and suits(data, columns, element, dtype)):
        raise ValueError(f"Cannot multiply {tuple(x.shape)} by {element} {tuple(data.shape)}.")
    x, arithmetic = x.float().contiguous(), Arithmetic(dtype, hardware.vector_lanes())
    if tokens == 1 and dtype != torch.int8:
        out = buffers.empty(1, rows)
        vector = VectorJob(data, x, out, columns)
        engine.kernel("vector product", arithmetic, element).run(rows, vector)
        return out.mul_(scale)
    padded = math.ceil(tokens / arithmetic.lanes) * arithmetic.lanes
    starts, token_scales = x.new_zeros(padded, dtype=torch.int32), x.new_ones(padded)
    if dtype == torch.int8:
        levels = buffers.empty(tokens, columns, dtype=dtype)
        rounding = QuantizeJob(x, levels, token_scales, starts, columns)
        engine.kernel("quantize", arithmetic).run(tokens, rounding)
        x = levels

    out, workers = buffers.empty(padded, rows), torch.get_num_threads()
    bounds = _task_bounds(rows, workers)
    job = ProductJob(
        weights=data,
        packed=pack(x, padded, arithmetic),
        out=out,
        starts=starts,
        token_scales=token_scales,
        row_scales=out.new_ones(rows).mul_(scale),
        scratch=buffers.empty(workers, layout.WORKER_BYTES, dtype=torch.uint8),
        counter=bounds.new_zeros(1),
        bounds=bounds,
        row_tasks=len(bounds) - 1,
        rows=rows,
        columns=columns,
        padded_tokens=padded,
        slice_columns=_slice_words(padded) * arithmetic.per_word,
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


def _slice_words(tokens: int) -> int:
    words = _SLICE_BYTES // layout.WORD // min(tokens, layout.TASK_TOKENS)
    return min(words // _LARGEST_BLOCK * _LARGEST_BLOCK, layout.MOST_WORDS)


@functools.lru_cache(maxsize=64)
def _task_bounds(rows: int, workers: int) -> Tensor:
    """Tasks shrink towards the end, so that the workers finish together."""
    bounds, least = [0], layout.LEAST_TASK_ROWS
    while left := rows - bounds[-1]:
        share = max(left // (2 * workers * least), 1) * least
        bounds.append(bounds[-1] + min(share, layout.MOST_TASK_ROWS, left))
    return torch.tensor(bounds, dtype=torch.int64, device=buffers.CPU)
