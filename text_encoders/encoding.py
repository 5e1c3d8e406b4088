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
        shapes = [f"Qwen output: {list(self.text.shape)}"]
        if self.glyphs is not None:
            shapes.append(f"ByT5 output: {list(self.glyphs.shape)}")
        return "\n".join([report(self.tokens), *shapes, *self.status.lines()])
