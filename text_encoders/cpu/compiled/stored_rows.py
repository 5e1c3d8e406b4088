"""Code that finds stored weights and turns them into the words that a matmul multiplies."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ...weights import nvfp4, w4a8
from .code import F32, I8, I32, Value, vector
from .formats import FORMATS, W4A8, Format
from .layout import INT8_OFFSET, WORD, Arithmetic, MatmulJob, MeasureJob, StepJob, VectorJob
from .vectors import bf16_pairs, int16_pairs

LINE = 64  # bytes of a cache line
_TILE_BYTES = nvfp4.TILE_ROWS * nvfp4.TILE_BLOCKS
_UNSIGNED = Format(LINE, LINE, lambda block: [block.load(vector(I8, LINE)) + INT8_OFFSET])
_PAIRED = Format(LINE // 2, LINE, lambda block: [block.load(vector(I32, LINE // 4))])

_AS_WORDS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class StoredRows:
    def __init__(
        self,
        job: MatmulJob[Value] | VectorJob[Value] | MeasureJob[Value] | StepJob[Value],
        arithmetic: Arithmetic,
        element: str,
    ) -> None:
        self._job, self._element = job, element
        self.format, self._rounds_to = FORMATS[element], arithmetic.dtype
        self.are_words = _AS_WORDS.get(element) == arithmetic.dtype  # and so need no widening
        if arithmetic.dtype == torch.int8:
            self.format = _UNSIGNED
        elif arithmetic.dtype == torch.bfloat16 and element == "bfloat16":
            self.format, self._rounds_to = _PAIRED, torch.float32
        self.row_bytes = self.bytes_of(job.columns)

    def bytes_of(self, columns: Value) -> Value:
        return columns // self.format.values * self.format.size

    def address(self, row: Value, column: Value) -> Value:
        return self._job.weights + row * self.row_bytes + self.bytes_of(column)

    def widen(self, row: Value, column: Value, columns: Value, target: Value) -> None:
        """Write part of a row to `target`."""
        if self._rounds_to == torch.int16:
            assert not isinstance(self._job, VectorJob | StepJob)
            step = (self._job.row_steps + row * WORD).load(F32)
        with self.blocks(row, column, columns) as (index, lines):
            if self._rounds_to == torch.int16:
                lines = int16_pairs(lines, step)
            elif self._rounds_to == torch.bfloat16:
                lines = bf16_pairs(lines)
            for at, line in enumerate(lines):
                (target + index * (len(lines) * LINE) + at * LINE).store(line)

    @contextlib.contextmanager
    def blocks(
        self, row: Value, column: Value, columns: Value, carried: list[Value] | None = None
    ) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over part of a row, which gives the index and the values of each block."""
        read = self.reader(row, column)
        with row.code.loop(0, columns // self.format.values, carried=carried) as index:
            yield index, read(index)

    def reader(self, row: Value, column: Value) -> Callable[[Value], list[Value]]:
        """It gives the values of a block of the row, by its index from the column on."""
        values, size, read = self.format
        source = self.address(row, column)
        scales = []
        if self._element == "nvfp4":
            scales = [self._scales(row + down, column) for down in (0, nvfp4.TILE_ROWS)]

        def block(index: Value) -> list[Value]:
            if scales:
                own, next_tile = (each + index * _TILE_BYTES for each in scales)
                next_tile.prefetch()
                return read(source + index * size, own)
            if self._element in W4A8:
                return read(*self._w4a8_parts(row, column + index * values))
            return read(source + index * size)

        return block

    def _w4a8_parts(self, row: Value, column: Value) -> tuple[list[Value], Value, Value]:
        job, (bits, group) = self._job, W4A8[self._element]
        planes, start = [], job.weights + row * self.row_bytes
        for width in w4a8.PLANES[bits]:
            planes.append(start + column // 8 * width)
            start += job.columns // 8 * width
        return planes, job.block_scales + (row * job.columns + column) // group, job.level_table

    def _scales(self, row: Value, column: Value) -> Value:
        tile = (row // nvfp4.TILE_ROWS * self._job.columns + column) // self.format.values
        place = row % nvfp4.QUARTER * 4 + row // nvfp4.QUARTER % 4
        return self._job.block_scales + tile * _TILE_BYTES + place * nvfp4.TILE_BLOCKS
