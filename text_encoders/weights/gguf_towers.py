"""The projectors (mmproj) of Qwen3.5, Gemma 3 and Gemma 4, under the keys of ComfyUI's models."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..architectures import qwen3_tower
from .contents import Contents, Listing
from .gguf_conversion import checking
from .gguf_entries import changed, in_blocks, rename, values_of
from .projectors import PATCH_FRAMES

Entries = dict[str, Listing]

_ATTENTION = {f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"}
_QWEN35_NAMES = qwen3_tower(width=0, blocks=0, feed_forward=0, deepstack=()).gguf_names()
_GEMMA3_NAMES = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.post_ln": "vision_model.post_layernorm",
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    **in_blocks(
        "v.blk",
        "vision_model.encoder.layers",
        {
            **_ATTENTION,
            "attn_out": "self_attn.out_proj",
            "ln1": "layer_norm1",
            "ln2": "layer_norm2",
            "ffn_up": "mlp.fc1",
            "ffn_down": "mlp.fc2",
        },
    ),
}


def _clipped(layers: dict[str, str]) -> dict[str, str]:
    """Gemma 4's towers keep each linear layer inside one that bounds its inputs and outputs."""
    return layers | {f"{theirs}.weight": f"{it}.linear.weight" for theirs, it in layers.items()}


_GEMMA4_OUTPUTS = {
    "mm.input_projection": "multi_modal_projector.embedding_projection",
    "mm.a.input_projection": "audio_projector.embedding_projection",
}
_GEMMA4_VISION_BLOCK = {
    **_clipped(_ATTENTION | {"attn_out": "self_attn.o_proj"}),
    **_clipped({f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")}),
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA4_AUDIO_BLOCK = {
    **_clipped(_ATTENTION | {"attn_out": "self_attn.post"}),
    **_clipped({"ffn_up": "feed_forward1.ffw_layer_1", "ffn_down": "feed_forward1.ffw_layer_2"}),
    **_clipped({"ffn_up_1": "feed_forward2.ffw_layer_1"}),
    **_clipped({"ffn_down_1": "feed_forward2.ffw_layer_2"}),
    **_clipped({"conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end"}),
    "ffn_norm": "feed_forward1.pre_layer_norm",
    "ffn_post_norm": "feed_forward1.post_layer_norm",
    "ffn_norm_1": "feed_forward2.pre_layer_norm",
    "ffn_post_norm_1": "feed_forward2.post_layer_norm",
    "conv_norm": "lconv1d.pre_layer_norm",  # these two are named the wrong way round
    "norm_conv": "lconv1d.conv_norm",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "ln2": "norm_out",
}
_SUBSAMPLER = "audio_model.subsample_conv_projection"
_GEMMA4_NAMES = {
    **_GEMMA4_OUTPUTS,
    "v.patch_embd": "vision_model.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_model.patch_embedder.position_embedding_table",
    **{f"v.std_{each}": f"vision_model.std_{each}" for each in ("bias", "scale")},
    **in_blocks("v.blk", "vision_model.encoder.layers", _GEMMA4_VISION_BLOCK),
    **{f"a.conv1d.{n}": f"{_SUBSAMPLER}.layer{n}.conv" for n in "01"},
    **{f"a.conv1d.{n}.norm": f"{_SUBSAMPLER}.layer{n}.norm" for n in "01"},
    "a.input_projection": f"{_SUBSAMPLER}.input_proj_linear",
    "a.pre_encode.out": "audio_model.output_proj",
    **in_blocks("a.blk", "audio_model.layers", _GEMMA4_AUDIO_BLOCK),
}
_GEMMA4_UNIFIED_NAMES = {
    **_GEMMA4_OUTPUTS,
    "v.patch_norm.1": "vision_model.patch_ln1",
    "v.patch_embd": "vision_model.patch_dense",
    "v.patch_norm.2": "vision_model.patch_ln2",
    "v.position_embd.weight": "vision_model.pos_embedding",
    "v.patch_norm.3": "vision_model.pos_norm",
}


def towers_in(contents: Contents) -> Entries:
    """Empty unless the file is a projector of one of these kinds."""
    settings = contents.gguf_settings
    kind = settings.get("clip.vision.projector_type") or settings.get("clip.projector_type")
    with checking(contents):
        return restore(contents.entries) if (restore := _KINDS.get(str(kind))) else {}


def _qwen35(entries: Entries) -> Entries:
    if any(name.startswith("v.deepstack.") for name in entries):  # Qwen3-VL's, and otherwise alike
        return {}
    first, second = (entries[name] for name in PATCH_FRAMES)
    kernel = changed(first, lambda frame: torch.stack([frame, frame], dim=2))
    if first.shape != second.shape:
        raise ValueError("The two frames of the patch embedding differ.")
    kernel = replace(kernel, load=lambda: torch.stack([values_of(first), values_of(second)], dim=2))
    return _restored(entries | {PATCH_FRAMES[0]: kernel}, _QWEN35_NAMES, {})


def _gemma3(entries: Entries) -> Entries:
    names, (rows, columns) = dict(_GEMMA3_NAMES), entries["v.blk.0.ffn_up.weight"].shape
    if rows < columns:  # llama.cpp's first converter swapped the two, and its files are still used
        up, down = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
        names[up], names[down] = names[down], names[up]
    return _restored(entries, names, {"mm.soft_emb_norm.weight": lambda values: values - 1})


def _gemma4(entries: Entries) -> Entries:
    changes: dict[str | tuple[str, ...], Callable[[Tensor], Tensor]] = {
        "v.patch_embd.weight": lambda kernel: kernel.permute(0, 2, 3, 1).flatten(1),
        ("_min", "_max"): lambda bound: bound.reshape(()),
        "conv_dw.weight": lambda kernel: kernel[:, None],
        "per_dim_scale.weight": lambda scale: scale + (-torch.expm1(-scale)).log(),  # of softplus
    }
    return _restored(entries, _GEMMA4_NAMES, changes)


def _gemma4_unified(entries: Entries) -> Entries:
    def colours_last(patch: Tensor) -> Tensor:
        return torch.unflatten(patch, -1, (3, -1)).transpose(-1, -2).flatten(-2)

    changes: dict[str | tuple[str, ...], Callable[[Tensor], Tensor]] = {
        ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"): colours_last,
        "v.position_embd.weight": lambda table: table.transpose(0, 1),
    }
    return _restored(entries, _GEMMA4_UNIFIED_NAMES, changes)


def _restored(
    entries: Entries,
    names: dict[str, str],
    changes: dict[str | tuple[str, ...], Callable[[Tensor], Tensor]],
) -> Entries:
    """`changes` go by how a tensor's name ends."""
    restored = {}
    for name, entry in entries.items():
        change = next((each for ending, each in changes.items() if name.endswith(ending)), None)
        restored[rename(name, names)] = changed(entry, change) if change else entry
    return restored


_KINDS: dict[str, Callable[[Entries], Entries]] = {
    "qwen3vl_merger": _qwen35,
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "gemma4uv": _gemma4_unified,
}
