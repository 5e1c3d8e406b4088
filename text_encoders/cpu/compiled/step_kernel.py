"""The fp32 kernel for one written token. Weights go from memory to the sums, without a stop."""

import functools
import operator

from .code import F32, I64, Code, vector
from .formats import RUN
from .layout import WORD, Arithmetic, StepJob
from .stored_rows import LINE, StoredRows
from .vectors import folded

_AHEAD = 2048  # bytes. The CPU's own prefetching stops at the end of each page
_SUMS = 4  # so that no addition waits for the one before


def write_step(code: Code, arithmetic: Arithmetic, element: str) -> None:
    """Each step of the range is a worker."""
    job, floats = code.job(StepJob), vector(F32, RUN)
    rows = StoredRows(job, arithmetic, element)
    values, size, _ = rows.format
    with code.each_unclaimed(job.row_tasks) as task:
        start, stop = ((job.bounds + task * 8 + at).load(I64) for at in (0, 8))
        with code.loop(start, stop) as row:
            sums, ahead = [code.value(0, floats)] * _SUMS, rows.address(row, code.value(0)) + _AHEAD
            with rows.blocks(row, code.value(0), job.columns, sums) as (index, runs):
                for at in range(0, size, LINE):
                    (ahead + index * size + at).prefetch()
                for at, run in enumerate(runs):
                    token = (job.token + index * (values * WORD) + at * RUN * WORD).load(floats)
                    sums[at % _SUMS] = code.fused_multiply_add(run, token, sums[at % _SUMS])
            total = folded(functools.reduce(operator.add, sums), operator.add)
            (job.out + row * WORD).store(total * (job.row_scales + row * WORD).load(F32))
