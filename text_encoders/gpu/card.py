"""What this process has learnt of a GPU: the steps that it computes rightly, and the others."""

import functools
from dataclasses import dataclass, field
from textwrap import shorten

import torch

from ..prompt.notices import Notice

# The kinds of step that have a quicker form than plain torch, beside those of `matmul.kind_of`.
COPY, HEAD_NORM = "copy", "head norm"
ATTENTION, BIASED_ATTENTION = "attention", "attention with a bias"


@dataclass
class Card:
    name: str
    tried: set[str] = field(default_factory=set)  # the kinds of step
    plain: dict[str, str] = field(default_factory=dict)  # why plain torch does one of them
    fault: str | None = None  # if even that gives wrong results

    def describe(self, cause: object) -> str:
        """With all that a report of it needs."""
        kind = f"{type(cause).__name__}: " if isinstance(cause, Exception) else ""
        words = shorten(str(cause).strip().partition("\n")[0], 240)
        return f"{self.name}, torch {torch.__version__}: {kind}{words.rstrip('.')}"

    @property
    def notices(self) -> list[str]:
        text = 'Plain torch does the step "{step}", since it failed a check on this GPU: {cause}'
        return [Notice("plain_step", text, step=step, cause=it) for step, it in self.plain.items()]


def card_of(gpu: torch.device) -> Card:
    return known_card(torch.device(gpu.type, gpu.index or 0))


@functools.cache
def known_card(gpu: torch.device) -> Card:
    return Card(torch.cuda.get_device_name(gpu) if gpu.type == "cuda" else gpu.type)
