"""Matmuls through the compiled kernels."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ... import buffers
from ...weights import nvfp4, w4a8
from .. import hardware
from . import layout
from .availability import why_not
from .launch import launch, prepare
from .layout import Arithmetic, MatmulJob, StepJob, VectorJob
from .operands import int16_steps, tokens_of

_SLICE_BYTES = 1 << 18  # of packed tokens, which are to stay in the second-level cache
_LARGEST_BLOCK = 256  # values in a block of any format
_SHUFFLE_TOKENS = 3  # the vector kernel's shuffles cost about as much as this many more tokens
# That kernel is compiled anew for each number of tokens, which a smaller matrix cannot repay.
_LEAST_VECTOR_WEIGHTS = 1 << 20


def takes(shape: tuple[int, ...], element: str, dtype: torch.dtype) -> bool:
    """Whether there is a kernel for such a matrix. `element` is a key of `formats.FORMATS`."""
    # With AMX, oneDNN has matrix instructions for two types, which these kernels do not use.
    if why_not() is not None or (dtype in (torch.bfloat16, torch.int8) and hardware.cpu_has_amx()):
        return False
    from .formats import FORMATS

    return (
        element in FORMATS
        and (dtype != torch.bfloat16 or hardware.cpu_has_bf16())
        and (dtype != torch.int8 or element == "int8")
        and (dtype != torch.int16 or shape[1] <= layout.INT16_MOST_COLUMNS)
        and shape[0] % layout.ROW_MULTIPLE == 0
        and shape[1] % math.lcm(layout.COLUMN_MULTIPLE, FORMATS[element].values) == 0
    )


def suits(data: Tensor, columns: int, element: str, dtype: torch.dtype) -> bool:
    """Whether a `Matrix` takes these weights."""
    rows = data.shape[0]
    if not takes((rows, columns), element, dtype):
        return False
    from .formats import FORMATS

    values, size, _ = FORMATS[element]
    is_whole = data.nbytes == rows * columns // values * size > 0
    return is_whole and data.device == buffers.CPU and data.is_contiguous()


class Matrix:
    """Stored weights, with what all their matmuls share. For int16, that takes reading them.

    `scale` is one number, or one for each row of `data`. The last three are as in `StoredTensor`.
    """

    def __init__(
        self,
        data: Tensor,
        columns: int,
        element: str,
        dtype: torch.dtype,
        scale: Tensor | float,
        block_scales: Tensor | None = None,
        rotation: int = 0,
        codebook: Tensor | None = None,
    ) -> None:
        self._data, self._element, self._rotation = data, element, rotation
        rows = data.shape[0]
        self._rows, self._columns = rows, columns
        # The kernels get bare addresses, so no later step would notice a mistake.
        if not (
            suits(data, columns, element, dtype)
            and _are_whole(element, block_scales, codebook, rows, columns)
            and columns % (rotation or 1) == 0
        ):
            raise ValueError(f"Cannot multiply {columns} columns by {element} {tuple(data.shape)}.")
        lanes = hardware.vector_lanes()
        vnni = "" if dtype.is_floating_point else hardware.vnni(lanes)
        self._arithmetic = Arithmetic(dtype, lanes, vnni)
        self._block_parts: dict[str, Tensor | int] = {
            "block_scales": 0 if block_scales is None else block_scales,
            "level_table": 0 if codebook is None else w4a8.level_table(codebook),
        }
        self._row_steps: Tensor | int = 0
        if dtype == torch.int16:
            self._row_steps = int16_steps(data, columns, element, self._block_parts)
            scale = self._row_steps * scale
        scale = torch.as_tensor(scale, dtype=torch.float32, device=buffers.CPU)
        self._row_scales = scale.expand(rows).contiguous()

    def multiply(self, x: Tensor) -> Tensor:
        """[tokens, in] -> fp32 [tokens, out]. A token's bits depend on no other, nor on threads."""
        rows, arithmetic = self._rows, self._arithmetic
        if not (x.is_cpu and x.shape[1:] == (self._columns,) and x.numel()):
            raise ValueError(f"Cannot multiply {tuple(x.shape)} by {rows, self._columns}.")
        tokens = tokens_of(x, arithmetic, self._rotation)
        count, padded, workers = tokens.count, tokens.padded, tokens.workers
        bounds, out = task_bounds(rows, workers), buffers.empty(count, rows)
        shared: dict[str, Tensor | int] = {
            "weights": self._data,
            **self._block_parts,
            "rows": rows,
            "columns": self._columns,
            "row_scales": self._row_scales,
            "bounds": bounds,
            "row_tasks": bounds.numel() - 1,
            "scratch": tokens.scratch,
            "out": out,
        }
        if _suits_vector_kernel(count, padded, rows * self._columns, arithmetic):
            vector = VectorJob(tokens=tokens.quads, **shared)
            launch("vector matmul", arithmetic, workers, vector, self._element, count)
            return out

        job = MatmulJob(
            packed=tokens.panels,
            unpacked=tokens.values,
            starts=tokens.starts,
            token_scales=tokens.scales,
            row_steps=self._row_steps,
            tokens=count,
            packed_tokens=tokens.in_panels,
            padded_tokens=padded,
            slice_columns=_slice_words(padded) * arithmetic.per_word,
            **shared,
        )
        launch("matmul", arithmetic, workers, job, self._element)
        return out

    def for_one_token(self, may_round: bool) -> Callable[[Tensor], Tensor]:
        """fp32 [1, in] -> [1, out]. Its sums have an order of their own, on any threads.

        All is worked out beforehand, since a token takes 250 of these and no thread can share that.
        """
        rows, columns, arithmetic = self._rows, self._columns, self._arithmetic
        workers = torch.get_num_threads()
        bounds, like = task_bounds(rows, workers), self._row_scales
        job: StepJob[Tensor | int] = StepJob(
            token=0,
            out=0,
            scratch=like.new_empty(workers, columns),
            weights=self._data,
            row_scales=self._row_scales,
            bounds=bounds,
            row_tasks=bounds.numel() - 1,
            columns=columns,
            **self._block_parts,
        )
        run = prepare("step", arithmetic, workers, job, self._element, may_round)

        def multiply(x: Tensor) -> Tensor:
            if not (x.is_cpu and x.shape == (1, columns) and x.dtype == arithmetic.dtype):
                raise ValueError(f"Cannot multiply {tuple(x.shape)} by {rows, columns}.")
            x = tokens_of(x, arithmetic, self._rotation).values if self._rotation else x
            run(x.contiguous(), out := like.new_empty(1, rows))
            return out

        return multiply


def _suits_vector_kernel(tokens: int, padded: int, weights: int, arithmetic: Arithmetic) -> bool:
    return (
        arithmetic.dtype.is_floating_point
        and tokens <= min(arithmetic.most_vector_tokens, padded - _SHUFFLE_TOKENS)
        and weights >= _LEAST_VECTOR_WEIGHTS
    )


def _are_whole(
    element: str, block_scales: Tensor | None, codebook: Tensor | None, rows: int, columns: int
) -> bool:
    from .formats import W4A8

    if element in W4A8:
        bits, group = W4A8[element]
        if codebook is None or codebook.shape != (2**bits,) or not codebook.is_cpu:
            return False
        count = rows * columns // group
    elif element == "nvfp4":
        count = nvfp4.scale_count(rows, columns)
    else:
        return True
    return (
        block_scales is not None
        and block_scales.device == buffers.CPU
        and block_scales.is_contiguous()
        and block_scales.nbytes >= count
    )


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
