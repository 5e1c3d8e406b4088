"""Inputs that several nodes share, and how their values are read."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.options import PRECISIONS
from ..text_encoders.prompt import RULES, TARGETS

if TYPE_CHECKING:
    from .adapter.clip import GlyphCLIP

LOADERS = "loaders/glyph encoder"
CATEGORY = "conditioning/glyph encoder"


def target_input() -> Any:
    return io.Combo.Input(
        "target",
        options=list(TARGETS),
        tooltip="The diffusion model that the conditioning is for. Each has its own template.",
    )


def rules_input() -> Any:
    return io.Combo.Input(
        "rules",
        options=list(RULES),
        optional=True,
        advanced=True,
        tooltip="standard: reads quotes as people mean them and cuts nothing. vendor: the model "
        "maker's tokens exactly. comfyui: the built-in encoder's tokens, for old pictures.",
    )


def prompt_input(tooltip: str = "The prompt. Put text that should appear in quotes.") -> Any:
    # The page's dynamic prompts would strip braces, and all after the // of an address.
    return io.String.Input("text", multiline=True, dynamic_prompts=False, tooltip=tooltip)


def choices_input() -> Any:
    return io.String.Input(
        "choices",
        default="",
        optional=True,
        advanced=True,
        tooltip="Set by clicking an entry in the preview. A line +TEXT sends that entry to ByT5, "
        "and -TEXT leaves it out.",
    )


def precision_input() -> Any:
    return io.Combo.Input(
        "precision",
        options=list(PRECISIONS),
        optional=True,
        advanced=True,
        tooltip="balanced: 16-bit products where they are fast. exact: fp32. fast: "
        "int8 on CPUs with AVX2; it writes up to 7 GB to the cache folder once.",
    )


def device_input(options: Sequence[str]) -> Any:
    return io.Combo.Input(
        "device",
        options=list(options),
        optional=True,
        advanced=True,
        tooltip="auto uses the GPU and unloads no other model: it keeps there what "
        "fits in spare VRAM, and streams the rest. gpu makes room for itself. "
        "gpu_streamed keeps nothing there.",
    )


def cache_input() -> Any:
    return io.Boolean.Input(
        "cache",
        default=True,
        optional=True,
        advanced=True,
        tooltip="Keep results on disk, so that a repeated prompt is read back.",
    )


def clip_input() -> Any:
    return io.Clip.Input("clip", tooltip="The CLIP from any loader.")


def our_clip(clip: object) -> "GlyphCLIP":
    from .adapter.builtin import explanation  # Here, to keep ComfyUI's start quick.
    from .adapter.clip import GlyphCLIP

    if not isinstance(clip, GlyphCLIP):
        advice = "This node needs a CLIP that Glyph Encoder computes, as Load CLIP (Glyph) gives."
        raise GlyphEncoderError(f"{advice} {explanation(clip) or 'Connect that loader.'}")
    return clip


def given_lettering(typed: str | None, no_lettering: bool) -> str | None:
    """On a node, a blank `lettering` leaves the prompt's quotes in charge."""
    if no_lettering:
        return ""
    return typed if typed and typed.strip() else None
