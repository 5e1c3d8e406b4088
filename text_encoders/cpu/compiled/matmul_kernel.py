"""The kernel that multiplies stored weights by packed tokens.

A task is some rows by some tokens. It goes through the columns a slice at a time, and through each
slice a group of rows at a time: the group is widened if need be, then multiplied while the next is
fetched.
"""

import math
import operator
from typing import NamedTuple

from .code import F32, I32, I64, Code, Operand, Value, vector
from .layout import (
    GROUP_BYTES,
    GROUP_ROWS,
    GROUP_STRIDE,
    TASK_TOKENS,
    WORD,
    WORKER_BYTES,
    Arithmetic,
    MatmulJob,
)
from .stored_rows import LINE, StoredRows
from .vectors import add_products, folded, multiply_add, transposed

_LINE_WORDS = LINE // WORD
_UNROLL = 2


class _Turn(NamedTuple):
    """One group's share of a task."""

    rows: list[Value]  # the address of each one's words
    done: Value  # the task's rows before this group
    token: Value  # the task's first
    tokens: Value  # with their padding
    column: Value  # the slice's first
    columns: Value
    upcoming: Value  # the address of the next group's stored weights


def write_matmul(code: Code, arithmetic: Arithmetic, element: str) -> None:
    """Each step of the range is a worker."""
    _Matmul(code, arithmetic, element).write()


class _Matmul:
    def __init__(self, code: Code, arithmetic: Arithmetic, element: str) -> None:
        self._code, self._arithmetic = code, arithmetic
        self._words = vector(I32, arithmetic.lanes)
        self._job: MatmulJob[Value] = code.job(MatmulJob)
        self._group = self._job.scratch + code.begin * WORKER_BYTES
        self._sums = self._group + GROUP_BYTES  # words [task's rows, task's tokens]
        self._rows = StoredRows(self._job, arithmetic, element)

    def write(self) -> None:
        code, job = self._code, self._job
        tasks = (job.padded_tokens + (TASK_TOKENS - 1)) // TASK_TOKENS * job.row_tasks
        with code.each_unclaimed(tasks) as task:
            bound = job.bounds + task % job.row_tasks * 8
            row, token = bound.load(I64), task // job.row_tasks * TASK_TOKENS
            rows = (bound + 8).load(I64) - row
            tokens = (job.padded_tokens - token).at_most(TASK_TOKENS)
            with (
                code.loop(0, job.columns, job.slice_columns) as column,
                code.loop(0, rows, GROUP_ROWS) as done,
            ):
                columns = (job.columns - column).at_most(job.slice_columns)
                group = self._widened(row + done, column, columns)
                goes_down = (done + GROUP_ROWS).below(rows)
                upcoming = self._rows.address(
                    goes_down.choose(row + done + GROUP_ROWS, row),
                    goes_down.choose(column, column + columns),
                )
                turn = _Turn(group, done, token, tokens, column, columns, upcoming)
                with code.when(token.below(job.packed_tokens)):
                    self._multiply_group(turn)
                if not self._arithmetic.dtype.is_floating_point:
                    self._multiply_singly(turn)
            self._store(row, rows, token, tokens)

    def _widened(self, row: Value, column: Value, columns: Value) -> list[Value]:
        """Where a group's words are. Past the end of the matrix it repeats the last row."""
        last, offsets = self._job.rows - 1, range(GROUP_ROWS)
        if self._rows.are_words:
            return [self._rows.address((row + at).at_most(last), column) for at in offsets]
        with self._code.loop(0, GROUP_ROWS) as offset:
            target = self._group + offset * GROUP_STRIDE
            self._rows.widen((row + offset).at_most(last), column, columns, target)
        return [self._group + at * GROUP_STRIDE for at in offsets]

    def _multiply_group(self, turn: _Turn) -> None:
        code, job, arithmetic = self._code, self._job, self._arithmetic
        done, token, tokens, column = turn.done, turn.token, turn.tokens, turn.column
        lanes, per_word, panel = arithmetic.lanes, arithmetic.per_word, arithmetic.panel_tokens
        in_panels = (job.packed_tokens - token).at_most(tokens)
        with code.loop(0, in_panels, panel) as start:
            width = (in_panels - start).at_most(panel)
            packed = (
                job.packed + ((token + start) * job.columns + column * width) // per_word * WORD
            )
            kept, stride = self._sums + (done * tokens + start) * WORD, tokens * WORD
            is_first = column.equals(0)
            source = is_first.choose(job.starts + (token + start) * WORD, kept)
            source_stride = is_first.choose(code.value(0), stride)
            for vectors in range(1, panel // lanes + 1):
                with code.when(width.equals(vectors * lanes)):
                    places = [
                        (r, v * lanes * WORD) for r in range(GROUP_ROWS) for v in range(vectors)
                    ]
                    sums = [(source + source_stride * r + at).load(self._words) for r, at in places]
                    self._accumulate(sums, packed, turn)
                    for (r, at), total in zip(places, sums, strict=True):
                        (kept + stride * r + at).store(total)

    def _accumulate(self, sums: list[Value], packed: Value, turn: _Turn) -> None:
        """The innermost loop. `sums` [group's rows, vectors] stays in registers."""
        code, arithmetic = self._code, self._arithmetic
        width = len(sums) // GROUP_ROWS * arithmetic.lanes * WORD
        with code.loop(0, turn.columns // arithmetic.per_word // _LINE_WORDS, carried=sums) as line:
            for row in range(GROUP_ROWS):
                self._prefetch(turn.upcoming, row, line)
            first = line * _LINE_WORDS
            with code.loop(first, first + _LINE_WORDS, _UNROLL, sums) as word:
                panel = packed + word * width
                for step in range(_UNROLL):
                    rows = [row + word * WORD + step * WORD for row in turn.rows]
                    add_products(sums, rows, panel + step * width, arithmetic)

    def _multiply_singly(self, turn: _Turn) -> None:
        """The tokens after the panels, with a vector holding neighbouring words of one token.

        That spends no lane on padding, and integer sums have the same bits in any order.
        """
        code, job, arithmetic = self._code, self._job, self._arithmetic
        rows, done, token, tokens, column, columns, upcoming = turn
        stop = (token + tokens).at_most(job.tokens)
        with code.when(job.packed_tokens.below(stop)), code.loop(job.packed_tokens, stop) as single:
            levels = job.unpacked + (single * job.columns + column) * arithmetic.dtype.itemsize
            sums = [code.value(0, self._words)] * GROUP_ROWS
            with code.loop(0, columns // arithmetic.per_word // _LINE_WORDS, carried=sums) as line:
                # Without a panel to fetch the next group, the tokens share that work.
                with (
                    code.when(job.packed_tokens.equals(token)),
                    code.loop(single - token, GROUP_ROWS, stop - token) as fetched,
                ):
                    self._prefetch(upcoming, fetched, line)
                for at in range(0, LINE, arithmetic.lanes * WORD):
                    words = (levels + line * LINE + at).load(self._words)
                    for row, total in enumerate(sums):
                        weights = (rows[row] + line * LINE + at).load(self._words)
                        sums[row] = multiply_add(total, weights, words, arithmetic)
            for row, total in enumerate(sums):
                kept = self._sums + ((done + row) * tokens + single - token) * WORD
                source = column.equals(0).choose(job.starts + single * WORD, kept)
                kept.store(source.load(I32) + folded(total, operator.add))

    def _prefetch(self, upcoming: Value, row: Operand, line: Value) -> None:
        """The stored bytes that will make one line of the next group."""
        values, size, _ = self._rows.format
        stored = math.ceil(_LINE_WORDS * self._arithmetic.per_word * size / values)
        for at in range(0, stored, LINE):
            (upcoming + self._rows.row_bytes * row + line * stored + at).prefetch()

    def _store(self, row: Value, rows: Value, token: Value, tokens: Value) -> None:
        """Scale a task's sums, and turn them round so that each token's are neighbours."""
        code, job, lanes = self._code, self._job, self._arithmetic.lanes
        floats = vector(F32, lanes)
        cast = "bitcast" if self._arithmetic.dtype.is_floating_point else "sitofp"
        with code.loop(0, tokens, lanes) as start, code.loop(0, rows, lanes) as done:
            # The padding's scales are unwritten, and a subnormal among them would be slow.
            numbers = code.constant(list(range(lanes)), vector(I64, lanes)) + (token + start)
            token_scales = (job.token_scales + (token + start) * WORD).load(floats)
            token_scales = numbers.below(job.tokens).choose(token_scales, 0)
            row_scales = (job.row_scales + (row + done) * WORD).load(floats)
            sums = [
                (self._sums + ((done + lane) * tokens + start) * WORD).load(self._words)
                for lane in range(lanes)
            ]
            scaled = [each.cast(cast, F32) * token_scales for each in sums]
            # The padding lands on the last token, whose own values are stored after it.
            for lane, values in reversed(list(enumerate(transposed(scaled)))):
                place = (token + start + lane).at_most(job.tokens - 1) * job.rows + row + done
                (job.out + place * WORD).store(values * row_scales)
