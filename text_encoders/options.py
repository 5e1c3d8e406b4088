"""The encoder's options. Each list of values has its default first."""

from collections.abc import Collection
from dataclasses import dataclass

from .errors import GlyphEncoderError

PRECISIONS = ("balanced", "exact", "fast")
DEVICES = ("auto", "cpu", "gpu", "gpu_streamed")
# Products reach their full rate well below this, and activations stay near 200 MB.
BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Options:
    """What the loader node, the library and the command let a user choose."""

    target: str
    rules: str
    precision: str
    device_option: str  # one of DEVICES. Elsewhere, `device` is always torch's
    batch_tokens: int = BATCH_TOKENS  # the most that prompts in one pass may have together

    def __post_init__(self) -> None:
        check_option("precision", self.precision, PRECISIONS)
        check_option("device", self.device_option, DEVICES)


def check_option(name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise GlyphEncoderError(f"Unknown {name} {value!r}. Choose one of: {', '.join(allowed)}.")
    return value
