"""From files and the loader's choices to a CLIP, under ComfyUI's command-line flags."""

import logging
from pathlib import Path

import comfy.model_management as management
import folder_paths
import torch
from comfy.cli_args import args as flags

from ...text_encoders.cache.location import cache_folder
from ...text_encoders.cache.store import DiskStore
from ...text_encoders.combined import Settings
from ...text_encoders.encoder import check_choices
from ...text_encoders.kernels.hardware import CPU
from ...text_encoders.weights import open_encoders
from .clip import GlyphCLIP
from .model import GlyphTextModel, Options
from .operations import OPERATIONS
from .patcher import GlyphPatcher

_log = logging.getLogger(__name__)


def load_clip(
    paths: list[Path], target: str, rules: str, precision: str, device: str, cache: bool
) -> GlyphCLIP:
    check_choices(target, rules, precision, device)
    qwen, byt5 = open_encoders(paths, mmap=not flags.disable_mmap, host_formats=True)
    for notice in [*qwen.notices, *(byt5.notices if byt5 else ())]:
        _log.warning("Glyph Encoder: %s", notice)

    store = DiskStore(cache_folder(folder_paths.get_user_directory()))
    settings = Settings(
        precision="exact" if flags.fp32_text_enc and precision == "balanced" else precision,
        store=store if cache else None,
        prepared_folder=store.prepared_folder,
        operations=OPERATIONS,
        storage=_storage_dtype(),
    )
    if device == "auto" and flags.gpu_only:
        device = "gpu"
    model = GlyphTextModel(qwen, byt5, Options(target, rules, device, settings))
    clip = GlyphCLIP.around(model, _load_device(device))
    choices = (paths, target, rules, precision, device, cache)
    clip.patcher.cached_patcher_init = (_load_patcher, choices)
    return clip


def _load_patcher(*choices: object, disable_dynamic: bool = False) -> GlyphPatcher:
    """ComfyUI calls this for a fresh model to put on another GPU."""
    return load_clip(*choices).patcher  # type: ignore[arg-type]


def _load_device(device: str) -> torch.device:
    if device == "cpu":
        return CPU
    # `auto` follows flags such as --lowvram; asking for the GPU by name overrules them.
    found = management.text_encoder_device() if device == "auto" else management.get_torch_device()
    return torch.device(found)


def _storage_dtype() -> torch.dtype | None:
    """Without a flag, ComfyUI names fp16 as a default that it does not apply to Qwen either."""
    narrow = (
        flags.fp8_e4m3fn_text_enc,
        flags.fp8_e5m2_text_enc,
        flags.fp16_text_enc,
        flags.bf16_text_enc,
    )
    return management.text_encoder_dtype() if any(narrow) else None
