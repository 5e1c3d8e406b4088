"""ComfyUI's own CLIP for the same files: to generate on a GPU, or if ours cannot be assembled."""

import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.prompt.notices import Notice
from ...text_encoders.weights import EncoderFile
from .devices.borrowing import IS_UNPATCHED, BorrowingRunner
from .encoder import LoadedEncoder

_log = logging.getLogger(__name__)

_REASON = "glyph_encoder_reason"  # the name of an attachment, which a patcher's clones keep


def clip_type(kind: str) -> Any:
    """As Load CLIP reads its `type`."""
    return getattr(comfy.sd.CLIPType, kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)


def load(files: Sequence[EncoderFile], kind: str, device_option: str) -> Any:
    for file in files:
        if not file.is_native:  # it would unpickle a GGUF file, or leave weights unset
            raise GlyphEncoderError(
                f"This needs ComfyUI's own encoder, which cannot read {file.name}. Use the single "
                "safetensors file that ComfyUI's workflow names."
            )
        file.stamps[0].check_unchanged()
    paths = [str(file.stamps[0].path) for file in files]
    options = {"load_device": CPU, "offload_device": CPU} if device_option == "cpu" else {}
    embeddings = folder_paths.get_folder_paths("embeddings")
    return comfy.sd.load_clip(paths, embeddings, clip_type(kind), options)


def runs_on_comfyui(reason: str) -> str:
    return Notice("host_code", "ComfyUI's own encoder is used, since {reason}.", reason=reason)


def explain(clip: Any, notice: str) -> None:
    _log.info("Glyph Encoder: %s", notice)
    clip.patcher.set_attachments(_REASON, notice)


def explanation(clip: Any) -> str | None:
    """Why one of our loaders gave ComfyUI's own CLIP, if one did."""
    found: str | None = getattr(getattr(clip, "patcher", None), "attachments", {}).get(_REASON)
    return found


def can_generate(clip: Any, gpu: torch.device | None) -> bool:
    """On a GPU it has CUDA graphs and flash decoding. It must be able to leave the card again."""
    return (
        gpu == management.text_encoder_device()
        and management.text_encoder_offload_device() == CPU
        and all(file.is_native for file in clip.encoder.files)
        and not _has_foreign_code(clip)
    )


def generate(clip: Any, write: Callable[[Any], Any]) -> Any:
    clone = _clone_of(clip)
    original = clip.encoder.builtin.patcher
    original.set_attachments(IS_UNPATCHED, False)
    ids = write(clone)
    is_patched = clone.patcher.patches or clone.patcher.weight_wrapper_patches
    original.set_attachments(IS_UNPATCHED, not is_patched)
    return ids


def leave_gpu(encoder: LoadedEncoder) -> None:
    if encoder.builtin is not None:
        management.unload_model_and_clones(encoder.builtin.patcher)


def _clone_of(clip: Any) -> Any:
    """ComfyUI's own CLIP, with the patches and the settings of this clone of ours."""
    encoder = clip.encoder
    if _has_foreign_code(clip):
        raise GlyphEncoderError(
            "This needs ComfyUI's own encoder, but another node has patched code into ours, which "
            "cannot be carried over. Use ComfyUI's own loader for this."
        )
    for runner in encoder.gpu_runners:  # the two copies never share a GPU
        if not isinstance(runner, BorrowingRunner):
            runner.release()
    if encoder.builtin is None:
        encoder.builtin = encoder.load_builtin()
    return copy_settings(clip, encoder.builtin.clone())


def copy_settings(source: Any, target: Any) -> Any:
    """To another CLIP of the same files. Hooks become patches, since a dynamic one takes none."""
    target.layer_idx, target.tokenizer_options = source.layer_idx, source.tokenizer_options
    ours, patcher = source.patcher, target.patcher
    patches = ours.all_patches().items()
    patcher.patches = {key: list(each.records) for key, each in patches if each.records}
    patcher.weight_wrapper_patches = {key: list(it.wrappers) for key, it in patches if it.wrappers}
    patcher.patches_uuid = ours.patches_uuid if ours.forced_hooks is None else uuid.uuid4()
    return target


def _has_foreign_code(clip: Any) -> bool:
    ours = clip.patcher
    return bool(ours.injections or ours.object_patches or clip.cond_stage_model is not ours.model)
