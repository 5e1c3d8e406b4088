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
    adds_one: bool = False  # Gemma's norms multiply by one more than their weight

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


def decoder(
    kind: Literal["qwen2.5", "qwen3", "llama", "gemma2", "gemma3"],
    *,
    width: int,
    blocks: int,
    heads: int,
    key_heads: int,
    feed_forward: int,
    vocabulary: int = 151936,
    has_final_norm: bool = True,
) -> Architecture:
    """Llama's block, to which Qwen2.5 adds biases, the third generations a norm for each head's
    queries and keys, and Gemma a norm after the attention and after the feed-forward layer."""
    bias, is_qwen, is_gemma = kind == "qwen2.5", "qwen" in kind, "gemma" in kind
    head_size = 256 if is_gemma else HEAD_SIZE

    def norm(name: str, gguf_name: str, axes: str = "width") -> Part:
        return Part("norm", name, axes, gguf_name, adds_one=is_gemma)

    head = str(head_size) if is_qwen else "head_size"
    head_norms = [norm(f"self_attn.{each}_norm", f"attn_{each}_norm", head) for each in "qk"]
    gemma_norms = (
        norm("pre_feedforward_layernorm", "ffn_norm"),
        norm("post_feedforward_layernorm", "post_ffw_norm"),
    )
    return Architecture(
        published={
            "width": width,
            "blocks": blocks,
            "query_width": heads * head_size,
            "key_width": key_heads * head_size,
            "feed_forward": feed_forward,
            "vocabulary": vocabulary,
            **({"head_size": head_size} if kind == "gemma3" else {}),
        },
        before=(Part("table", "model.embed_tokens", "vocabulary width", "token_embd"),),
        stem="model.layers",
        gguf_stem="blk",
        block=(
            norm("input_layernorm", "attn_norm"),
            Part("linear", "self_attn.q_proj", "query_width width", "attn_q", bias),
            Part("linear", "self_attn.k_proj", "key_width width", "attn_k", bias),
            Part("linear", "self_attn.v_proj", "key_width width", "attn_v", bias),
            *(head_norms if kind.endswith("3") else ()),
            Part("linear", "self_attn.o_proj", "width query_width", "attn_output"),
            norm("post_attention_layernorm", "post_attention_norm" if is_gemma else "ffn_norm"),
            *(gemma_norms if is_gemma else ()),
            Part("linear", "mlp.gate_proj", "feed_forward width", "ffn_gate"),
            Part("linear", "mlp.up_proj", "feed_forward width", "ffn_up"),
            Part("linear", "mlp.down_proj", "width feed_forward", "ffn_down"),
        ),
        after=(norm("model.norm", "output_norm"),) if has_final_norm else (),
        divisors=(("key_width", HEAD_SIZE if is_qwen else 2), ("query_width", "key_width")),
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


def t5(
    *,
    width: int,
    blocks: int,
    heads: int,
    feed_forward: int,
    vocabulary: int,
    has_bias_in_each_block: bool = False,
) -> Architecture:
    """With a gated feed-forward layer. T5's blocks share the first one's bias; UMT5's do not."""
    bias = Part("table", "layer.0.SelfAttention.relative_attention_bias", "32 heads", "attn_rel_b")
    first = replace(bias, name=f"encoder.block.0.{bias.name}", gguf_name="enc.blk.0.attn_rel_b")
    return Architecture(
        published={
            "width": width,
            "blocks": blocks,
            "heads": heads,
            "attention_width": heads * 64,
            "feed_forward": feed_forward,
            "vocabulary": vocabulary,
        },
        before=(
            Part("table", "shared", "vocabulary width", "token_embd"),
            *(() if has_bias_in_each_block else (first,)),
        ),
        stem="encoder.block",
        gguf_stem="enc.blk",
        block=(
            *((bias,) if has_bias_in_each_block else ()),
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
