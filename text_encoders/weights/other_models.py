"""Name the models that people load by mistake."""

import re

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
_T5_SIZES = {512: "Small", 768: "Base", 1024: "Large", 2048: "XL", 4096: "XXL"}
_T5_XXL_WIDTH = 4096
_PLAIN_BYT5_VOCABULARY = 384
_SMALLEST_WORD_VOCABULARY = 32000

# The first pattern that a key matches names the file, so containers come before their parts.
_SIGNATURES = {
    r"lora[._](up|down|A|B)\b|\.(hada_w1_a|lokr_w1|oft_blocks)": (
        "a LoRA, which belongs in models/loras and is applied with LoraLoader"
    ),
    r"^v\.blk\.": (
        "a vision projector (mmproj), which is found by itself when it lies beside the Qwen file"
    ),
    r"(^|\.)(diffusion_model|double_blocks|single_blocks|transformer_blocks|joint_blocks"
    r"|input_blocks|noise_refiner|img_in|x_embedder|time_embedding)\.": (
        "a diffusion model, which belongs in models/diffusion_models"
    ),
    r"(^|\.)(text_model\.encoder\.layers|embeddings\.token_embedding|transformer\.resblocks)\.": (
        "a CLIP text encoder"
    ),
    r"(^|\.)(vision_model\.encoder\.layers|embeddings\.patch_embedding)\.": (
        "a CLIP or SigLIP image encoder"
    ),
    r"(^|\.)decoder\.(conv_in|conv1|up|up_blocks|upsamples)\.": (
        "a VAE, which belongs in models/vae"
    ),
    r"(^|\.)visual\.blocks\.": "a vision tower without its language model",
    r"^blocks\.[0-9]+\.pos_embedding\.": "UMT5-XXL",
    r"(^|\.)encoder\.layer\.[0-9]+\.attention\.": "a BERT text encoder",
}


def name_relative(layout: Layout, gguf_architecture: str | None) -> str | None:
    """What a model built like one of the encoders is, unless it is that encoder."""
    shapes = {key: entry.shape for key, entry in layout.entries.items()}

    def has(part: str) -> bool:
        return any(part in key for key in shapes)

    size = measure(layout.family.architecture, shapes)
    if layout.family.rope is None:
        return _name_t5(size["width"], size["vocabulary"], has(".wi.weight"))
    if has("pre_feedforward_layernorm") or (gguf_architecture or "").startswith("gemma"):
        return "a Gemma language model"
    if has("self_attn.q_norm.") or has(".attn_q_norm."):
        return "Qwen3-VL" if has("visual.") or "vl" in (gguf_architecture or "") else "Qwen3"
    if gguf_architecture == "qwen2":
        return "a text-only Qwen2 or Qwen2.5 (GGUF architecture qwen2, not qwen2vl)"
    if not any(key.endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias")) for key in shapes):
        return "a Llama, Mistral or similar language model"
    if name := _OTHER_QWENS.get((size["width"], size["key_width"])):
        return name
    if has("visual.blocks.0.mlp.fc1."):
        return "Qwen2-VL, the generation before Qwen2.5-VL"
    return "Qwen2.5-Omni" if has("audio_tower.") else None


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
    """What a file is that holds nothing built like either encoder."""
    for pattern, name in _SIGNATURES.items():
        if any(map(re.compile(pattern).search, contents.entries)):
            return name
    if not contents.entries:
        return "a file without tensors"
    if contents.gguf_architecture:
        return f"a GGUF model of the architecture {contents.gguf_architecture[:40]}"
    return f"an unknown model (its first tensor is {min(contents.entries)[:80]})"
