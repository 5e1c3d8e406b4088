"""What goes into an encode, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .conditioning_file import GLYPHS_KEY, Conditioning
from .placement import Placement
from .prompt import Tokens, report


@dataclass(frozen=True)
class Request:
    tokens: Tokens
    images: Sequence[Tensor] = ()  # one for each image placeholder in the ids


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

    @property
    def cached(self) -> bool:
        return self.text_cached and (self.glyphs is None or self.glyphs_cached)

    @property
    def notices(self) -> list[str]:
        return self.tokens.notices

    def conditioning(self) -> Conditioning:
        """ComfyUI's form. Zeros, padding or a mask would each change or break the picture."""
        glyphs = {} if self.glyphs is None else {GLYPHS_KEY: self.glyphs}
        return [[self.text, {"pooled_output": None, **glyphs}]]

    def summary(self) -> str:
        """The device, the time and the cache's part."""
        if self.cached or self.placement is None:
            return f"Cache: hit, in {self.seconds * 1000:.0f} ms. No weights were read."
        hit = "Qwen" if self.text_cached else "ByT5" if self.glyphs_cached else None
        return (
            f"Device: {self.placement.mode} ({self.placement.reason})\n"
            f"Precision: {self.arithmetic}\n"
            f"Time: {self.seconds:.2f} s\n"
            f"Cache: {f'hit for {hit} only' if hit else 'miss'}"
        )

    def report(self) -> str:
        shapes = f"Qwen output: {list(self.text.shape)}"
        if self.glyphs is not None:
            shapes += f"\nByT5 output: {list(self.glyphs.shape)}"
        return f"{report(self.tokens)}\n{shapes}\n{self.summary()}"
