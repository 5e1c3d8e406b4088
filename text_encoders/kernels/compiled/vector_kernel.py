"""The kernel for a single token, such as the empty prompt's. It only waits for memory."""

import operator

from .code import F32, Code, vector
from .formats import FORMATS, RUN
from .layout import WORD, Arithmetic, VectorJob
from .vectors import folded

_ROWS = 4  # sums in flight, which hide the latency of an addition


def write_vector_product(code: Code, _: Arithmetic, element: str) -> None:
    """Each step of the range is a row. The arithmetic is fp32."""
    job, (values, size, read), floats = code.job(VectorJob), FORMATS[element], vector(F32, RUN)
    blocks = job.columns // values
    with code.loop(code.begin, code.end, _ROWS) as first:
        rows = [(first + row).at_most(code.end - 1) for row in range(_ROWS)]
        starts = [job.weights + row * blocks * size for row in rows]
        sums = [code.value(0, floats)] * _ROWS
        with code.loop(0, blocks, carried=sums) as block:
            token = job.token + block * (values * WORD)
            for row, start in enumerate(starts):
                (start + (block + blocks * _ROWS) * size).prefetch()
                for at, run in enumerate(read(start + block * size)):
                    sums[row] += run * (token + at * RUN * WORD).load(floats)
        for place, total in zip(rows, sums, strict=True):
            (job.out + place * WORD).store(folded(total, operator.add))
