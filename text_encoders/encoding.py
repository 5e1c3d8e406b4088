"""What comes out of the combined encoder."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .buffers import CPU
from .conditioning_file import GLYPHS_KEY, Conditioning
from .engine.status import Status
from .prompt import Tokens, report


@dataclass(frozen=True)
class Encoding:
    text: Tensor  # fp32 [1, L, the target's width], on the CPU
    glyphs: Tensor | None  # fp32 [1, M, 1472], or None without lettering
    tokens: Tokens  # its notices include those of the encode
    status: Status
    extras: dict[str, Any] = field(default_factory=dict)  # what the target has beside its rows

    @property
    def cached(self) -> bool:
        return self.status.cached

    @property
    def notices(self) -> list[str]:
        return self.tokens.notices

    def conditioning(self, device: torch.device = CPU) -> Conditioning:
        """ComfyUI's form. Zeros, padding or a mask of our own would each change the picture."""
        glyphs = {} if self.glyphs is None else {GLYPHS_KEY: self.glyphs.to(device)}
        return [[self.text.to(device), {"pooled_output": None, **self.extras, **glyphs}]]

    def report(self) -> str:
        return describe(self.tokens, self.text, self.glyphs, self.status.lines())


def describe(tokens: Tokens | None, text: Tensor, glyphs: Tensor | None, status: list[str]) -> str:
    """There are no `tokens` if another tokenizer has read the prompt."""
    lines = [report(tokens)] if tokens else []
    lines.append(f"{'Qwen output' if tokens else 'Output'}: {list(text.shape)}")
    if glyphs is not None:
        lines.append(f"ByT5 output: {list(glyphs.shape)}")
    return "\n".join([*lines, *status])
