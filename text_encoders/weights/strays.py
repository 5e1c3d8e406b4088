"""Tensors that belong to a model's layers and that nothing here would apply."""

import re
from collections.abc import Mapping

from ..architectures import Architecture, Size
from .quantisation import Weight

# Key endings that give away another tool's quantisation.
_FOREIGN_SCHEMES = {
    ".qweight": "AWQ or GPTQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".weight_packed": "compressed-tensors",
    ".weight_scale_inv": "block-scaled fp8",
    ".weight._data": "Quanto",
    ".biases": "MLX",
    ".W_q": "HQQ",
    # Even its fp8 is refused: only the configuration says whether the weights were rotated.
    ".scale": "SDNQ",
}
# These say how to round activations or the KV cache, which stay unrounded here, choose an attention
# kernel, or repeat what follows from the architecture.
_HARMLESS = re.compile(
    r"\.((input|output|[qkv]|kv|prob)_(scale|zero_point)|input_(global_scale|scale_ub)"
    r"|(input|output|[qkv]_bmm)_quantizer\._?amax|comfy_attention\.config|rotary_emb\.inv_freq)$"
)


def strays_of(architecture: Architecture, size: Size, weights: Mapping[str, Weight]) -> list[str]:
    needed = architecture.shapes(size)
    outer = [part.name for part in (*architecture.before, *architecture.after)]
    layers = tuple(f"{name}." for name in (architecture.stem, architecture.gguf_stem, *outer))
    strays = [
        key
        for key, weight in weights.items()
        if key.startswith(layers) and key not in needed and not is_harmless(key, weight)
    ]
    # The scales of a weight that is missing are no strays: the file is incomplete.
    missing = needed.keys() - weights.keys()
    return [
        key
        for key in strays
        if f"{key.rpartition('.')[0]}.weight" not in missing or foreign_scheme([key], weights)
    ]


def foreign_scheme(strays: list[str], weights: Mapping[str, Weight]) -> str | None:
    for ending, scheme in _FOREIGN_SCHEMES.items():
        for key in strays:
            layer = weights.get(f"{key.removesuffix(ending)}.weight")
            # llama.cpp has a `.scale` of its own, beside GGUF blocks.
            if key.endswith(ending) and not (layer and layer.entry.ggml_type):
                return scheme
    return None


def stray_fault(
    architecture: Architecture, size: Size, weights: Mapping[str, Weight]
) -> str | None:
    """Why the model would come out wrong without some tensor of its file, to follow its name."""
    if not (strays := strays_of(architecture, size, weights)):
        return None
    if scheme := foreign_scheme(strays, weights):
        return f"is quantised with {scheme}, which is not supported"
    others = f" and {len(strays) - 1:,} more" * (len(strays) > 1)
    return (
        f"has tensors in its layers that cannot be applied ({strays[0][:120]}{others}), so it is "
        "quantised or adapted in a way that is not supported"
    )


def is_harmless(key: str, weight: Weight) -> bool:
    if key.endswith(".bias") and not weight.entry.ggml_type:  # some exporters give every layer one
        return not weight.entry.load().float().any()
    return bool(_HARMLESS.search(key))
