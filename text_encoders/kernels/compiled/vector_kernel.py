"""The kernel for a single token, such as the empty prompt's.

A vector holds the same word of several rows, where the product kernel's holds that of several
tokens. Each sum is so added in the same order, and a token has the same bits alone as in company.
"""

import math

from .code import I32, I64, Code, Value, vector
from .layout import (
    VECTOR_BYTES,
    VECTOR_ROWS,
    VECTOR_STRIDE,
    VECTOR_WORDS,
    WORD,
    Arithmetic,
    VectorJob,
)
from .stored_rows import LINE, StoredRows
from .vectors import multiply_add

_QUAD = 4  # words in 128 bits, within which shuffles are cheapest


def write_vector_product(code: Code, arithmetic: Arithmetic, element: str) -> None:
    """Each step of the range is a worker."""
    job, lanes, per_word = code.job(VectorJob), arithmetic.lanes, arithmetic.per_word
    rows, words = StoredRows(job, arithmetic, element), vector(I32, lanes)
    widened, step = job.scratch + code.begin * VECTOR_BYTES, VECTOR_WORDS * per_word
    # The stored bytes of one word of all the rows, by which the next rows are fetched meanwhile.
    stored = math.ceil(VECTOR_ROWS * per_word * rows.format.size / rows.format.values)
    with code.each_unclaimed(job.counter, job.row_tasks) as task:
        start, stop = ((job.bounds + task * 8 + at).load(I64) for at in (0, 8))
        with code.loop(start, stop, VECTOR_ROWS) as first:
            sums = [code.value(0, words)] * (VECTOR_ROWS // lanes)
            upcoming = rows.address(first + VECTOR_ROWS, code.value(0))
            with code.loop(0, job.columns, step, sums) as column:
                columns, done = (job.columns - column).at_most(step), column // per_word
                with code.loop(0, VECTOR_ROWS) as row:
                    rows.widen(first + row, column, columns, widened + row * VECTOR_STRIDE)
                with code.loop(0, columns // per_word, _QUAD, sums) as word:
                    for at in range(0, _QUAD * stored, LINE):
                        (upcoming + (done + word) * stored + at).prefetch()
                    token = job.token + (done + word) * WORD
                    _add_quad(sums, widened + word * WORD, token, arithmetic)
            for index, total in enumerate(sums):
                (job.out + (first + index * lanes) * WORD).store(total)


def _add_quad(sums: list[Value], corner: Value, token: Value, arithmetic: Arithmetic) -> None:
    lanes = arithmetic.lanes
    for index in range(len(sums)):
        for at, weights in enumerate(_quad_columns(corner + index * lanes * VECTOR_STRIDE, lanes)):
            word = token.code.value((token + at * WORD).load(I32), weights.type)
            sums[index] = multiply_add(sums[index], weights, word, arithmetic)


def _quad_columns(corner: Value, lanes: int) -> list[Value]:
    """Four neighbouring words of `lanes` rows, as a vector for each word."""
    vectors = []
    for first in range(_QUAD):  # loads gather every fourth row, which spares half of the shuffles
        rows = range(first, lanes, _QUAD)
        quads = [(corner + row * VECTOR_STRIDE).load(vector(I32, _QUAD)) for row in rows]
        while len(quads) > 1:
            both = range(2 * quads[0].type.count)
            quads = [a.shuffle(b, both) for a, b in zip(quads[::2], quads[1::2], strict=True)]
        vectors += quads
    zipped = [at - at % _QUAD + at % _QUAD // 2 + at % 2 * lanes for at in range(lanes)]
    for _ in range(2):  # as in `transposed`, but within each 128 bits
        vectors = [
            upper.shuffle(lower, [at + half for at in zipped])
            for upper, lower in zip(vectors[:2], vectors[2:], strict=True)
            for half in (0, 2)
        ]
    return vectors
