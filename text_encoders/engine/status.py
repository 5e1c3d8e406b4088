"""How a result came about, for people."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..placement import Placement
from ..prompt.notices import Notice


@dataclass(frozen=True)
class Status:
    seconds: float = 0  # of the whole call, which for a batch covers its other prompts too
    placement: Placement | None = None  # None when nothing had to be computed
    arithmetic: str = ""
    kernels: str = ""
    hits: tuple[str, ...] = ()  # the models whose results came from a cache
    notices: tuple[str, ...] = ()
    is_exact: bool = False
    built_for: str = ""  # the diffusion model, where ComfyUI chose the encoder's class
    is_int8: bool = False  # whether `fast` really ran in int8
    is_packed: bool = False  # whether other prompts of a batch changed its rounding
    ahead: int = 0  # how many waiting prompts were encoded into the cache with it
    generation: str = ""  # how fast text was generated

    @classmethod
    def of_all(cls, parts: Sequence["Status"]) -> "Status":
        """Of one prompt that went through several models. The least exact one describes it."""
        computed = (each for each in parts if not each.cached)
        return replace(
            min(computed, key=lambda each: each.is_exact, default=cls()),
            seconds=sum(each.seconds for each in parts),
            hits=tuple(dict.fromkeys(hit for each in parts for hit in each.hits)),
            notices=tuple(dict.fromkeys(notice for each in parts for notice in each.notices)),
            generation=next((each.generation for each in parts if each.generation), ""),
        )

    @property
    def cached(self) -> bool:
        return self.placement is None

    def lines(self) -> list[str]:
        """The device, the time and the cache's part."""
        model = [Notice("built_for", "Encoder for: {model}", model=self.built_for)]
        return [*self._work_lines(), *model * bool(self.built_for)]

    def _work_lines(self) -> list[str]:
        if self.placement is None:
            text = "Cache: hit, in {ms} ms. Nothing was computed."
            return [Notice("cache_hit", text, ms=round(self.seconds * 1000))]
        mode, reason = self.placement.mode, self.placement.reason
        cache = Notice("cache_miss", "Cache: miss")
        if self.hits:
            cache = Notice("cache_part", "Cache: hit for {encoder} only", encoder=self.hits[0])
        arithmetic = self.arithmetic
        if self.hits and self.is_exact:  # ByT5 always is, whatever precision was chosen
            arithmetic = Notice("rest_in_fp32", "fp32 for the part that was computed")
        ahead = Notice("encoded_ahead", "Queued prompts encoded with it: {count}", count=self.ahead)
        how = [
            Notice("precision", "Precision: {arithmetic}", arithmetic=arithmetic),
            Notice("kernels", "Kernels: {kernels}", kernels=self.kernels),
        ]
        return [
            Notice("device", "Device: {mode} ({reason})", mode=mode, reason=reason),
            *how * bool(self.arithmetic),  # ComfyUI's own encoder tells neither
            Notice("time", "Time: {seconds} s", seconds=f"{self.seconds:.2f}"),
            *[self.generation] * bool(self.generation),
            cache,
            *[ahead] * bool(self.ahead),
        ]
