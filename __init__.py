"""Glyph Encoder: ComfyUI's entry point, and the library's public names.

Everything is imported on first use, so the package loads without ComfyUI and without torch.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC_NAMES = {
    "GlyphEncoderError": ".text_encoders.errors",
    "TextEncoder": ".text_encoders.encoder",
    "Encoding": ".text_encoders.encoding",
    "tokenize": ".text_encoders.prompt",
    "Tokens": ".text_encoders.prompt",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC_NAMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_PUBLIC_NAMES])


async def comfy_entrypoint() -> Any:
    from .nodes.extension import GlyphExtension

    return GlyphExtension()
