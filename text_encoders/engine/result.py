"""What comes out of an encode."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..buffers import CPU
from ..conditioning_file import GLYPHS_KEY, Conditioning
from ..prompt import Tokens, report
from .placement import Placement
from .plan import Plan
from .work import Job, Work


@dataclass(frozen=True)
class Encoding:
    text: Tensor  # fp32 [1, L, 3584], on the CPU
    glyphs: Tensor | None  # fp32 [1, M, 1472], or None without lettering
    tokens: Tokens  # its notices include those of the encode
    text_cached: bool
    glyphs_cached: bool
    placement: Placement | None  # None when nothing had to be computed
    arithmetic: str
    seconds: float  # of the whole call, which for a batch covers its other prompts too
    kernels: str = ""  # the CPU's, if it computed anything

    @property
    def cached(self) -> bool:
        return self.text_cached and (self.glyphs is None or self.glyphs_cached)

    @property
    def notices(self) -> list[str]:
        return self.tokens.notices

    def conditioning(self, device: torch.device = CPU) -> Conditioning:
        """ComfyUI's form. Zeros, padding or a mask would each change or break the picture."""
        glyphs = {} if self.glyphs is None else {GLYPHS_KEY: self.glyphs.to(device)}
        return [[self.text.to(device), {"pooled_output": None, **glyphs}]]

    def summary(self) -> str:
        """The device, the time and the cache's part."""
        if self.cached or self.placement is None:
            return f"Cache: hit, in {self.seconds * 1000:.0f} ms. No weights were read."
        hit = "Qwen" if self.text_cached else "ByT5" if self.glyphs_cached else None
        kernels = f"Kernels: {self.kernels}\n" if self.kernels else ""
        return (
            f"Device: {self.placement.mode} ({self.placement.reason})\n"
            f"Precision: {self.arithmetic}\n{kernels}"
            f"Time: {self.seconds:.2f} s\n"
            f"Cache: {f'hit for {hit} only' if hit else 'miss'}"
        )

    def report(self) -> str:
        shapes = f"Qwen output: {list(self.text.shape)}"
        if self.glyphs is not None:
            shapes += f"\nByT5 output: {list(self.glyphs.shape)}"
        return f"{report(self.tokens)}\n{shapes}\n{self.summary()}"


def encodings_of(work: Work, plan: Plan | None, seconds: float) -> list[Encoding]:
    """One for each request. There is no plan if the cache answered them all."""
    notices = list(plan.notices) if plan else []
    if plan and plan.why_no_int8:
        notices.append(f"Precision fast ran as balanced: {plan.why_no_int8}.")
    return [
        Encoding(
            text=_copy(text),
            glyphs=_copy(glyphs) if glyphs else None,
            tokens=replace(tokens, notices=[*tokens.notices, *notices]),
            text_cached=text.cached,
            glyphs_cached=glyphs is not None and glyphs.cached,
            placement=plan.placement if plan else None,
            arithmetic=plan.arithmetic if plan else "",
            seconds=seconds,
            kernels=plan.kernels if plan else "",
        )
        for tokens, text, glyphs in work.answers
    ]


def _copy(job: Job) -> Tensor:
    """Callers may write into a result, which equal prompts and kept beginnings share."""
    assert job.result is not None
    return job.result.clone()
