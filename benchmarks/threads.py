"""How much of an encode can be shared among threads, from timing it on one."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..text_encoders.library import TextEncoder
from . import prompts
from .measuring import seconds_of

_GRAIN = 32768  # torch gives each thread at least this many elements of a tensor


def shares(
    qwen: Path, byt5: Path | None, target: str, precision: str, threads: int, runs: int
) -> tuple[float, float]:
    """The share of the time that only one thread can use, and the most that `threads` can gain.

    The memory's bandwidth counts as unlimited. It wants a process of its own.
    """
    torch.set_num_threads(1)
    encoder = TextEncoder.load(qwen, byt5, target, precision=precision, device="cpu")
    total, pieces = min(_timed_encode(encoder, threads) for _ in range(1 + runs))  # one warms up
    serial = total - sum(seconds for seconds, ways in pieces if ways > 1)
    shared = sum(seconds / ways for seconds, ways in pieces if ways > 1)
    return serial / total, total / (serial + shared)


def _timed_encode(encoder: TextEncoder, threads: int) -> tuple[float, list[tuple[float, int]]]:
    """Its seconds, and those of each call that threads might share, with how many could."""
    from ..text_encoders.cpu.compiled import compiler

    pieces = []

    def timed(call: Callable[..., Any], ways: Callable[[Any], int]) -> Callable[..., Any]:
        def run(*arguments: object, **options: object) -> object:
            start = time.perf_counter()
            result = call(*arguments, **options)
            pieces.append((time.perf_counter() - start, min(threads, ways(result))))
            return result

        return run

    def by_size(result: torch.Tensor) -> int:
        return math.ceil(result.numel() / _GRAIN)

    encoder.combined.text.prefixes.recent.clear()
    prompt, kernel = prompts.usual(), timed(compiler._parallel_for(), lambda _: threads)
    # Torch copies each block's keys and values. Any other call of it counts as serial.
    with (
        mock.patch.object(compiler, "_parallel_for", lambda: kernel),
        mock.patch.object(torch.Tensor, "copy_", timed(torch.Tensor.copy_, by_size)),
    ):
        return seconds_of(lambda: encoder.encode([prompt])), pieces
