"""Glyph Encoder: ComfyUI's entry point, and the library's public names.

Everything is imported on first use, so the package loads without ComfyUI and without torch.
"""

import importlib
import logging
import re
import sys
from typing import Any

__version__ = "0.4.0"
_OLDEST_COMFYUI = "0.30.0"

_PUBLIC_NAMES = {
    "GlyphEncoderError": ".text_encoders.errors",
    "TextEncoder": ".text_encoders.library",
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


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


# Checked on import, because the oldest hosts never call `comfy_entrypoint`.
_host = getattr(sys.modules.get("comfyui_version"), "__version__", _OLDEST_COMFYUI)
if _release(_host) >= _release(_OLDEST_COMFYUI):
    WEB_DIRECTORY = "web"
else:
    logging.getLogger(__name__).error(
        f"Glyph Encoder needs ComfyUI {_OLDEST_COMFYUI} or later, and this is {_host}. "
        "Update ComfyUI to get its nodes."
    )
    # With this defined, ComfyUI looks no further and adds no error of its own.
    NODE_CLASS_MAPPINGS: dict[str, type] = {}
