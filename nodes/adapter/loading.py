"""From files and the loader's choices to a CLIP, under ComfyUI's command-line flags."""

from dataclasses import replace
from pathlib import Path

import comfy.model_management as management
import folder_paths
import torch
from comfy.cli_args import args as flags

from ...text_encoders.buffers import CPU
from ...text_encoders.cache.location import cache_folder
from ...text_encoders.cache.store import DiskStore
from ...text_encoders.engine.engine import Engine
from ...text_encoders.engine.lineup import Lineup
from ...text_encoders.options import Options
from .clip import GlyphCLIP
from .host import ComfyHost
from .model import GlyphTextModel
from .patcher import GlyphPatcher


def load_clip(paths: list[Path], options: Options, cache: bool) -> GlyphCLIP:
    if flags.fp32_text_enc and options.precision == "balanced":
        options = replace(options, precision="exact")
    if flags.gpu_only and options.device_option == "auto":
        options = replace(options, device_option="gpu")
    lineup = Lineup.open(paths, options, ComfyHost, not flags.disable_mmap, _narrow_dtype())
    store = DiskStore(cache_folder(folder_paths.get_user_directory()))
    engine = Engine(lineup, store if cache else None, store.prepared_folder)
    clip = GlyphCLIP.around(GlyphTextModel(engine), _load_device(options.device_option))
    clip.patcher.cached_patcher_init = (_load_patcher, (paths, options, cache))
    return clip


def _load_patcher(paths: list[Path], options: Options, cache: bool, **_: object) -> GlyphPatcher:
    """ComfyUI calls this for a fresh model to put on another GPU."""
    return load_clip(paths, options, cache).patcher


def _load_device(option: str) -> torch.device:
    if option == "cpu":
        return CPU
    # `auto` follows flags such as --lowvram; asking for the GPU by name overrules them.
    found = management.text_encoder_device() if option == "auto" else management.get_torch_device()
    return torch.device(found)


def _narrow_dtype() -> torch.dtype | None:
    """Without a flag, ComfyUI names fp16 as a default that it does not apply to Qwen either."""
    narrow = (
        flags.fp8_e4m3fn_text_enc,
        flags.fp8_e5m2_text_enc,
        flags.fp16_text_enc,
        flags.bf16_text_enc,
    )
    return management.text_encoder_dtype() if any(narrow) else None
