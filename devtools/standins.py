"""Seeded random stand-ins for the encoders, with the published key names.

They prove wiring and speed, never picture quality. A tensor's values depend on the seed, its key
and its shape alone, so every storage holds a rounding of the same numbers.
"""

import io
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import sentencepiece
import torch
from torch import Tensor

from ..text_encoders.architectures import HEAD_SIZE, Architecture, Size
from ..text_encoders.families import GLYPH_BYT5, QWEN25_VL, Family
from ..text_encoders.files.header import Outline, encode_header, header_for

_WINDOW_STEP = 256  # the longest GGUF block, so that a window holds whole blocks
_MOST_WINDOWS = 26_000  # more than any matrix has rows. A table of tokens repeats its rows
_FP8 = torch.float8_e4m3fn
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The layers that add to the residual stream get smaller weights, so that it grows slowly.
_OUTPUTS = (".o_proj", ".down_proj", ".attn.proj", ".mlp.linear_fc2", ".o", ".wo")


@dataclass(frozen=True)
class VisionSize:
    width: int
    blocks: int
    feed_forward: int


@dataclass(frozen=True)
class QwenSize:
    width: int
    blocks: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int = 152064
    vision: VisionSize | None = None
    lm_head: bool = False
    family: Family = QWEN25_VL
    tower_prefix: str = ""  # what precedes "visual." in its keys


@dataclass(frozen=True)
class Byt5Size:
    width: int
    blocks: int
    heads: int
    feed_forward: int
    vocabulary: int = 1510
    head_size: int = 64


SMALL_VISION = VisionSize(width=128, blocks=2, feed_forward=192)
PUBLISHED_VISION = VisionSize(width=1280, blocks=32, feed_forward=3420)
SMALL_QWEN = QwenSize(width=256, blocks=4, heads=2, kv_heads=1, feed_forward=512)
PUBLISHED_QWEN = QwenSize(3584, 28, 28, 4, 18944, vision=PUBLISHED_VISION, lm_head=True)
SMALL_BYT5 = Byt5Size(width=1472, blocks=2, heads=6, feed_forward=128)
PUBLISHED_BYT5 = Byt5Size(width=1472, blocks=12, heads=6, feed_forward=3584)


def published(family: Family) -> QwenSize:
    """With its tower, and without an output head."""
    size, tower = family.architecture.published, family.tower
    return QwenSize(
        width=size["width"],
        blocks=size["blocks"],
        heads=size["query_width"] // HEAD_SIZE,
        kv_heads=size["key_width"] // HEAD_SIZE,
        feed_forward=size["feed_forward"],
        vocabulary=size["vocabulary"],
        vision=VisionSize(**tower.published) if tower else None,
        family=family,
    )


def narrow(family: Family, width: int = 64) -> QwenSize:
    """At the published depth, at which a target finds its taps and a tower its DeepStack blocks."""
    size = published(family)
    vision = size.vision and VisionSize(64, size.vision.blocks, 64)
    return replace(size, width=width, heads=2, kv_heads=1, feed_forward=64, vision=vision)


@dataclass(frozen=True)
class Recipe:
    """One tensor of normally distributed values."""

    key: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0

    def make(self, seed: int, store: Callable[[Tensor], Tensor] = Tensor.float) -> Tensor:
        """The tensor, after `store` has rounded or packed a flat run of its values.

        Rows are shuffled, overlapping windows on one pool of numbers. At the published size that
        leaves a fourteenth of the values or fewer to draw and quantise; the rest is copying.
        """
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {self.key}".encode()))
        rows, columns = math.prod(self.shape[:-1]), self.shape[-1]
        step = min(columns, _WINDOW_STEP)
        pool = torch.empty((min(rows, _MOST_WINDOWS) - 1) * step + columns)
        stored = store(pool.normal_(self.mean, self.deviation, generator=generator))
        packed = stored.view(torch.uint8)
        row_bytes, step_bytes = (count * len(packed) // len(pool) for count in (columns, step))
        order = torch.randperm(rows, generator=generator) % _MOST_WINDOWS
        windows = packed.unfold(0, row_bytes, step_bytes).numpy()[order.numpy()]
        return torch.from_numpy(windows).view(stored.dtype).reshape(*self.shape[:-1], -1)


def _recipes(architecture: Architecture, size: Size, query_gain: float = 1.0) -> Iterator[Recipe]:
    is_gemma = architecture.block[0].adds_one
    for part in architecture.parts(size["blocks"]):
        gain = (
            0.5 if part.name.endswith(_OUTPUTS) else query_gain if part.name.endswith(".q") else 1
        )
        for key, shape in part.shapes(size).items():
            if key.endswith(".bias"):
                yield Recipe(key, shape, 0.2)
            elif part.kind == "norm":
                yield Recipe(key, shape, deviation=0.1, mean=0.0 if part.adds_one else 1.0)
            elif part.kind == "table" and len(shape) == 2:
                yield Recipe(
                    key, shape, shape[1] ** -0.5 if is_gemma else 1.0
                )  # which scales it up
            else:
                yield Recipe(key, shape, gain / math.sqrt(math.prod(shape[1:])))


def qwen_recipes(size: QwenSize) -> Iterator[Recipe]:
    widths = {"query_width": size.heads * HEAD_SIZE, "key_width": size.kv_heads * HEAD_SIZE}
    yield from _recipes(size.family.architecture, {**vars(size), **widths})
    if size.lm_head:
        yield Recipe("lm_head.weight", (size.vocabulary, size.width), 1 / math.sqrt(size.width))
    if size.vision:
        for recipe in vision_recipes(size.vision, size.width, size.family):
            yield replace(recipe, key=size.tower_prefix + recipe.key)


def vision_recipes(
    size: VisionSize, text_width: int, family: Family = QWEN25_VL
) -> Iterator[Recipe]:
    assert family.tower is not None
    return _recipes(family.tower, {**vars(size), "text_width": text_width})


def byt5_recipes(size: Byt5Size) -> Iterator[Recipe]:
    lengths = {**vars(size), "attention_width": size.heads * size.head_size}
    # T5 does not scale its scores, so a trained model's queries are small instead.
    return _recipes(GLYPH_BYT5.architecture, lengths, query_gain=size.head_size**-0.5)


def recipes_of(family: Family, **sizes: int) -> list[Recipe]:
    """At the published size, but for these lengths."""
    size = {**family.architecture.published, **sizes}
    return list(_recipes(family.architecture, size, query_gain=1 / 8))  # as in `byt5_recipes`


def spiece_model(family: Family) -> Tensor:
    """A tokenizer of some 300 pieces, with the settings of Gemma's or of UMT5's."""
    text = ["a red fox runs over the snow", "the shop sign says open", "rain falls on a quiet road"]
    settings: dict[str, Any] = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    if family.rope:
        settings |= {f"{role}_piece": f"<{role}>" for role in ("pad", "eos", "bos")}
        settings |= {"model_type": "bpe", "normalization_rule_name": "identity"}
        settings |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False}
        settings["user_defined_symbols"] = ["<start_of_turn>", "\n", "▁▁"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=(model := io.BytesIO()),
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
        **settings,
    )
    return torch.tensor(list(model.getvalue()), dtype=torch.uint8)


def qwen_state(size: QwenSize = SMALL_QWEN, seed: int = 0) -> dict[str, Tensor]:
    return {recipe.key: recipe.make(seed) for recipe in qwen_recipes(size)}


def byt5_state(size: Byt5Size = SMALL_BYT5, seed: int = 0) -> dict[str, Tensor]:
    return {recipe.key: recipe.make(seed) for recipe in byt5_recipes(size)}


def write_qwen(
    path: Path | str, size: QwenSize = SMALL_QWEN, storage: str = "bf16", seed: int = 0
) -> Path:
    """Write safetensors (bf16, fp16, fp32, fp8_scaled) or, given a GGML type's name, GGUF."""
    if storage in gguf.GGMLQuantizationType.__members__:
        _write_gguf(Path(path), size, gguf.GGMLQuantizationType[storage], seed)
    else:
        write_safetensors(Path(path), list(qwen_recipes(size)), storage, seed)
    return Path(path)


def write_byt5(
    path: Path | str, size: Byt5Size = SMALL_BYT5, storage: str = "fp16", seed: int = 0
) -> Path:
    write_safetensors(Path(path), list(byt5_recipes(size)), storage, seed)
    return Path(path)


def write_safetensors(
    path: Path,
    recipes: list[Recipe],
    storage: str,
    seed: int,
    extras: Mapping[str, Tensor] | None = None,
) -> None:
    """Stream the file, which the safetensors package can only write from a whole state dict."""
    plain = torch.bfloat16 if storage == "fp8_scaled" else _DTYPES[storage]
    scales = {
        recipe.key: 6 * recipe.deviation / torch.finfo(_FP8).max  # six deviations fit the range
        for recipe in recipes
        if storage == "fp8_scaled" and len(recipe.shape) == 2 and "embed" not in recipe.key
        if not recipe.key.startswith(("shared", "lm_head")) and "relative" not in recipe.key
    }
    layout: list[Outline]
    layout = [(key.removesuffix("weight") + "scale_weight", torch.float32, ()) for key in scales]
    layout += [("scaled_fp8", _FP8, (0,))] if scales else []
    layout += [(each.key, _FP8 if each.key in scales else plain, each.shape) for each in recipes]
    layout += [(key, each.dtype, tuple(each.shape)) for key, each in (extras or {}).items()]

    def store(key: str) -> Callable[[Tensor], Tensor]:
        if key in scales:
            limit = torch.finfo(_FP8).max
            return lambda values: (values / scales[key]).clamp_(-limit, limit).to(_FP8)
        return lambda values: values.to(plain)

    with path.open("wb") as file:
        file.write(encode_header(header_for(layout, {"format": "pt"})))
        file.write(torch.tensor(list(scales.values()), dtype=torch.float32).numpy().data)
        for recipe in recipes:
            file.write(recipe.make(seed, store(recipe.key)).view(torch.uint8).numpy().data)
        for each in (extras or {}).values():
            file.write(each.view(torch.uint8).numpy().data)


def _write_gguf(
    path: Path, size: QwenSize, matrix_type: gguf.GGMLQuantizationType, seed: int
) -> None:
    family = size.family
    kind = "qwen2vl" if family == QWEN25_VL else "qwen3vl" if family.tower else "qwen3"
    assert family.rope is not None
    writer = gguf.GGUFWriter(path, kind)
    writer.add_context_length(128000)
    writer.add_vocab_size(size.vocabulary)
    writer.add_embedding_length(size.width)
    writer.add_block_count(size.blocks)
    writer.add_feed_forward_length(size.feed_forward)
    writer.add_head_count(size.heads)
    writer.add_head_count_kv(size.kv_heads)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_freq_base(family.rope.base)
    writer.add_rope_dimension_sections([*family.rope.sections, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], size.blocks)
    plan = [
        (recipe, matrix_type if len(recipe.shape) == 2 else gguf.GGMLQuantizationType.F32)
        for recipe in qwen_recipes(size)
        if "visual." not in recipe.key  # llama.cpp keeps the tower in a file of its own
    ]
    for recipe, ggml_type in plan:
        name = names.get_name(recipe.key, try_suffixes=(".weight", ".bias"))
        assert name is not None
        shape = gguf.quant_shape_to_byte_shape(recipe.shape, ggml_type)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for recipe, ggml_type in plan:
        writer.write_tensor_data(recipe.make(seed, partial(quantize, ggml_type=ggml_type)).numpy())
    writer.close()


def quantize(values: Tensor, ggml_type: gguf.GGMLQuantizationType) -> Tensor:
    """Pack a flat run of fp32 values into bytes."""
    if ggml_type == gguf.GGMLQuantizationType.Q4_K:
        return _quantize_q4_k(values)
    rows = values.reshape(-1, math.gcd(len(values), 4096))
    return torch.from_numpy(gguf.quantize(rows.numpy(), ggml_type)).view(torch.uint8).flatten()


def _quantize_q4_k(values: Tensor) -> Tensor:
    """Min-max rounding, without llama.cpp's search for better scales. `gguf` has no K quantiser."""

    def six_bits(numbers: Tensor) -> tuple[Tensor, Tensor]:
        unit = (numbers.amax(1, keepdim=True) / 63).half().clamp_min(2**-24)
        return unit, (numbers / unit).ceil().clamp(0, 63).to(torch.uint8)

    groups = values.reshape(-1, 8, 32)
    floor_unit, floors = six_bits(-groups.amin(2).clamp_max(0))
    lifted = groups + (floor_unit.float() * floors)[..., None]
    step_unit, steps = six_bits(lifted.amax(2) / 15)
    step = (step_unit.float() * steps).clamp_min(1e-30)[..., None]
    levels = lifted.div_(step).round_().clamp_(0, 15).to(torch.uint8)
    parts = [
        step_unit.view(torch.uint8),
        floor_unit.view(torch.uint8),
        steps[:, :4] | (steps[:, 4:] >> 4 << 6),
        floors[:, :4] | (floors[:, 4:] >> 4 << 6),
        (steps[:, 4:] & 15) | (floors[:, 4:] << 4),
        (levels[:, 0::2] | (levels[:, 1::2] << 4)).flatten(1),
    ]
    return torch.cat(parts, dim=1).flatten()


def write_projector(
    path: Path | str,
    size: VisionSize = SMALL_VISION,
    text_width: int = SMALL_QWEN.width,
    storage: str = "F16",
    seed: int = 0,
) -> Path:
    """Write the vision tower as llama.cpp's converter does: an mmproj GGUF."""
    # The map numbers the merger's layers, 0 and 2, as if they were blocks.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, max(size.blocks, 3))
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN25VL)

    def add(key: str, values: Tensor, ending: str = "") -> None:
        ggml_type = gguf.GGMLQuantizationType[storage if values.ndim == 2 else "F32"]
        if values.shape[-1] % gguf.GGML_QUANT_SIZES[ggml_type][0]:
            ggml_type = gguf.GGMLQuantizationType.F16
        packed = quantize(values.flatten(), ggml_type).reshape(*values.shape[:-1], -1)
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        assert name is not None
        writer.add_tensor(f"{name}{ending}", packed.numpy(), raw_dtype=ggml_type)

    for recipe in vision_recipes(size, text_width):
        values = recipe.make(seed)
        if ".qkv." in recipe.key:
            for part, third in zip("qkv", values.chunk(3), strict=True):
                add(recipe.key.replace("qkv", part), third)
        elif values.ndim == 5:
            add(recipe.key, values[:, :, 0])
            add(recipe.key, values[:, :, 1], ending=".1")
        else:
            add(recipe.key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)
