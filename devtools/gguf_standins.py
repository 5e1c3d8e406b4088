"""Stand-ins for ComfyUI's Qwen3.5, Gemma 3 and Gemma 4, as llama.cpp's converter writes them.

The names come from the `gguf` package, and not from the tables that read the files.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import comfy_standins
from .standins import Recipe, quantize

_F32 = gguf.GGMLQuantizationType.F32
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# Gemma 4's tokens that ComfyUI knows by their numbers.
_SPECIAL = {0: "<pad>", 1: "<eos>", 2: "<bos>", 3: "<unk>", 105: "<|turn>", 106: "<turn|>"}
_SPECIAL |= {258880: "<|image|>", 258881: "<|audio|>", 258884: "<|video|>"}
GEMMA4_MERGES = [("t", "h"), ("th", "e"), ("▁", "the"), ("\n", "\n")]
# The `gguf` package may not know the projector of Gemma 4 12B yet.
_UNIFIED = {"patch_dense": "patch_embd", "patch_ln1": "patch_norm.1", "patch_ln2": "patch_norm.2"}
_UNIFIED |= {"pos_norm": "patch_norm.3", "pos_embedding": "position_embd.weight"}
# From ComfyUI's keys to those that the converter looks up.
_RENAMED = {
    "model.lm_head": "lm_head",
    ".dt_bias": ".dt_proj.bias",
    "vision_model.encoder.": "vision_model.model.",
    "vision_model.patch_embedder": "model.vision_tower.patch_embedder",
    "audio_model": "conformer",
    "multi_modal_projector.embedding": "model.embed_vision.embedding",
    "audio_projector": "model.embed_audio",
    ".linear.weight": ".weight",
    **{name: f"{name}.weight" for name in ("layer_scalar", "per_dim_scale", "embedding_table")},
}


@dataclass(frozen=True)
class Entry:
    name: str
    recipes: tuple[Recipe, ...]  # whose rows follow each other
    change: Callable[[Tensor], Tensor] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        whole = torch.cat([torch.empty(each.shape, device="meta") for each in self.recipes])
        return tuple((self.change(whole) if self.change else whole).shape)

    def packed(self, ggml_type: gguf.GGMLQuantizationType) -> Tensor:
        store = partial(quantize, ggml_type=ggml_type)
        if self.change is None:
            return torch.cat([each.make(0, store).flatten() for each in self.recipes])
        return store(self.change(torch.cat([each.make(0) for each in self.recipes])).flatten())


def recipes_for(transformer: Any) -> list[Recipe]:
    """With the bounds of Gemma 4's towers, each as a vector of one number."""
    bounds = [key for key, each in transformer.state_dict().items() if not each.ndim]
    return [
        *comfy_standins.recipes_for(transformer),
        *(Recipe(key, (1,), 0.2, 2.0 if key.endswith("max") else -2.0) for key in bounds),
    ]


def gemma4_tokens() -> list[str]:
    words = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nabcdefghijklmnopqrstuvwxyz"]
    known = _SPECIAL | dict(enumerate([*words, *map("".join, GEMMA4_MERGES)], 238))
    return [known.get(number, f"<unused{number}>") for number in range(262144)]


def write_decoder(path: Path, transformer: Any, storage: str, is_joined: bool = False) -> Path:
    """Of Qwen3.5 or Gemma 4. Later converters write some of Qwen3.5's matrices `is_joined`."""
    config = transformer.model.config
    is_qwen = hasattr(config, "linear_num_key_heads")
    kind, blocks = "qwen35" if is_qwen else "gemma4", config.num_hidden_layers
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], blocks)
    entries = [
        Entry(
            _name(names, each.key), (each,), _qwen35_change(each.key, config) if is_qwen else None
        )
        for each in recipes_for(transformer)
        if each.key.startswith("model.")
    ]
    settings = {
        "block_count": blocks,
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": [it.mlp.up_proj.out_features for it in transformer.model.layers],
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        **(_qwen35_settings(config) if is_qwen else _gemma4_settings(transformer.model)),
    }
    settings = {f"{kind}.{key}": value for key, value in settings.items()}
    if is_qwen:
        settings["tokenizer.ggml.model"] = "none"
    else:
        settings |= {f"tokenizer.ggml.{key}": it for key, it in _gemma4_tokenizer().items()}
        pairs = config.global_head_dim // 2  # of which only a share is turned
        unturned = torch.arange(pairs) >= config.partial_rotary_factor * pairs
        factors = Recipe("factors", (pairs,), 0.0, 1.0)
        entries.append(
            Entry("rope_freqs.weight", (factors,), lambda it: it + 1e30 * unturned.to(it))
        )
    return _write(path, kind, settings, _joined(entries) if is_joined else entries, storage)


def write_projector(path: Path, transformer: Any, storage: str = "F32") -> Path:
    keys = transformer.state_dict().keys()
    marks = {
        "visual.merger.norm.weight": "qwen3vl_merger",
        "vision_model.post_layernorm.weight": "gemma3",
        "vision_model.pos_embedding": "gemma4uv",
    }
    kind = next((each for key, each in marks.items() if key in keys), "gemma4v")
    recipes = [each for each in recipes_for(transformer) if not each.key.startswith("model.")]
    entries = [entry for each in recipes for entry in _tower_entries(each, kind)]
    setting = "clip.vision.projector_type" if "gemma4" in kind else "clip.projector_type"
    return _write(path, "clip", {setting: kind}, entries, storage)


def _name(names: gguf.TensorNameMap, key: str, renamed: Mapping[str, str] = _RENAMED) -> str:
    for old, new in renamed.items():
        key = key.replace(old, new)
    name = names.get_name(key, _SUFFIXES)
    assert name is not None, key
    return name


def _qwen35_change(key: str, config: Any) -> Callable[[Tensor], Tensor] | None:
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    size = config.linear_value_head_dim

    def dealt(values: Tensor, size: int = size, start: int = 0) -> Tensor:
        """Every key's first head, then every key's second."""
        places = torch.arange(heads * size).view(keys, -1, size).transpose(0, 1).flatten()
        return values[torch.cat([torch.arange(start), start + places]).to(values.device)]

    start, layer = 2 * keys * config.linear_key_head_dim, key.partition("linear_attn.")[2]
    changes: dict[str, Callable[[Tensor], Tensor]] = {
        "in_proj_qkv.weight": partial(dealt, start=start),
        "in_proj_z.weight": dealt,
        "out_proj.weight": lambda values: dealt(values.t()).t(),
        "conv1d.weight": lambda values: dealt(values.squeeze(1), start=start),
        "A_log": lambda values: dealt(-values.exp(), 1),
    }
    changes |= dict.fromkeys(
        ("in_proj_a.weight", "in_proj_b.weight", "dt_bias"), partial(dealt, size=1)
    )
    return (lambda it: it + 1) if key.endswith("norm.weight") and not layer else changes.get(layer)


def _joined(entries: list[Entry]) -> list[Entry]:
    found = {each.name: each for each in entries}
    for first, second, both in (
        ("attn_qkv.", "attn_gate.", "attn_qkv_gate."),
        ("ssm_beta.", "ssm_alpha.", "ssm_beta_alpha."),
    ):
        for name in [each for each in found if first in each]:
            pair = found.pop(name), found.pop(name.replace(first, second))
            recipes, name = (*pair[0].recipes, *pair[1].recipes), name.replace(first, both)
            found[name] = Entry(name, recipes, partial(_change_each, pair))
    return list(found.values())


def _change_each(entries: tuple[Entry, ...], rows: Tensor) -> Tensor:
    parts = zip(entries, torch.split(rows, [each.shape[0] for each in entries]), strict=True)
    return torch.cat([each.change(part) if each.change else part for each, part in parts])


def _qwen35_settings(config: Any) -> dict[str, Any]:
    return {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_sections": [*config.mrope_section, 0],
        "rope.dimension_count": int(config.head_dim * config.partial_rotary_factor),
        "rope.freq_base": config.rope_theta,
        "ssm.conv_kernel": config.conv_kernel_size,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "full_attention_interval": 4,
    }


def _gemma4_settings(decoder: Any) -> dict[str, Any]:
    config = decoder.config
    sizes = {"": config.global_head_dim, "_swa": config.head_dim}
    names = "attention.key_length", "attention.value_length", "rope.dimension_count"
    return {
        **{name + end: size for name in names for end, size in sizes.items()},
        "attention.head_count_kv": [each.self_attn.num_kv_heads for each in decoder.layers],
        "attention.sliding_window": config.sliding_attention[0],
        "attention.sliding_window_pattern": [bool(it.sliding_attention) for it in decoder.layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "rope.freq_base": config.rope_theta[0],
        "rope.freq_base_swa": config.rope_theta[1],
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def _gemma4_tokenizer() -> dict[str, Any]:
    tokens, kinds = gemma4_tokens(), gguf.TokenType
    types = [kinds.BYTE if each.startswith("<0x") else kinds.NORMAL for each in tokens]
    return {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [int(kinds.CONTROL if n in _SPECIAL else it) for n, it in enumerate(types)],
        "merges": list(map(" ".join, GEMMA4_MERGES)),
    }


def _tower_entries(recipe: Recipe, kind: str) -> Iterator[Entry]:
    key, names = recipe.key, gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32)
    changes: dict[str, Callable[[Tensor], Tensor]] = {
        "soft_emb_norm.weight": lambda values: values + 1,
        "per_dim_scale": functional.softplus,
        "depthwise_conv1d.weight": lambda values: values.squeeze(1),
        "input_proj.weight": lambda it: it.view(len(it), 16, 16, 3).permute(0, 3, 1, 2),
        "pos_embedding": lambda values: values.transpose(0, 1),
    }
    for ending in ("patch_dense.weight", "patch_ln1.weight", "patch_ln1.bias"):
        changes[ending] = lambda it: torch.cat([it[..., colour::3] for colour in range(3)], -1)
    change = next((each for ending, each in changes.items() if key.endswith(ending)), None)
    entry, layer = Entry("", (recipe,), change), key.split(".")[1]
    if key == "visual.patch_embed.proj.weight":
        yield Entry("v.patch_embd.weight", (recipe,), lambda values: values[:, :, 0])
        yield Entry("v.patch_embd.weight.1", (recipe,), lambda values: values[:, :, 1])
    elif layer == "merger":
        name = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[key.split(".")[2]]
        yield replace(entry, name=f"{name}.{key.split('.')[3]}")
    elif layer in _UNIFIED and kind == "gemma4uv":
        yield replace(entry, name=key.replace(f"vision_model.{layer}", f"v.{_UNIFIED[layer]}"))
    else:
        siglip = {"vision_model": "vision_tower.vision_model", "_weight": ".weight"}
        yield replace(entry, name=_name(names, key, siglip if kind == "gemma3" else _RENAMED))


def _write(
    path: Path, kind: str, settings: Mapping[str, Any], entries: list[Entry], storage: str
) -> Path:
    writer, matrix_type = gguf.GGUFWriter(path, kind), gguf.GGMLQuantizationType[storage]
    for key, value in settings.items():
        is_count = type(value) is int
        value_type = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    block, types = gguf.GGML_QUANT_SIZES[matrix_type][0], []
    for each in entries:
        shape = each.shape
        types.append(matrix_type if len(shape) == 2 and shape[1] % block == 0 else _F32)
        packed = gguf.quant_shape_to_byte_shape(shape, types[-1])
        writer.add_tensor_info(each.name, packed, np.dtype(np.uint8), math.prod(packed), types[-1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for each, ggml_type in zip(entries, types, strict=True):
        writer.write_tensor_data(each.packed(ggml_type).numpy())
    writer.close()
    return path
