"""Wan publishes its UMT5 under names of its own, as in `umt5-xxl-enc-bf16`."""

import re
from dataclasses import replace

from .contents import Contents

_SIGNATURE = "blocks.0.pos_embedding.embedding.weight"
_OUTSIDE = {"token_embedding": "shared", "norm": "encoder.final_layer_norm"}
_INSIDE = {
    "pos_embedding.embedding": "0.SelfAttention.relative_attention_bias",
    **{f"attn.{each}": f"0.SelfAttention.{each}" for each in "qkvo"},
    "norm1": "0.layer_norm",
    "norm2": "1.layer_norm",
    "ffn.gate.0": "1.DenseReluDense.wi_0",
    "ffn.fc1": "1.DenseReluDense.wi_1",
    "ffn.fc2": "1.DenseReluDense.wo",
}


def with_usual_names(contents: Contents) -> Contents:
    """Those of `transformers`, which ComfyUI uses too."""
    if _SIGNATURE not in contents.entries:
        return contents
    entries = {}
    for key, entry in contents.entries.items():
        layer, dot, part = key.rpartition(".")
        entries[_renamed(layer) + dot + part] = entry
    markers = {_renamed(layer): each for layer, each in contents.layer_markers.items()}
    return replace(contents, entries=entries, layer_markers=markers, is_renamed=True)


def _renamed(layer: str) -> str:
    if (match := re.fullmatch(r"blocks\.([0-9]+)\.(.+)", layer)) and match[2] in _INSIDE:
        return f"encoder.block.{match[1]}.layer.{_INSIDE[match[2]]}"
    return _OUTSIDE.get(layer, layer)
