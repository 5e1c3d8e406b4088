"""The encoder's options. Each list of values has its default first."""

from collections.abc import Collection
from dataclasses import dataclass

from .errors import GlyphEncoderError

PRECISIONS = ("balanced", "exact", "fast")
DEVICES = ("auto", "cpu", "gpu", "gpu_streamed")


@dataclass(frozen=True)
class Options:
    """What the loader node, the library and the command let a user choose."""

    target: str
    rules: str
    precision: str
    device_option: str  # one of DEVICES. Elsewhere, `device` is always torch's
    # The most in one pass. Matmuls reach their full rate well below this, in about 200 MB.
    batch_tokens: int = 1024

    def __post_init__(self) -> None:
        check_option("precision", self.precision, PRECISIONS)
        check_option("device", self.device_option, DEVICES)


def check_option(name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise GlyphEncoderError(f"Unknown {name} {value!r}. Choose one of: {', '.join(allowed)}.")
    return value
