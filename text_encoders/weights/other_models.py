"""Tell our encoders from their relatives, and name the models that people load by mistake."""

import re

from ..architectures import Shapes
from ..families import GLYPH_BYT5, QWEN3_4B, QWEN3_FAMILIES, QWEN25_VL, Family
from .contents import Contents
from .layouts import Layout
from .sizes import measure

# By the width of the model and of its keys, from the published configurations.
_OTHER_QWENS = {
    (896, 128): "Qwen2.5-0.5B",
    (1536, 256): "Qwen2-VL-2B or Qwen2.5-1.5B",
    (2048, 256): "Qwen2.5-VL-3B",
    (5120, 1024): "Qwen2.5-VL-32B",
    (8192, 1024): "Qwen2.5-VL-72B",
}
_OTHER_QWEN3S = {1024: "Qwen3-0.6B", 2048: "Qwen3-1.7B, Qwen3-VL-2B or Ovis 2.5"}  # by width
_ACE_STEP_VOCABULARIES = (151669, 217204)
_T5_SIZES = {512: "Small", 768: "Base", 1024: "Large", 2048: "XL", 4096: "XXL"}
_T5_XXL_WIDTH = 4096
_PLAIN_BYT5_VOCABULARY = 384
_SMALLEST_WORD_VOCABULARY = 32000

# The text encoders among the strangers. Only ComfyUI builds them.
CLIP, JINA_CLIP, LTX_PROJECTION = HOST_ENCODERS = (
    "a CLIP text encoder",
    "Jina CLIP's text encoder",
    "the text projection of LTX",
)
# The first pattern that a key matches names the file, so containers come before their parts.
_SIGNATURES = {
    r"lora[._](up|down|A|B)\b|\.(hada_w1_a|lokr_w1|oft_blocks)": (
        "a LoRA, which belongs in models/loras and is applied with LoraLoader"
    ),
    r"^v\.blk\.": (
        "a vision projector (mmproj), which is found by itself when it lies beside its encoder"
    ),
    r"(^|\.)(diffusion_model|double_blocks|single_blocks|transformer_blocks|joint_blocks"
    r"|input_blocks|noise_refiner|img_in|x_embedder|time_embedding)\.": (
        "a diffusion model, which belongs in models/diffusion_models"
    ),
    r"(^|\.)(text_model\.encoder\.layers|embeddings\.token_embedding|transformer\.resblocks)\.": (
        CLIP
    ),
    r"(^|\.)(vision_model\.encoder\.layers|embeddings\.patch_embedding)\.": (
        "a CLIP or SigLIP image encoder"
    ),
    r"(^|\.)decoder\.(conv_in|conv1|up|up_blocks|upsamples)\.": (
        "a VAE, which belongs in models/vae"
    ),
    r"(^|\.)visual\.blocks\.": "a vision tower without its language model",
    r"(^|\.)encoder\.layer\.[0-9]+\.attention\.": "a BERT text encoder",
    r"^text_embedding_projection\.": LTX_PROJECTION,
    r"^model\.encoder\.layers\.[0-9]+\.mixer\.": JINA_CLIP,
}


def identify_layout(layout: Layout) -> tuple[Family, ...] | str:
    """The families that a model may be of, or else the name of the relative that it is."""
    shapes, architecture = layout.shapes, layout.gguf_architecture
    if layout.kind == "t5":
        size = measure(GLYPH_BYT5.architecture, shapes)
        name = _name_t5(size["width"], size["vocabulary"], _has(shapes, ".wi.weight"))
        return name or (GLYPH_BYT5,)
    if _has(shapes, ".layer_scalar") or architecture.startswith("gemma4"):
        return "Gemma 4"
    if _has(shapes, "pre_feedforward_layernorm") or architecture.startswith("gemma"):
        return "a Gemma language model"
    if architecture == "qwen35":
        return "Qwen3.5"
    if _has(shapes, ".linear_attn.") or architecture.startswith("qwen35"):
        return "Qwen3.5 or a later model of its kind, whose layers differ from Qwen3's"
    if _has(shapes, "self_attn.q_norm."):
        return _identify_qwen3(shapes, architecture)
    return _name_older_decoder(shapes, architecture) or (QWEN25_VL,)


def _has(shapes: Shapes, part: str) -> bool:
    return any(part in key for key in shapes)


def _identify_qwen3(shapes: Shapes, gguf_architecture: str) -> tuple[Family, ...] | str:
    size = measure(QWEN3_4B.architecture, shapes)
    if _has(shapes, ".experts.") or gguf_architecture.endswith("moe"):
        return "a Qwen3 with a mixture of experts"
    if size["vocabulary"] in _ACE_STEP_VOCABULARIES:
        return "ACE-Step's Qwen3"
    if name := _OTHER_QWEN3S.get(size["width"]):
        return name
    # Without a tower or a GGUF header, nothing tells Qwen3-VL from Qwen3.
    families = list(QWEN3_FAMILIES)
    if _has(shapes, "visual.") or gguf_architecture == "qwen3vl":
        families = [each for each in families if each.tower]
    elif gguf_architecture == "qwen3":
        families = [each for each in families if not each.tower]
    widths = {each: each.architecture.published["width"] for each in QWEN3_FAMILIES}
    if size["width"] in widths.values():
        families = [each for each in families if widths[each] == size["width"]]
    families.sort(key=lambda each: each.architecture.published["blocks"] != size["blocks"])
    return tuple(families) or "a text-only Qwen3-14B or Qwen3-32B"


def _name_older_decoder(shapes: Shapes, gguf_architecture: str) -> str | None:
    size = measure(QWEN25_VL.architecture, shapes)
    if gguf_architecture == "qwen2":
        return "a text-only Qwen2 or Qwen2.5 (GGUF architecture qwen2, not qwen2vl)"
    if not any(key.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias")) for key in shapes):
        return "a Llama, Mistral or similar language model"
    if name := _OTHER_QWENS.get((size["width"], size["key_width"])):
        return name
    if _has(shapes, "visual.blocks.0.mlp.fc1."):
        return "Qwen2-VL, the generation before Qwen2.5-VL"
    return "Qwen2.5-Omni" if _has(shapes, "audio_tower.") else None


def _name_t5(width: int, vocabulary: int, ungated: bool) -> str | None:
    if vocabulary == _PLAIN_BYT5_VOCABULARY:
        name = "byt5-small" if width == 1472 else "ByT5"
        return f"Google's plain {name}, without Glyph's training (384 tokens instead of 1,510)"
    if vocabulary >= _SMALLEST_WORD_VOCABULARY or width == _T5_XXL_WIDTH or ungated:
        family = {256384: "UMT5", 250112: "mT5"}.get(vocabulary, "T5")
        return f"{family}-{_T5_SIZES[width]}" if width in _T5_SIZES else f"a {family}"
    return None


def holds_diffusion_model(contents: Contents) -> bool:
    return any(key.startswith("model.diffusion_model.") for key in contents.entries)


def name_stranger(contents: Contents) -> str:
    """What a file is that holds nothing built like an encoder."""
    for pattern, name in _SIGNATURES.items():
        if any(map(re.compile(pattern).search, contents.entries)):
            return name
    if not contents.entries:
        return "a file without tensors"
    if contents.gguf_architecture:
        return f"a GGUF model of the architecture {contents.gguf_architecture[:40]}"
    return f"an unknown model (its first tensor is {min(contents.entries)[:80]})"
