"""The floating-point kernel for a few tokens, such as an instruction or an empty prompt.

A vector holds the same word of several rows, where the matmul kernel's holds that of several
tokens. So no lane is spent on padding. Each sum is added in the same order in both kernels, and a
token has the same bits in either.
"""

import math

from .code import F32, I32, I64, Code, Value, vector
from .layout import (
    QUAD,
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


def write_vector_matmul(code: Code, arithmetic: Arithmetic, element: str, tokens: int) -> None:
    """Each step of the range is a worker."""
    job, lanes, per_word = code.job(VectorJob), arithmetic.lanes, arithmetic.per_word
    rows, words = StoredRows(job, arithmetic, element), vector(I32, lanes)
    widened, step = job.scratch + code.begin * VECTOR_BYTES, VECTOR_WORDS * per_word
    # The stored bytes of one word of all the rows, by which the next rows are fetched meanwhile.
    stored = math.ceil(VECTOR_ROWS * per_word * rows.format.size / rows.format.values)
    places = [(down, token) for down in range(0, VECTOR_ROWS, lanes) for token in range(tokens)]
    with code.each_unclaimed(job.row_tasks) as task:
        start, stop = ((job.bounds + task * 8 + at).load(I64) for at in (0, 8))
        with code.loop(start, stop, VECTOR_ROWS) as first:
            sums = [code.value(0, words)] * len(places)
            upcoming = rows.address(first + VECTOR_ROWS, code.value(0))
            with code.loop(0, job.columns, step, sums) as column:
                columns, done = (job.columns - column).at_most(step), column // per_word
                with code.loop(0, VECTOR_ROWS) as row:
                    rows.widen(first + row, column, columns, widened + row * VECTOR_STRIDE)
                with code.loop(0, columns // per_word, QUAD, sums) as word:
                    for at in range(0, QUAD * stored, LINE):
                        (upcoming + (done + word) * stored + at).prefetch()
                    quads = job.tokens + (done + word) * (tokens * WORD)
                    _add_quads(sums, widened + word * WORD, quads, arithmetic)
            for (down, token), total in zip(places, sums, strict=True):
                scales = (job.row_scales + (first + down) * WORD).load(vector(F32, lanes))
                out = job.out + (job.rows * token + first + down) * WORD
                out.store(total.cast("bitcast", F32) * scales)


def _add_quads(sums: list[Value], corner: Value, quads: Value, arithmetic: Arithmetic) -> None:
    """To `sums` [vectors of rows, tokens], add the products of four words of every token."""
    lanes = arithmetic.lanes
    tokens = len(sums) * lanes // VECTOR_ROWS
    for index in range(VECTOR_ROWS // lanes):
        for at, weights in enumerate(_quad_columns(corner + index * lanes * VECTOR_STRIDE, lanes)):
            for token, place in enumerate(range(index * tokens, (index + 1) * tokens)):
                word = quads.code.value(
                    (quads + (token * QUAD + at) * WORD).load(I32), weights.type
                )
                sums[place] = multiply_add(sums[place], weights, word, arithmetic)


def _quad_columns(corner: Value, lanes: int) -> list[Value]:
    """Four neighbouring words of `lanes` rows, as a vector for each word."""
    vectors = []
    for first in range(QUAD):  # loads gather every fourth row, which spares half of the shuffles
        rows = range(first, lanes, QUAD)
        quads = [(corner + row * VECTOR_STRIDE).load(vector(I32, QUAD)) for row in rows]
        while len(quads) > 1:
            both = range(2 * quads[0].type.count)
            quads = [a.shuffle(b, both) for a, b in zip(quads[::2], quads[1::2], strict=True)]
        vectors += quads
    zipped = [at - at % QUAD + at % QUAD // 2 + at % 2 * lanes for at in range(lanes)]
    for _ in range(2):  # as in `transposed`, but within each 128 bits
        vectors = [
            upper.shuffle(lower, [at + half for at in zipped])
            for upper, lower in zip(vectors[:2], vectors[2:], strict=True)
            for half in (0, 2)
        ]
    return vectors
