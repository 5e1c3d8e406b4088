"""Whole jobs beside Load CLIP: a changed prompt, and the diffusion model's next step."""

from collections.abc import Callable, Iterator

from ..files import Files
from ..measuring import LONG_RUNS, in_own_process
from ..rows import Row
from . import beside_load_clip, bookkeeping, budgets, cold, queued
from .workflows import WORKFLOWS


def _workflows(files: Files, runs: int) -> Iterator[Row]:
    for workflow in WORKFLOWS:
        yield from beside_load_clip.rows(workflow, min(runs, LONG_RUNS))
    yield from in_own_process(beside_load_clip.generation_rows)


def _budgets(files: Files, runs: int) -> Iterator[Row]:
    yield from in_own_process(budgets.rows)


# The group's parts, which can be run singly.
PARTS: dict[str, Callable[[Files, int], Iterator[Row]]] = {
    "jobs.workflows": _workflows,
    "jobs.budgets": _budgets,
    "jobs.cold": cold.rows,
    "jobs.queued": queued.rows,
    "jobs.bookkeeping": bookkeeping.rows,
}
