"""Each kind of encoder as one record. Recognition, the models and the stand-ins all read these."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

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


@dataclass(frozen=True)
class Rope:
    head_size: int
    base: float
    sections: tuple[int, ...]  # how many frequencies follow time, height and width


@dataclass(frozen=True)
class Family:
    name: str  # part of cache keys
    title: str
    link: str = field(repr=False)
    comfy_name: str  # the built-in encoder's attribute, to which LoRAs map
    token_key: str  # and its key in what `tokenize` returns
    architecture: Architecture = field(repr=False, compare=False)
    epsilon: float = 1e-6
    rope: Rope | None = None  # of a decoder
    tower: Architecture | None = field(default=None, repr=False, compare=False)

    @property
    def prefix(self) -> str:
        """What ComfyUI puts before the keys."""
        return f"{self.comfy_name}.transformer."


_FOLDER = (
    "https://huggingface.co/Comfy-Org/HunyuanImage_2.1_ComfyUI"
    "/resolve/main/split_files/text_encoders"
)
_QWEN_ROPE = Rope(head_size=128, base=1e6, sections=(16, 24, 24))

QWEN25_VL = Family(
    name="qwen",
    title="Qwen2.5-VL-7B",
    link=f"{_FOLDER}/qwen_2.5_vl_7b.safetensors",
    comfy_name="qwen25_7b",
    token_key="qwen25_7b",
    rope=_QWEN_ROPE,
    architecture=Architecture(
        published={
            "width": 3584,
            "blocks": 28,
            "query_width": 3584,
            "key_width": 512,
            "feed_forward": 18944,
            "vocabulary": 152064,
        },
        before=(Part("table", "model.embed_tokens", "vocabulary width", "token_embd"),),
        stem="model.layers",
        gguf_stem="blk",
        block=(
            Part("norm", "input_layernorm", "width", "attn_norm"),
            Part("linear", "self_attn.q_proj", "query_width width", "attn_q", bias=True),
            Part("linear", "self_attn.k_proj", "key_width width", "attn_k", bias=True),
            Part("linear", "self_attn.v_proj", "key_width width", "attn_v", bias=True),
            Part("linear", "self_attn.o_proj", "width query_width", "attn_output"),
            Part("norm", "post_attention_layernorm", "width", "ffn_norm"),
            Part("linear", "mlp.gate_proj", "feed_forward width", "ffn_gate"),
            Part("linear", "mlp.up_proj", "feed_forward width", "ffn_up"),
            Part("linear", "mlp.down_proj", "width feed_forward", "ffn_down"),
        ),
        after=(Part("norm", "model.norm", "width", "output_norm"),),
        divisors=(("key_width", _QWEN_ROPE.head_size), ("query_width", "key_width")),
        unbuilt_gguf_names={"output": "lm_head"},
    ),
    tower=Architecture(
        published={"width": 1280, "blocks": 32, "feed_forward": 3420},
        # A patch is 3 colours of 2 frames of 14 x 14 pixels, and the merger joins 2 x 2 patches.
        before=(Part("table", "visual.patch_embed.proj", "width 3 2 14 14"),),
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
    ),
)

GLYPH_BYT5 = Family(
    name="byt5",
    title="Glyph-ByT5",
    link=f"{_FOLDER}/byt5_small_glyphxl_fp16.safetensors",
    comfy_name="byt5_small",
    token_key="byt5",
    architecture=Architecture(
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
    ),
)

FAMILIES = (QWEN25_VL, GLYPH_BYT5)


@dataclass(frozen=True)
class Taps:
    """The hidden states that are read from a decoder, and joined end to end."""

    blocks: tuple[int, ...]  # each is "after this many blocks", in rising order
    normed: bool = False  # whether the final norm follows the last
