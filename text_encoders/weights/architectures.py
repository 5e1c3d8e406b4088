"""The tensors that each encoder needs, for a size that is read from their shapes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

QWEN_HEAD_SIZE = 128

Shapes = Mapping[str, tuple[int, ...]]


def _usual(shapes: Shapes, endings: tuple[str, ...], axis: int = 0) -> int:
    """The commonest length along an axis, so that one odd tensor is the one that gets blamed."""
    lengths = Counter(
        shape[axis] for key, shape in shapes.items() if key.endswith(endings) and len(shape) > axis
    )
    return lengths.most_common(1)[0][0] if lengths else 0


def _block_count(shapes: Shapes, stem: str) -> int:
    pattern = re.compile(rf"{re.escape(stem)}\.([0-9]{{1,3}})\.")
    return 1 + max((int(match[1]) for key in shapes if (match := pattern.match(key))), default=0)


@dataclass(frozen=True)
class QwenDimensions:
    width: int
    blocks: int
    query_width: int
    key_width: int
    feed_forward: int
    vocabulary: int

    @classmethod
    def of(cls, shapes: Shapes) -> "QwenDimensions":
        text = {key: shape for key, shape in shapes.items() if key.startswith("model.")}
        return cls(
            width=_usual(text, ("layernorm.weight", "o_proj.weight", "down_proj.weight")),
            blocks=_block_count(text, "model.layers"),
            query_width=_usual(text, ("q_proj.weight", "q_proj.bias")),
            key_width=_usual(text, ("k_proj.weight", "k_proj.bias", "v_proj.weight")),
            feed_forward=_usual(text, ("gate_proj.weight", "up_proj.weight")),
            vocabulary=_usual(text, ("embed_tokens.weight",)),
        )

    def fault(self) -> str | None:
        if self.key_width % QWEN_HEAD_SIZE or self.query_width % self.key_width:
            return (
                f"queries {self.query_width} wide and keys {self.key_width} wide do not make "
                f"groups of heads of {QWEN_HEAD_SIZE}"
            )
        return None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        block: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (width,),
            "self_attn.q_proj.weight": (self.query_width, width),
            "self_attn.q_proj.bias": (self.query_width,),
            "self_attn.k_proj.weight": (self.key_width, width),
            "self_attn.k_proj.bias": (self.key_width,),
            "self_attn.v_proj.weight": (self.key_width, width),
            "self_attn.v_proj.bias": (self.key_width,),
            "self_attn.o_proj.weight": (width, self.query_width),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (self.feed_forward, width),
            "mlp.up_proj.weight": (self.feed_forward, width),
            "mlp.down_proj.weight": (width, self.feed_forward),
        }
        return {
            "model.embed_tokens.weight": (self.vocabulary, width),
            **_repeat_block("model.layers", self.blocks, block),
            "model.norm.weight": (width,),
        }


@dataclass(frozen=True)
class Byt5Dimensions:
    width: int
    blocks: int
    heads: int
    attention_width: int
    feed_forward: int
    vocabulary: int

    @classmethod
    def of(cls, shapes: Shapes) -> "Byt5Dimensions":
        own = {key: shape for key, shape in shapes.items() if not key.startswith("decoder.")}
        return cls(
            width=_usual(own, ("layer_norm.weight", ".o.weight", ".wo.weight")),
            blocks=_block_count(own, "encoder.block"),
            heads=_usual(own, ("relative_attention_bias.weight",), axis=1),
            attention_width=_usual(own, (".q.weight", ".k.weight", ".v.weight")),
            feed_forward=_usual(own, (".wi_0.weight", ".wi_1.weight")),
            vocabulary=_usual(own, ("shared.weight",)),
        )

    def fault(self) -> str | None:
        if self.attention_width % self.heads:
            return f"attention {self.attention_width} wide does not make {self.heads} heads"
        return None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner = self.width, self.attention_width
        block: dict[str, tuple[int, ...]] = {
            "layer.0.layer_norm.weight": (width,),
            **{f"layer.0.SelfAttention.{part}.weight": (inner, width) for part in "qkv"},
            "layer.0.SelfAttention.o.weight": (width, inner),
            "layer.1.layer_norm.weight": (width,),
            "layer.1.DenseReluDense.wi_0.weight": (self.feed_forward, width),
            "layer.1.DenseReluDense.wi_1.weight": (self.feed_forward, width),
            "layer.1.DenseReluDense.wo.weight": (width, self.feed_forward),
        }
        return {
            "shared.weight": (self.vocabulary, width),
            "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight": (
                32,
                self.heads,
            ),
            **_repeat_block("encoder.block", self.blocks, block),
            "encoder.final_layer_norm.weight": (width,),
        }


def vision_shapes(shapes: Shapes, text_width: int) -> dict[str, tuple[int, ...]]:
    """The vision tower's tensors, at the size that these shapes imply."""
    width = _usual(shapes, ("norm1.weight", "norm2.weight"))
    feed_forward = _usual(shapes, ("gate_proj.bias", "up_proj.bias"))
    merged = 4 * width  # the merger joins 2 x 2 patches
    blocks = _block_count(shapes, "visual.blocks")
    if (width, feed_forward) == (1280, 3420):  # the published size
        blocks = max(blocks, 32)

    def linear(name: str, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}

    block = {
        "norm1.weight": (width,),
        **linear("attn.qkv", 3 * width, width),
        **linear("attn.proj", width, width),
        "norm2.weight": (width,),
        **linear("mlp.gate_proj", feed_forward, width),
        **linear("mlp.up_proj", feed_forward, width),
        **linear("mlp.down_proj", width, feed_forward),
    }
    return {
        "visual.patch_embed.proj.weight": (width, 3, 2, 14, 14),  # colours, frames, height, width
        **_repeat_block("visual.blocks", blocks, block),
        "visual.merger.ln_q.weight": (width,),
        **linear("visual.merger.mlp.0", merged, merged),
        **linear("visual.merger.mlp.2", text_width, merged),
    }


def _repeat_block(stem: str, count: int, block: Shapes) -> dict[str, tuple[int, ...]]:
    return {f"{stem}.{n}.{key}": shape for n in range(count) for key, shape in block.items()}


Dimensions = QwenDimensions | Byt5Dimensions
PUBLISHED: dict[str, Dimensions] = {
    "qwen": QwenDimensions(3584, 28, 3584, 512, 18944, 152064),
    "byt5": Byt5Dimensions(1472, 12, 6, 384, 3584, 1510),
}


def read_dimensions(kind: str, shapes: Shapes) -> Dimensions:
    """The size that the shapes imply. Blocks of the published size imply the published depth."""
    published = PUBLISHED[kind]
    found = published.of(shapes)
    if replace(found, blocks=published.blocks, vocabulary=published.vocabulary) == published:
        return replace(found, blocks=max(found.blocks, published.blocks))
    return found
