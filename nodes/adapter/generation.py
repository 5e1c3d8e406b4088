"""Stock TextGenerate on our CLIP. ComfyUI's own encoder does the writing."""

import logging
from typing import Any

import comfy.sd
import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.families import QWEN25_VL
from ...text_encoders.prompt import Target
from ...text_encoders.weights import EncoderWeights

_log = logging.getLogger(__name__)


def load_writer(weights: EncoderWeights, target: Target, device: torch.device) -> Any:
    """The CLIP that Load CLIP would give for the same file and model."""
    family = weights.family
    if family == QWEN25_VL:
        raise GlyphEncoderError(
            f"ComfyUI cannot write text with {family.title}, whichever loader loads it. Give "
            "Generate Text the CLIP of another model, such as Qwen3-4B."
        )
    unreadable = GlyphEncoderError(
        f"Writing text needs ComfyUI's own {family.title}, and this ComfyUI cannot load that from "
        f"{weights.name}. Update ComfyUI, or use the published file: {family.link}"
    )
    if len(weights.stamps) != 1 or weights.stamps[0].path.suffix.lower() == ".gguf":
        raise unreadable
    weights.check_unchanged()
    _log.info("Glyph Encoder: loading ComfyUI's own encoder from %s to write text.", weights.name)
    kinds = comfy.sd.CLIPType
    kind = getattr(kinds, target.loader_types[0].upper(), kinds.STABLE_DIFFUSION)
    options = {"load_device": CPU, "offload_device": CPU} if device == CPU else {}
    writer = comfy.sd.load_clip([str(weights.stamps[0].path)], None, kind, options)
    if not hasattr(writer.cond_stage_model, family.comfy_name):  # it took the file for another
        raise unreadable
    return writer
