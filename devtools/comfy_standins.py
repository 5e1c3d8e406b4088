"""Random stand-ins for any encoder that ComfyUI builds, with the shapes of ComfyUI's own model."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
from torch import Tensor, nn

from ..text_encoders import families
from . import standins
from .resizing import PROBE_WIDTH

# Gemma 4's tokens that ComfyUI knows by their numbers.
_SPECIAL = {"<|image|>": 258880, "<|audio|>": 258881, "<|video|>": 258884}


def tokenizer_json() -> Tensor:
    """A byte-level tokenizer without merges, for Gemma 4 and GPT-OSS."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: 200 + number for number, letter in enumerate(letters)} | _SPECIAL
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.add_special_tokens(list(_SPECIAL))
    return torch.tensor(list(made.to_str().encode()), dtype=torch.uint8)


def tokenizer_tensors() -> dict[str, Tensor]:
    return {
        "spiece_model": standins.spiece_model(families.GEMMA3),
        "tokenizer_json": tokenizer_json(),
    }


@contextlib.contextmanager
def told(*kinds: str) -> Iterator[None]:
    """ComfyUI tells its encoders by their published sizes. This names each file's instead."""
    import comfy.sd

    answers: dict[int, Any] = {}

    def detect(state: Mapping[str, Tensor]) -> Any:
        kind = kinds[min(len(answers), len(kinds) - 1)]
        return answers.setdefault(id(state), comfy.sd.TEModel[kind])

    load = comfy.sd.load_text_encoder_state_dicts

    def load_anew(*given: Any, **named: Any) -> Any:
        answers.clear()
        return load(*given, **named)

    with mock.patch.multiple(
        comfy.sd, detect_te_model=detect, load_text_encoder_state_dicts=load_anew
    ):
        yield


def empty_model(type_: str, files: int, tokens: Mapping[str, Tensor]) -> nn.Module:
    """What ComfyUI builds for a `type`, without weights."""
    import comfy.ops
    import comfy.sd

    class Operations(comfy.ops.manual_cast):  # type: ignore[misc]
        class MoEExperts(nn.Module):
            def __init__(self, num_experts: int, in_features: int, out_features: int, **_: Any):
                super().__init__()
                shape = num_experts, out_features, in_features
                self.weight = nn.Parameter(torch.empty(shape, device="meta"))
                self.bias = nn.Parameter(torch.empty(shape[:2], device="meta"))

    options = {"initial_device": torch.device("meta"), "custom_operations": Operations}
    kind = getattr(comfy.sd.CLIPType, type_.upper())
    with mock.patch.object(comfy.sd.CLIP, "load_sd", lambda *_: ([], [])):
        states = [dict(tokens) for _ in range(files)]
        clip = comfy.sd.load_text_encoder_state_dicts(states, None, kind, options)
    model: nn.Module = clip.cond_stage_model
    return model


def transformers_of(model: nn.Module) -> list[Any]:
    """One for each file."""
    return [each.transformer for each in model.modules() if hasattr(each, "transformer")]


def recipes_for(transformer: nn.Module) -> list[standins.Recipe]:
    """Of sizes that keep the activations near 1."""
    recipes = []
    for key, each in transformer.state_dict().items():
        layer, shape = transformer.get_submodule(key.rpartition(".")[0]), tuple(each.shape)
        if not shape:  # the bounds of Gemma 4's towers, which ComfyUI sets to infinity
            continue
        if key.endswith("q_norm.weight") and "Gemma4" in str(type(transformer).__mro__):
            # It does not scale its scores, so a trained model's queries are small instead.
            recipes.append(standins.Recipe(key, shape, 0.1 * shape[0] ** -0.5, shape[0] ** -0.5))
        elif isinstance(layer, nn.Embedding):
            is_scaled = type(layer).__name__ == "ScaledEmbedding"
            recipes.append(standins.Recipe(key, shape, shape[1] ** -0.5 if is_scaled else 1.0))
        elif len(shape) > 1 and not key.endswith("bias"):
            inputs = (
                shape[-1]
                if hasattr(layer, "in_features") or len(shape) == 3
                else math.prod(shape[1:])
            )
            recipes.append(standins.Recipe(key, shape, 0.5 / math.sqrt(inputs)))
        else:
            is_gain = key.endswith(("weight", "layer_scalar")) and not getattr(layer, "add", False)
            recipes.append(standins.Recipe(key, shape, 0.1, mean=float(is_gain)))
    return recipes


def write(path: Path, transformer: nn.Module, storage: str, tokens: Mapping[str, Tensor]) -> Path:
    standins.write_safetensors(path, recipes_for(transformer), storage, 0, tokens)
    return path


@contextlib.contextmanager
def configured(kind: type, settings: Mapping[str, Any]) -> Iterator[None]:
    """A class of ComfyUI's gets these settings, wherever its configuration has them."""
    build = kind.__init__  # type: ignore[misc]

    @functools.wraps(build)
    def changed(self: Any, config: Any, *given: Any, **named: Any) -> None:
        if isinstance(config, dict):
            config = config | {name: it for name, it in settings.items() if name in config}
        elif config.hidden_size != PROBE_WIDTH:
            vars(config).update({k: it for k, it in settings.items() if hasattr(config, k)})
        build(self, config, *given, **named)

    with mock.patch.object(kind, "__init__", changed):
        yield
