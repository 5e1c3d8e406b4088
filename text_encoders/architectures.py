"""The layers of each model, with their names and shapes in the published files."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

HEAD_SIZE = 128  # of every Qwen

Size = Mapping[str, int]  # "blocks", and the lengths that shapes name
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Part:
    """One layer: a weight, and perhaps a bias."""

    kind: Literal["linear", "norm", "table"]
    name: str
    axes: str  # lengths of the size, numbers or products, as in "3*width width"
    gguf_name: str = ""
    bias: bool = False

    def shapes(self, size: Size) -> dict[str, tuple[int, ...]]:
        shape = tuple(
            math.prod(int(each) if each.isdigit() else size[each] for each in axis.split("*"))
            for axis in self.axes.split()
        )
        bias = {f"{self.name}.bias": shape[:1]} if self.bias else {}
        return {f"{self.name}.weight": shape, **bias}


@dataclass(frozen=True)
class Architecture:
    """Layers before, in and after a stack of equal blocks."""

    published: Size
    before: tuple[Part, ...]
    stem: str  # what precedes a block's number
    gguf_stem: str
    block: tuple[Part, ...]
    after: tuple[Part, ...]
    divisors: tuple[tuple[str, str | int], ...] = ()  # a length, and what must divide it
    unbuilt_gguf_names: Mapping[str, str] = field(default_factory=dict)  # CLIPSave keeps these
    deepstack: tuple[int, ...] = ()  # a tower's blocks, from 0, that feed the decoder's first ones

    def parts(self, blocks: int) -> Iterator[Part]:
        yield from self.before
        for number in range(blocks):
            yield from self._numbered(str(number))
        yield from self.after

    def shapes(self, size: Size) -> dict[str, tuple[int, ...]]:
        parts = self.parts(size["blocks"])
        return {key: shape for part in parts for key, shape in part.shapes(size).items()}

    def gguf_names(self) -> dict[str, str]:
        """llama.cpp's names of the layers, and ours. `{}` stands for a block's number."""
        parts = (*self.before, *self._numbered("{}"), *self.after)
        return {**self.unbuilt_gguf_names, **{p.gguf_name: p.name for p in parts if p.gguf_name}}

    def _numbered(self, number: str) -> Iterator[Part]:
        for part in self.block:
            name = f"{self.stem}.{number}.{part.name}"
            yield replace(part, name=name, gguf_name=f"{self.gguf_stem}.{number}.{part.gguf_name}")


def qwen(
    generation: Literal["2.5", "3"],
    *,
    width: int,
    blocks: int,
    heads: int,
    key_heads: int,
    feed_forward: int,
    has_final_norm: bool = True,
) -> Architecture:
    """Qwen3 has a norm for each head's queries and keys, where Qwen2.5 has biases."""
    bias = generation == "2.5"
    head_norms = (
        Part("norm", "self_attn.q_norm", str(HEAD_SIZE), "attn_q_norm"),
        Part("norm", "self_attn.k_norm", str(HEAD_SIZE), "attn_k_norm"),
    )
    return Architecture(
        published={
            "width": width,
            "blocks": blocks,
            "query_width": heads * HEAD_SIZE,
            "key_width": key_heads * HEAD_SIZE,
            "feed_forward": feed_forward,
            "vocabulary": 152064 if generation == "2.5" else 151936,
        },
        before=(Part("table", "model.embed_tokens", "vocabulary width", "token_embd"),),
        stem="model.layers",
        gguf_stem="blk",
        block=(
            Part("norm", "input_layernorm", "width", "attn_norm"),
            Part("linear", "self_attn.q_proj", "query_width width", "attn_q", bias),
            Part("linear", "self_attn.k_proj", "key_width width", "attn_k", bias),
            Part("linear", "self_attn.v_proj", "key_width width", "attn_v", bias),
            *(() if bias else head_norms),
            Part("linear", "self_attn.o_proj", "width query_width", "attn_output"),
            Part("norm", "post_attention_layernorm", "width", "ffn_norm"),
            Part("linear", "mlp.gate_proj", "feed_forward width", "ffn_gate"),
            Part("linear", "mlp.up_proj", "feed_forward width", "ffn_up"),
            Part("linear", "mlp.down_proj", "width feed_forward", "ffn_down"),
        ),
        after=(Part("norm", "model.norm", "width", "output_norm"),) if has_final_norm else (),
        divisors=(("key_width", HEAD_SIZE), ("query_width", "key_width")),
        unbuilt_gguf_names={"output": "lm_head"},
    )


def qwen3_tower(
    *, width: int, blocks: int, feed_forward: int, deepstack: tuple[int, ...]
) -> Architecture:
    def merger(name: str, normed: str, gguf_names: list[str]) -> Iterator[Part]:
        norm, first, second = gguf_names
        yield Part("norm", f"visual.{name}.norm", normed, norm, bias=True)
        yield Part("linear", f"visual.{name}.linear_fc1", "4*width 4*width", first, bias=True)
        yield Part("linear", f"visual.{name}.linear_fc2", "text_width 4*width", second, bias=True)

    mergers = list(merger("merger", "width", ["v.post_ln", "mm.0", "mm.2"]))
    for number, block in enumerate(deepstack):
        names = [f"v.deepstack.{block}.{layer}" for layer in ("norm", "fc1", "fc2")]
        mergers += merger(f"deepstack_merger_list.{number}", "4*width", names)
    return Architecture(
        published={"width": width, "blocks": blocks, "feed_forward": feed_forward},
        before=(
            Part("table", "visual.patch_embed.proj", "width 3 2 16 16", "v.patch_embd", bias=True),
            Part("table", "visual.pos_embed", "2304 width", "v.position_embd"),
        ),
        stem="visual.blocks",
        gguf_stem="v.blk",
        block=(
            Part("norm", "norm1", "width", "ln1", bias=True),
            Part("linear", "attn.qkv", "3*width width", "attn_qkv", bias=True),
            Part("linear", "attn.proj", "width width", "attn_out", bias=True),
            Part("norm", "norm2", "width", "ln2", bias=True),
            Part("linear", "mlp.linear_fc1", "feed_forward width", "ffn_up", bias=True),
            Part("linear", "mlp.linear_fc2", "width feed_forward", "ffn_down", bias=True),
        ),
        after=tuple(mergers),
        deepstack=deepstack,
    )


QWEN25_TOWER = Architecture(
    published={"width": 1280, "blocks": 32, "feed_forward": 3420},
    # A patch is 3 colours of 2 frames of 14 x 14 pixels, and the merger joins 2 x 2 patches.
    before=(Part("table", "visual.patch_embed.proj", "width 3 2 14 14", "v.patch_embd"),),
    stem="visual.blocks",
    gguf_stem="v.blk",
    block=(
        Part("norm", "norm1", "width", "ln1"),
        Part("linear", "attn.qkv", "3*width width", "attn_qkv", bias=True),
        Part("linear", "attn.proj", "width width", "attn_out", bias=True),
        Part("norm", "norm2", "width", "ln2"),
        Part("linear", "mlp.gate_proj", "feed_forward width", "ffn_gate", bias=True),
        Part("linear", "mlp.up_proj", "feed_forward width", "ffn_up", bias=True),
        Part("linear", "mlp.down_proj", "width feed_forward", "ffn_down", bias=True),
    ),
    after=(
        Part("norm", "visual.merger.ln_q", "width", "v.post_ln"),
        Part("linear", "visual.merger.mlp.0", "4*width 4*width", "mm.0", bias=True),
        Part("linear", "visual.merger.mlp.2", "text_width 4*width", "mm.2", bias=True),
    ),
)

BYT5 = Architecture(
    published={
        "width": 1472,
        "blocks": 12,
        "heads": 6,
        "attention_width": 384,
        "feed_forward": 3584,
        "vocabulary": 1510,
    },
    before=(
        Part("table", "shared", "vocabulary width", "token_embd"),
        Part(
            "table",
            "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
            "32 heads",
            "enc.blk.0.attn_rel_b",
        ),
    ),
    stem="encoder.block",
    gguf_stem="enc.blk",
    block=(
        Part("norm", "layer.0.layer_norm", "width", "attn_norm"),
        Part("linear", "layer.0.SelfAttention.q", "attention_width width", "attn_q"),
        Part("linear", "layer.0.SelfAttention.k", "attention_width width", "attn_k"),
        Part("linear", "layer.0.SelfAttention.v", "attention_width width", "attn_v"),
        Part("linear", "layer.0.SelfAttention.o", "width attention_width", "attn_o"),
        Part("norm", "layer.1.layer_norm", "width", "ffn_norm"),
        Part("linear", "layer.1.DenseReluDense.wi_0", "feed_forward width", "ffn_gate"),
        Part("linear", "layer.1.DenseReluDense.wi_1", "feed_forward width", "ffn_up"),
        Part("linear", "layer.1.DenseReluDense.wo", "width feed_forward", "ffn_down"),
    ),
    after=(Part("norm", "encoder.final_layer_norm", "width", "enc.output_norm"),),
    divisors=(("attention_width", "heads"),),
)
