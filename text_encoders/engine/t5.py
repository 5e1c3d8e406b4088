"""The passes of a T5 encoder, in which every row looks at every other."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..cache import keys
from ..models.runner import Runner
from .engine import Call, Engine


@dataclass(frozen=True)
class T5Request:
    ids: Sequence[int]  # without padding

    @cached_property
    def key(self) -> str:
        return keys.digest(list(self.ids))

    @property
    def length(self) -> int:
        return len(self.ids)

    def answer(self, result: Tensor) -> Tensor:
        return result.clone()


class T5Engine(Engine[T5Request]):
    """A result is fp32 [rows, width]."""

    title = "ByT5"

    def run(self, inputs: Sequence[T5Request], call: Call, runner: Runner) -> list[Tensor]:
        results: list[Tensor] = self.model([each.ids for each in inputs], runner)
        self.check(results)
        return results
