"""Qwen3.5 and Gemma 4 from llama.cpp's files, with the names and values that ComfyUI expects."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..families import GEMMA3
from .contents import Contents, Listing
from .gguf_entries import BLOCK_NUMBER, changed, in_blocks, rename, split_rows
from .head_order import HeadOrder

Entries = dict[str, Listing]

_GEMMA3_NAMES = GEMMA3.architecture.gguf_names()
_GEMMA4_NAMES = {
    **_GEMMA3_NAMES,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **in_blocks(
        "blk",
        "model.layers",
        {
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
        },
    ),
}
_QWEN35_NAMES = {
    **{k: it.replace("model.", "model.language_model.") for k, it in _GEMMA3_NAMES.items()},
    **in_blocks(
        "blk",
        "model.language_model.layers",
        {
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_out": "linear_attn.out_proj",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_norm": "linear_attn.norm",
            "ssm_dt.bias": "linear_attn.dt_bias",
            "ssm_a": "linear_attn.A_log",
        },
    ),
}


def _gemma4(contents: Contents) -> Entries:
    """Unlike Gemma 3's, its norms are stored as they are."""
    return {rename(name, _GEMMA4_NAMES): entry for name, entry in contents.entries.items()}


def _qwen35(contents: Contents) -> Entries:
    settings = {key.removeprefix("qwen35."): it for key, it in contents.gguf_settings.items()}
    keys, heads = settings["ssm.group_count"], settings["ssm.time_step_rank"]
    start, width = 2 * keys * settings["ssm.state_size"], settings["ssm.inner_size"]
    if min(keys, heads, start, width) <= 0 or heads % keys or width % heads:
        raise ValueError("The heads do not divide.")
    # The last blocks may only guess further tokens, which ComfyUI does without.
    blocks = settings["block_count"] - settings.get("nextn_predict_layers", 0)
    # Later converters join the matrices that have one input.
    joined = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", start + width),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", heads),
    }
    of_heads, of_values = HeadOrder(0, 0, keys, 1), HeadOrder(0, 0, keys, width // heads)
    orders = {
        **dict.fromkeys(("attn_qkv", "ssm_conv1d"), of_values._replace(start=start)),
        **dict.fromkeys(("ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"), of_heads),
        "attn_gate": of_values,
        "ssm_out": of_values._replace(axis=1),
    }

    def restored(name: str, entry: Listing) -> Listing:
        layer = _layer_of(name)
        if name.endswith("_norm.weight") and layer != "ssm_norm":
            return changed(entry, lambda values: values - 1)
        if (order := orders.get(layer)) is None or name.endswith("scale"):
            return entry
        if entry.shape[order.axis] != order.start + heads * order.size:
            raise ValueError(f"The heads do not fit {name}.")
        reorder = partial(order.as_in_model, axis=0)
        if layer == "ssm_a":
            return changed(entry, lambda values: reorder(-values).log())
        if layer == "ssm_conv1d":
            return changed(entry, lambda values: reorder(values)[:, None])
        if layer == "ssm_dt":
            return changed(entry, reorder)
        return replace(entry, order=order) if heads > keys else entry

    entries: Entries = {}
    for name, entry in contents.entries.items():
        if (number := BLOCK_NUMBER.search(name)) and int(number[0]) >= blocks:
            continue
        parts, layer = {name: entry}, _layer_of(name)
        if layer in joined and name.endswith(".weight"):
            *layers, rows = joined[layer]
            names = (name.replace(layer, each) for each in layers)
            parts = dict(zip(names, split_rows(entry, rows), strict=True))
        entries |= {rename(key, _QWEN35_NAMES): restored(key, it) for key, it in parts.items()}
    return entries


def _layer_of(name: str) -> str:
    return name.split(".")[2] if name.startswith("blk.") else ""


# By llama.cpp's name of the architecture. We have no model of these, so ComfyUI's runs.
DECODERS: dict[str, Callable[[Contents], Entries]] = {"qwen35": _qwen35, "gemma4": _gemma4}
