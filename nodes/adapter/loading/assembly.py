"""Has ComfyUI build its own tokenizer and model, and gives the model our weights."""

import copy
from collections.abc import Sequence
from textwrap import shorten
from typing import Any

import comfy.model_management as management
import comfy.sd
import folder_paths
import torch
from comfy.cli_args import args as flags
from torch import Tensor, nn

from ....text_encoders.architectures import HEAD_SIZE
from ....text_encoders.buffers import CPU
from ....text_encoders.weights import EncoderWeights, StoredTensor
from ..builtin import clip_type
from ..devices.gpu import is_memory_error
from ..devices.host import ComfyHost
from ..encoder import LoadedEncoder, NotUnderstood
from ..forward.comfyui import RunnerReader
from ..weights.binding import Recording, bind, by_name, unset_keys
from ..weights.operations import Operations
from . import forwards
from .outline import published_outline, state_of

# What ComfyUI's constructors raise if they have changed, or cannot use a file.
FAILURES = (TypeError, AttributeError, LookupError, ValueError, RuntimeError)
# Torch's words for a tensor of another shape, and ComfyUI's for a file without the tokenizer.
_MISFITS = ("size mismatch", "invalid tokenizer")


class Misfit(Exception):
    """The files are not those of the model that ComfyUI builds for the chosen type."""

    def __str__(self) -> str:
        return "this ComfyUI builds another model for it"


def assemble_files(encoder: LoadedEncoder) -> tuple[nn.Module, Any]:
    """The model and the tokenizer that Load CLIP would make of the encoder's files."""
    reader = RunnerReader(encoder)
    model, tokenizer = bind_files(encoder, reader)
    forwards.install(model, tokenizer, reader)
    return model, tokenizer


def bind_files(encoder: LoadedEncoder, reader: RunnerReader) -> tuple[nn.Module, Any]:
    """All that can find fault with the files. It computes nothing."""
    recording = Recording()
    model, tokenizer = _build(list(map(state_of, encoder.files)), encoder.options.target, recording)
    linear = {f"{n}.weight" for n, it in model.named_modules() if isinstance(it, Operations.Linear)}

    def source_of(key: str, built: Tensor) -> StoredTensor | None:
        stored, dtype = recording.source_of(key, built), narrow_type()
        return stored.narrowed(dtype) if stored and dtype and key in linear else stored

    bind(model, "", source_of, encoder, reader)
    for part in model.children():
        if (unset := unset_keys(part)) and all(unset.values()):
            raise Misfit
    for file in encoder.files:
        encoder.notices += file.check_read(ComfyHost.obstacle)
    return model, tokenizer


def assemble_target(
    encoder: LoadedEncoder, weights: EncoderWeights, kind: str
) -> tuple[nn.Module, Any]:
    """Those of the published encoder, with a decoder of the file's own size."""
    recording, reader = Recording(), RunnerReader(encoder)
    model, tokenizer = _build([published_outline(weights)], kind, recording)
    wrappers = [
        pair for pair in forwards.wrappers_of(model) if hasattr(pair[1].transformer, "model")
    ]
    if len(wrappers) != 1:
        raise NotUnderstood(f"it built {len(wrappers)} models like the one in {weights.name}")
    [(prefix, wrapper)] = wrappers
    with recording.running():
        _resize(wrapper, weights)
    head = {f"model.{key}": it for key, it in weights.unbuilt.items() if key == "lm_head.weight"}
    bind(model, "", by_name(prefix, weights.tensors | head, recording), encoder, reader)
    forwards.install(model, tokenizer, reader)
    return model, tokenizer


def narrow_type() -> torch.dtype | None:
    """Without a flag, ComfyUI names fp16 as a default that it does not apply to Qwen either."""
    narrow = (
        flags.fp8_e4m3fn_text_enc,
        flags.fp8_e5m2_text_enc,
        flags.fp16_text_enc,
        flags.bf16_text_enc,
    )
    return management.text_encoder_dtype() if any(narrow) else None


def _build(states: Sequence[dict[str, Tensor]], kind: str, recording: Recording) -> tuple[Any, Any]:
    # ComfyUI loads a model at once if it starts out on its load device, and these two differ.
    options = {"load_device": CPU, "offload_device": CPU, "initial_device": torch.device("cpu", 0)}
    embeddings = folder_paths.get_folder_paths("embeddings")
    try:
        with recording.running():
            clip = comfy.sd.load_text_encoder_state_dicts(
                list(states),
                embeddings,
                clip_type(kind),
                options | {"custom_operations": Operations},
                disable_dynamic=True,
            )
    except FAILURES as error:
        if is_memory_error(error):
            raise
        if any(each in str(error) for each in _MISFITS):
            raise Misfit from error
        cause = f"{type(error).__name__}: {shorten(str(error), 120)}"
        raise NotUnderstood(f"this ComfyUI builds it in another way ({cause})") from error
    return clip.cond_stage_model, clip.tokenizer


def _resize(wrapper: Any, weights: EncoderWeights) -> None:
    decoder, size = wrapper.transformer.model, weights.size
    sizes = {
        "hidden_size": size["width"],
        "intermediate_size": size["feed_forward"],
        "num_attention_heads": size["query_width"] // HEAD_SIZE,
        "num_key_value_heads": size["key_width"] // HEAD_SIZE,
        "vocab_size": size["vocabulary"],
    }
    if not isinstance(wrapper.layer, list):  # as `combined.fitted` has it
        sizes["num_hidden_layers"] = min(decoder.config.num_hidden_layers, size["blocks"])
    if any(getattr(decoder.config, name) != value for name, value in sizes.items()):
        config, dtype = copy.copy(decoder.config), decoder.embed_tokens.weight.dtype
        vars(config).update(sizes)
        wrapper.transformer.model = type(decoder)(config, device=CPU, dtype=dtype, ops=Operations)
