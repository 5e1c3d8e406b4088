"""The kernels for fp32 attention."""

import math
import operator

from .code import F32, Code, Value, vector
from .layout import COLUMN_MULTIPLE, GROUP_ROWS, WORD, Arithmetic, AttentionJob, StepAttentionJob
from .stored_rows import LINE
from .vectors import add_products, folded, power_of_two


def write_attention(code: Code, arithmetic: Arithmetic) -> None:
    """Each step of the range is a worker. A task is a group of one head's queries."""
    job, lanes, panel = code.job(AttentionJob), arithmetic.lanes, arithmetic.panel_tokens
    floats, across = vector(F32, lanes), range(0, panel, lanes)
    scores = [
        job.scratch + (code.begin * GROUP_ROWS + row) * job.padded_keys * WORD
        for row in range(GROUP_ROWS)
    ]

    def panel_of(rows: list[Value], column: Value) -> list[Value]:
        return [row + (column + at) * WORD for row in rows for at in across]

    groups = (job.rows + (GROUP_ROWS - 1)) // GROUP_ROWS
    with code.each_unclaimed(job.heads * groups) as task:
        head, first = task // groups, task % groups * GROUP_ROWS
        # Past the end, the group repeats the last row.
        rows = [(first + row).at_most(job.rows - 1) for row in range(GROUP_ROWS)]
        places = [(head * job.rows + row) * job.size * WORD for row in rows]
        masks = [
            job.mask + (head % job.mask_heads * job.rows + row) * job.padded_keys * WORD
            for row in rows
        ]
        with code.loop(0, job.padded_keys, panel) as key:
            keys = job.packed_keys + (key * job.heads + head * panel) * job.size * WORD
            sums = [address.load(floats) for address in panel_of(masks, key)]
            queries = [job.queries + place for place in places]
            with code.loop(0, job.size * WORD, WORD, sums) as at:
                add_products(sums, [row + at for row in queries], keys + at * panel, arithmetic)
            for address, total in zip(panel_of(scores, key), sums, strict=True):
                address.store(total)

        with code.loop(0, GROUP_ROWS) as row:
            _softmax(scores[0] + row * job.padded_keys * WORD, job.padded_keys, lanes)

        with code.loop(0, job.size, panel) as column:
            values = job.values + (head * job.head_stride + column) * WORD
            sums = [code.value(0, floats)] * (GROUP_ROWS * len(across))
            with code.loop(0, job.keys * WORD, WORD, sums) as at:
                weights = [row + at for row in scores]
                add_products(sums, weights, values + at * job.value_stride, arithmetic)
            out = panel_of([job.out + place for place in places], column)
            for address, total in zip(out, sums, strict=True):
                address.store(total)


def write_step_attention(code: Code, arithmetic: Arithmetic, size: int) -> None:
    """For one written token, with the keys where they are. Each step of the range is a head."""
    job, lanes = code.job(StepAttentionJob), arithmetic.lanes
    floats, row_bytes = vector(F32, lanes), size * WORD
    with code.loop(code.begin, code.end) as head:
        query, scores = job.queries + head * row_bytes, job.scores + head * job.padded_keys * WORD
        keys, values = (
            t + head // job.group * job.head_stride * WORD for t in (job.keys, job.values)
        )
        with code.loop(0, job.seen) as key:
            row, total = keys + key * row_bytes, code.value(0, floats)
            for at in range(0, row_bytes, LINE):
                (values + key * row_bytes + at).prefetch()
            for at in range(0, row_bytes, lanes * WORD):
                total = code.fused_multiply_add(
                    (row + at).load(floats), (query + at).load(floats), total
                )
            (scores + key * WORD).store(folded(total, operator.add) * size**-0.5)
        with code.loop(job.seen, job.padded_keys) as key:
            (scores + key * WORD).store(code.value(-math.inf, F32))
        _softmax(scores, job.padded_keys, lanes)
        with code.loop(0, row_bytes, COLUMN_MULTIPLE * WORD) as column:
            sums = [code.value(0, floats)] * (COLUMN_MULTIPLE // lanes)
            with code.loop(0, job.seen, carried=sums) as key:
                add_products(
                    sums, [scores + key * WORD], values + key * row_bytes + column, arithmetic
                )
            for at, total in enumerate(sums):
                (job.out + head * row_bytes + column + at * lanes * WORD).store(total)


def _softmax(row: Value, count: Value, lanes: int) -> None:
    code, floats = row.code, vector(F32, lanes)
    bounds = row, row + count * WORD, lanes * WORD
    largest, total = [row.load(floats)], [code.value(0, floats)]
    with code.loop(*bounds, largest) as address:
        largest[0] = largest[0].at_least(address.load(floats))
    peak = code.value(folded(largest[0], Value.at_least), floats)
    with code.loop(*bounds, total) as address:
        weights = power_of_two((address.load(floats) - peak) * math.log2(math.e))
        address.store(weights)
        total[0] += weights
    inverse = code.value(1, F32) / folded(total[0], operator.add)
    with code.loop(*bounds) as address:
        address.store(address.load(floats) * inverse)
