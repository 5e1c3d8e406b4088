"""The passes of a T5 encoder, in which every row looks at every other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..buffers import CPU
from ..cache import keys
from ..models.runner import Runner
from ..models.t5 import T5
from ..weights import EncoderWeights
from .engine import Call, Engine


@dataclass(frozen=True, eq=False)
class T5Request:
    rows: Sequence[int] | Tensor  # token ids where they are known, else fp32 [n, width]
    padding: int = 0  # how many of the last rows are read, but looked at by none

    @cached_property
    def key(self) -> str:
        rows = self.rows
        return keys.digest(
            keys.of_tensor(rows) if isinstance(rows, Tensor) else [*rows], self.padding
        )

    @property
    def length(self) -> int:
        return len(self.rows)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.rows] if isinstance(self.rows, Tensor) else []


class T5Engine(Engine[T5Request]):
    """A result is fp32 [rows, width]."""

    title = "ByT5"
    model: T5
    weights: EncoderWeights

    def run(self, inputs: Sequence[T5Request], call: Call, runner: Runner) -> list[Tensor]:
        sequences = [
            rows
            if isinstance(rows, Tensor)
            else self.model.shared(torch.tensor(rows), call.overlay)
            for rows in (each.rows for each in inputs)
        ]
        keyed = [each.length - each.padding for each in inputs]
        apart = not (call.is_batch or runner.is_repeatable)
        results: list[Tensor] = self.model(sequences, keyed, call.taps, runner, apart)
        self.check(results)
        return [each.to(CPU, copy=True) for each in results]
