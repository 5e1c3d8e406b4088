"""What comes out of an encode."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..buffers import CPU
from ..conditioning_file import GLYPHS_KEY, Conditioning
from ..prompt import Target, Tokens, report
from ..prompt.notices import Notice
from .placement import Placement
from .plan import Plan
from .work import Job, Work


@dataclass(frozen=True)
class Encoding:
    text: Tensor  # fp32 [1, L, the target's width], on the CPU
    glyphs: Tensor | None  # fp32 [1, M, 1472], or None without lettering
    tokens: Tokens  # its notices include those of the encode
    text_cached: bool
    glyphs_cached: bool
    placement: Placement | None  # None when nothing had to be computed
    arithmetic: str
    seconds: float  # of the whole call, which for a batch covers its other prompts too
    kernels: str = ""  # the CPU's, if it computed anything
    extras: dict[str, Any] = field(default_factory=dict)  # what the target has beside its rows

    @property
    def cached(self) -> bool:
        return self.text_cached and (self.glyphs is None or self.glyphs_cached)

    @property
    def notices(self) -> list[str]:
        return self.tokens.notices

    def conditioning(self, device: torch.device = CPU) -> Conditioning:
        """ComfyUI's form. Zeros, padding or a mask of our own would each change the picture."""
        glyphs = {} if self.glyphs is None else {GLYPHS_KEY: self.glyphs.to(device)}
        return [[self.text.to(device), {"pooled_output": None, **self.extras, **glyphs}]]

    def status_lines(self) -> list[str]:
        """The device, the time and the cache's part."""
        if self.cached or self.placement is None:
            text = "Cache: hit, in {ms} ms. No weights were read."
            return [Notice("cache_hit", text, ms=round(self.seconds * 1000))]
        mode, reason = self.placement.mode, self.placement.reason
        cache = Notice("cache_miss", "Cache: miss")
        if hit := "Qwen" if self.text_cached else "ByT5" if self.glyphs_cached else None:
            cache = Notice("cache_part", "Cache: hit for {encoder} only", encoder=hit)
        return [
            Notice("device", "Device: {mode} ({reason})", mode=mode, reason=reason),
            Notice("precision", "Precision: {arithmetic}", arithmetic=self.arithmetic),
            *[Notice("kernels", "Kernels: {kernels}", kernels=self.kernels)] * bool(self.kernels),
            Notice("time", "Time: {seconds} s", seconds=f"{self.seconds:.2f}"),
            cache,
        ]

    def summary(self) -> str:
        return "\n".join(self.status_lines())

    def report(self) -> str:
        shapes = f"Qwen output: {list(self.text.shape)}"
        if self.glyphs is not None:
            shapes += f"\nByT5 output: {list(self.glyphs.shape)}"
        return f"{report(self.tokens)}\n{shapes}\n{self.summary()}"


def encodings_of(work: Work, plan: Plan | None, seconds: float) -> list[Encoding]:
    """One for each request. There is no plan if the cache answered them all."""
    notices = list(plan.notices) if plan else []
    if plan and plan.why_no_int8:
        wording = "Precision fast ran as balanced: {reason}."
        notices.append(Notice("ran_as_balanced", wording, reason=plan.why_no_int8))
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
            extras=_extras(tokens.target, text),
        )
        for tokens, text, glyphs in work.answers
    ]


def _copy(job: Job) -> Tensor:
    """Callers may write into a result, which equal prompts and kept beginnings share."""
    assert job.result is not None
    repeated = job.result[:, -1:].expand(-1, job.layout.padding - job.layout.computed_padding, -1)
    return torch.cat([job.result, repeated], dim=1)


def _extras(target: Target, job: Job) -> dict[str, Any]:
    """As the built-in encoder gives them."""
    layout, pictures = job.layout, job.pictures
    ones = torch.ones(len(job.sequence) - layout.crop, dtype=torch.long)
    # Where it crops, it also leaves out a mask that hides nothing.
    if target.extra == "attention_mask" and (layout.padding or not target.crop):
        return {target.extra: torch.cat([ones, ones.new_zeros(layout.padding)])[None]}
    if target.extra == "minimax_token_tags":
        for picture in pictures:  # with the marker on each side
            ones[max(picture.start - 1, 0) : picture.end + 1] = 0
        return {target.extra: ones}
    if target.extra == "image_slots" and layout.removes_pictures and pictures:
        removed = itertools.accumulate((each.length for each in pictures), initial=layout.crop)
        slots = [each.start - gone for each, gone in zip(pictures, removed, strict=False)]
        return {target.extra: slots}
    return {}
