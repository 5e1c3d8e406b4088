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
_PROMPT_TIP = "The prompt. Put quotes around the words that the image should show."


def target_input() -> Any:
    return io.Combo.Input(
        "target",
        options=list(TARGETS),
        tooltip="The diffusion model that will use the conditioning.",
    )


def rules_input() -> Any:
    return io.Combo.Input(
        "rules",
        options=list(RULES),
        optional=True,
        advanced=True,
        tooltip="How the prompt is read. standard reads quotes as people mean them. vendor "
        "follows the model maker's code. comfyui follows ComfyUI's own encoder.",
    )


def prompt_input(
    tooltip: str = _PROMPT_TIP,
) -> Any:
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
        tooltip="balanced uses 16 bits where that is faster. exact uses fp32. fast uses int8 on "
        "a CPU with AVX2, and first saves up to 7 GB in the cache folder.",
    )


def device_input(options: Sequence[str]) -> Any:
    return io.Combo.Input(
        "device",
        options=list(options),
        optional=True,
        advanced=True,
        tooltip="auto uses the GPU and only its free VRAM, so other models stay loaded. gpu may "
        "unload other models. gpu_streamed keeps nothing in VRAM.",
    )


def cache_input() -> Any:
    return io.Boolean.Input(
        "cache",
        default=True,
        optional=True,
        advanced=True,
        tooltip="Keep results and generated text on disk, so that nothing is computed twice. "
        "Queued prompts are then encoded together.",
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
