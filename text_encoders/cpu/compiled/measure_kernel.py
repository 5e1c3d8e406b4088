"""The kernel that finds the step to which int16 matmuls round a row, of weights or of tokens.

A row is scaled by its Euclidean length. The product of two rows is at most the product of their
lengths, so a whole row's sum fits 32 bits. No outlier may pass the largest int16 either.
"""

import operator

from .code import F32, I32, Code, Value, vector
from .formats import RUN
from .layout import INT16_LENGTH, WORD, Arithmetic, MeasureJob
from .stored_rows import StoredRows
from .vectors import folded

_LARGEST_LEVEL = 32767
_LEAST_SQUARE = 1e-24  # spares a row of zeros a division


def write_measure(code: Code, arithmetic: Arithmetic, element: str) -> None:
    """Each step of the range is a row."""
    job = code.job(MeasureJob)
    with code.loop(code.begin, code.end) as row:
        store_step(job, StoredRows(job, arithmetic, element), row)


def store_step(job: MeasureJob[Value], rows: StoredRows, row: Value) -> None:
    code = row.code
    # The sum of the squares, and the largest of them.
    found = [code.value(_LEAST_SQUARE, vector(F32, RUN)), code.value(0, vector(I32, RUN))]
    with rows.blocks(row, code.value(0), job.columns, found) as (_, runs):
        squares = [run * run for run in runs]
        found[0] += sum(squares[1:], squares[0])
        for square in squares:
            found[1] = found[1].at_least(square.cast("bitcast", I32))
    by_length = folded(found[0], operator.add) / INT16_LENGTH**2
    by_largest = folded(found[1], Value.at_least).cast("bitcast", F32) / _LARGEST_LEVEL**2
    # A NaN is kept, and so reaches the result.
    (job.row_steps + row * WORD).store(code.square_root(by_length.at_least(by_largest)))
