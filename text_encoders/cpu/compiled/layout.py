"""What the kernels and their caller must agree on.

A word is 32 bits of a row: one fp32, two bf16, two int16 or four int8. A vector holds the same word
of `lanes` tokens, so a token's sums are added in one order, whatever stands beside it.
"""

from array import array
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

WORD = 4  # bytes
ROW_MULTIPLE, COLUMN_MULTIPLE = 16, 64  # of a matrix, so that its vectors are all full
GROUP_ROWS = 6  # times four vectors are 24 of AVX-512's 32 registers; times two, 12 of AVX2's 16
EVEN_TASK_ROWS = 48  # a multiple of the group and of the lanes
MOST_TASK_ROWS = 8 * EVEN_TASK_ROWS
TASK_TOKENS = 256
MOST_WORDS = 1024  # of a row at a time, so that a group takes 24 kB of the first-level cache
GROUP_STRIDE = MOST_WORDS * WORD + 64  # rows 4,096 bytes apart would share a set of that cache
GROUP_BYTES = GROUP_ROWS * GROUP_STRIDE
WORKER_BYTES = GROUP_BYTES + MOST_TASK_ROWS * TASK_TOKENS * WORD  # a group, and a task's sums
VECTOR_ROWS = ROW_MULTIPLE  # multiplied at once by a few tokens
VECTOR_WORDS = 256  # of each at a time, so that they take 17 kB of the first-level cache
VECTOR_STRIDE = VECTOR_WORDS * WORD + 64
VECTOR_BYTES = VECTOR_ROWS * VECTOR_STRIDE
QUAD = 4  # words in 128 bits, within which shuffles are cheapest
ROTATION_GROUP = 64  # channels that int8 mixes
INT16_LENGTH = 46000  # of a scaled row. The root of 2**31 is 46,340
INT16_MOST_COLUMNS = 1 << 18  # rounding them lengthens a row by at most 256
INT8_OFFSET = 128  # added to the weights, as the instruction wants one side unsigned

Number = TypeVar("Number")  # a tensor or an int to the caller, a `Value` in a kernel


class Arithmetic(NamedTuple):
    dtype: torch.dtype
    lanes: int  # 16 with AVX-512, 8 with AVX2
    vnni: str = ""  # for integers, as `hardware.vnni` gives it

    @property
    def adds_pairs(self) -> bool:
        """Whether two neighbouring products are first added in 16 bits, as int8 without VNNI is."""
        return self.dtype == torch.int8 and not self.vnni

    @property
    def per_word(self) -> int:
        return WORD // self.dtype.itemsize

    @property
    def panel_tokens(self) -> int:
        """How many tokens are multiplied at once."""
        return 64 if self.lanes == 16 else 16

    @property
    def most_vector_tokens(self) -> int:
        """How many tokens' sums for VECTOR_ROWS fit in the registers that shuffling leaves."""
        return 24 if self.lanes == 16 else 4


def job_numbers(job: object) -> "array[int]":
    """A job's fields, and after them the counter by which workers share its tasks."""
    return array("q", [n if type(n) is int else n.data_ptr() for n in vars(job).values()] + [0])


@dataclass
class RotateJob(Generic[Number]):
    source: Number  # fp32 [tokens, columns]
    out: Number  # the same
    columns: Number


@dataclass
class QuantizeJob(Generic[Number]):
    source: Number  # fp32 [tokens, columns]
    levels: Number  # int8 [tokens, columns]
    scales: Number  # fp32 [tokens]
    starts: Number  # int32 [tokens], which undo INT8_OFFSET
    columns: Number


@dataclass
class MeasureJob(Generic[Number]):
    weights: Number  # [rows, columns] as stored, or tokens
    block_scales: Number
    level_table: Number
    row_steps: Number  # fp32 [rows]: what one int16 level stands for
    columns: Number


@dataclass
class RoundJob(MeasureJob[Number]):
    levels: Number  # int16 [tokens, columns], in the order of `int16_pairs`


@dataclass
class PackJob(Generic[Number]):
    source: Number  # fp32 or integers [tokens, columns]
    packed: Number  # for each panel, words [columns / per word, its tokens]
    tokens: Number
    padded_tokens: Number  # a multiple of the lanes
    columns: Number


@dataclass
class QuadsJob(Generic[Number]):
    source: Number  # fp32 [tokens, columns]
    quads: Number  # as in `VectorJob.tokens`
    tokens: Number
    columns: Number


@dataclass
class MatmulJob(Generic[Number]):
    weights: Number  # [rows, columns] as stored
    packed: Number
    unpacked: Number  # integers [tokens, columns], of which those after the packed ones are read
    out: Number  # fp32 [tokens, rows]
    starts: Number  # words [padded tokens] from which each sum begins
    token_scales: Number  # fp32 [padded tokens]
    row_scales: Number  # fp32 [rows]
    scratch: Number  # WORKER_BYTES for each worker
    bounds: Number  # int64 [row tasks + 1]: the rows at which tasks begin
    row_tasks: Number
    rows: Number
    columns: Number
    tokens: Number
    packed_tokens: Number  # this and the next are multiples of the lanes
    padded_tokens: Number
    slice_columns: Number  # how many are multiplied before the next rows get their turn
    block_scales: Number  # of nvfp4 and W4A8
    level_table: Number  # of W4A8
    row_steps: Number  # for int16


@dataclass
class VectorJob(Generic[Number]):
    weights: Number  # [rows, columns] as stored
    tokens: Number  # words [columns / per word / QUAD, tokens, QUAD]
    out: Number  # fp32 [tokens, rows]
    row_scales: Number  # fp32 [rows]
    scratch: Number  # as for a matmul, of which each worker uses VECTOR_BYTES
    bounds: Number
    row_tasks: Number
    rows: Number
    columns: Number
    block_scales: Number
    level_table: Number


@dataclass
class StepJob(Generic[Number]):
    token: Number  # fp32 [columns]. The first two change between launches
    out: Number  # fp32 [rows]
    scratch: Number  # fp32 [workers, columns]
    weights: Number  # [rows, columns] as stored
    row_scales: Number
    bounds: Number
    row_tasks: Number
    columns: Number
    block_scales: Number
    level_table: Number


@dataclass
class AttentionJob(Generic[Number]):
    queries: Number  # fp32 [heads, rows, size]
    packed_keys: Number  # scaled, and packed as tokens of heads * size columns
    values: Number  # fp32 [heads, keys, size], with the strides below
    mask: Number  # fp32 [mask heads, rows, padded keys]
    out: Number  # like the queries
    scratch: Number  # fp32 [workers, GROUP_ROWS, padded keys]
    heads: Number
    mask_heads: Number
    rows: Number
    keys: Number
    padded_keys: Number  # a multiple of the panel
    size: Number
    head_stride: Number
    value_stride: Number


@dataclass
class StepAttentionJob(Generic[Number]):
    queries: Number  # fp32 [heads, size]
    keys: Number  # fp32 [key heads, seen, size], with the stride below
    values: Number  # the same
    out: Number  # like the queries
    scores: Number  # fp32 [heads, padded keys]
    seen: Number
    padded_keys: Number  # a multiple of the lanes, and more than `seen`
    head_stride: Number
    group: Number  # how many heads share their keys


@dataclass
class NormJob(Generic[Number]):
    source: Number  # fp32 [rows, columns]
    weight: Number  # fp32 [columns]
    out: Number  # like the source
    columns: Number


@dataclass
class RopeJob(Generic[Number]):
    source: Number  # fp32 [rows, heads, size]
    rotations: Number  # fp32 [rows, 2 * size], which start with the cosines and then the sines
    out: Number  # like the source, with the strides below
    heads: Number
    size: Number
    row_stride: Number
    head_stride: Number


@dataclass
class GateJob(Generic[Number]):
    gates: Number  # fp32 [rows, columns], which the result replaces
    values: Number  # the same shape
    columns: Number
