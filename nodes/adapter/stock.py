"""ComfyUI's own CLIP for the same files: for what we do not compute, and to write on a GPU."""

import logging
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

import comfy.model_management as management
import comfy.sd
import comfy.utils
import folder_paths
import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.prompt.notices import Notice
from ...text_encoders.weights.file_sets import file_sets
from .shared import NotUnderstood

_log = logging.getLogger(__name__)

_REASON = "glyph_encoder_reason"  # the name of an attachment, which a patcher's clones keep


def clip_type(kind: str) -> Any:
    """As Load CLIP reads its `type`."""
    return getattr(comfy.sd.CLIPType, kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)


def load_stock(paths: Sequence[Path], kind: str, device_option: str) -> Any:
    options = {"load_device": CPU, "offload_device": CPU} if device_option == "cpu" else {}
    embeddings = folder_paths.get_folder_paths("embeddings")
    return comfy.sd.load_clip(list(map(_whole, paths)), embeddings, clip_type(kind), options)


def read_state(path: Path) -> Any:
    """As `load_stock` would read it."""
    name = _whole(path)
    state, metadata = comfy.utils.load_torch_file(name, safe_load=True, return_metadata=True)
    return comfy.utils.convert_old_quants(state, model_prefix="", metadata=metadata)[0]


def _whole(path: Path) -> str:
    """ComfyUI would unpickle a GGUF file, and run one shard with the other weights unset."""
    is_shard = len(file_sets(path)[0]) > 1
    if is_shard or path.suffix.lower() == ".gguf":
        raise GlyphEncoderError(
            f"{path.name} is {'a shard' if is_shard else 'a GGUF file'}, which ComfyUI's own "
            "encoder cannot read. Use a single safetensors file."
        )
    return str(path)


def reason_of(error: Exception) -> str:
    """Why ComfyUI's own code has to run, to follow "since"."""
    if isinstance(error, NotUnderstood):
        return str(error)
    _log.info("Glyph Encoder does not fit this ComfyUI here.", exc_info=error)
    return f"ours does not fit this ComfyUI ({type(error).__name__}: {shorten(str(error), 120)})"


def runs_on_comfyui(reason: str) -> str:
    return Notice("host_code", "ComfyUI's own encoder is used, since {reason}.", reason=reason)


def explain(clip: Any, notice: str) -> None:
    _log.info("Glyph Encoder: %s", notice)
    clip.patcher.set_attachments(_REASON, notice)


def explanation(clip: Any) -> str | None:
    """Why a twin loader gave this stock CLIP, if one did."""
    found: str | None = getattr(getattr(clip, "patcher", None), "attachments", {}).get(_REASON)
    return found


def writes_better(clip: Any, gpu: torch.device | None) -> bool:
    """On a GPU it has CUDA graphs and flash decoding. It must be able to leave the card again."""
    weights = clip.shared.writer.weights
    return (
        gpu == management.text_encoder_device()
        and management.text_encoder_offload_device() == CPU
        and [each.path.suffix.lower() for each in weights.stamps] in ([".safetensors"], [".sft"])
        and not any(each.ggml_type for each in weights.tensors.values())
        and not _has_foreign_code(clip)
    )


def _has_foreign_code(clip: Any) -> bool:
    ours = clip.patcher
    return bool(ours.injections or ours.object_patches or clip.cond_stage_model is not ours.model)


def twin_of(clip: Any) -> Any:
    """ComfyUI's own CLIP, with the patches and the settings of this clone of ours."""
    shared = clip.patcher.shared
    if _has_foreign_code(clip):
        raise GlyphEncoderError(
            "This needs ComfyUI's own encoder, but another node has patched code into ours, which "
            "cannot be carried over. Use ComfyUI's own loader for this."
        )
    for runner in shared.gpu_runners:  # the two copies never share a card
        runner.release()
    if shared.stock is None:
        shared.stock = shared.load_stock()
    return dressed_like(clip, shared.stock.clone())


def dressed_like(clip: Any, other: Any) -> Any:
    """Gives another CLIP of the same files the weight patches and the settings of ours."""
    for name in ("layer_idx", "tokenizer_options", "use_clip_schedule", "apply_hooks_to_conds"):
        setattr(other, name, getattr(clip, name))
    ours, patcher = clip.patcher, other.patcher
    patcher.patches, patcher.patches_uuid = ours.by_own_name(ours.patches), ours.patches_uuid
    patcher.hook_patches = {hook: ours.by_own_name(it) for hook, it in ours.hook_patches.items()}
    patcher.forced_hooks = ours.forced_hooks
    patcher.weight_wrapper_patches = ours.by_own_name(ours.weight_wrapper_patches)
    return other
