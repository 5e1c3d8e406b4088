"""Runs a kernel. The engine, and with it llvmlite, is imported when the first is needed."""

import functools
from types import ModuleType

from .layout import Arithmetic


def launch(name: str, arithmetic: Arithmetic, steps: int, job: object, *options: object) -> None:
    """Share `range(steps)` among the threads. Each set of `options` is compiled once."""
    _engine().kernel(name, arithmetic, *options).run(steps, job)


@functools.cache
def _engine() -> ModuleType:
    from . import engine

    return engine
