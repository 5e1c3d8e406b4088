"""The values of the encoder's options, default first."""

from collections.abc import Collection

from .errors import GlyphEncoderError

PRECISIONS = ("balanced", "exact", "fast")
DEVICES = ("auto", "cpu", "gpu", "gpu_streamed")


def check_option(name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise GlyphEncoderError(f"Unknown {name} {value!r}. Choose one of: {', '.join(allowed)}.")
    return value
