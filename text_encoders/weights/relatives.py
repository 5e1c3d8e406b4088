"""Which of our models a file is built like, at whatever size."""

from dataclasses import replace

from ..architectures import Shapes
from ..families import (
    GEMMA2,
    GEMMA3,
    LLAMA,
    QWEN3_4B,
    QWEN3VL_4B,
    QWEN3VL_8B,
    QWEN25_VL,
    T5,
    UMT5,
    Family,
)
from .layouts import Layout
from .other_models import identify_layout
from .sizes import measure


def family_of(layout: Layout) -> Family | None:
    """A decoder's has the file's own depth, since only the host knows how much will be read."""
    shapes, fits = layout.shapes, identify_layout(layout)
    if layout.kind == "t5":
        own = (key for key in shapes if key.startswith("encoder."))
        if sum(key.endswith("relative_attention_bias.weight") for key in own) > 1:
            return UMT5
        return T5 if isinstance(fits, str) else fits[0]
    if isinstance(fits, str):
        fits = _built_alike(shapes, fits.removeprefix("a "), layout.gguf_architecture)
    if not fits:
        return None
    # Stand-ins and new sizes may fit several. Their towers differ in depth.
    family = min(fits, key=lambda each: _tower_misfit(each, shapes))
    architecture, stem = family.architecture, f"{family.architecture.stem}."
    blocks = 1 + max(int(key.split(".")[2]) for key in shapes if key.startswith(stem))
    size = {**measure(architecture, shapes), "blocks": blocks}
    after = (architecture.after or QWEN3_4B.architecture.after) * ("model.norm.weight" in shapes)
    return replace(family, architecture=replace(architecture, published=size, after=after))


def _built_alike(keys: Shapes, title: str, gguf_architecture: str) -> tuple[Family, ...]:
    """The families whose blocks have all that the file's first block has."""
    first = {k for k in keys if k.startswith("model.layers.0.") and k.endswith(("weight", ".bias"))}
    first = {key for key in first if not key.endswith("scale_weight")}
    has_tower = gguf_architecture == "qwen3vl" or any("visual." in key for key in keys)
    qwens = (QWEN25_VL, QWEN3_4B, QWEN3VL_4B, QWEN3VL_8B)
    fits: tuple[Family, ...] = (LLAMA,)
    if any("feedforward_layernorm" in key for key in first):
        fits = (GEMMA3 if any("self_attn.q_norm" in key for key in keys) else GEMMA2,)
    elif any(key.endswith(("q_norm.weight", "k_proj.bias")) for key in first):
        fits = tuple(replace(each, title=title) for each in qwens if each.tower or not has_tower)
    if fits == (LLAMA,) and gguf_architecture not in ("", "llama", "mistral3"):
        return ()  # another converter may have changed its tensors in other ways
    return tuple(
        each
        for each in fits
        if first <= each.architecture.shapes({**each.architecture.published, "blocks": 1}).keys()
    )


def _tower_misfit(family: Family, shapes: Shapes) -> bool:
    tower = family.tower
    return tower is not None and any(
        (f"{tower.stem}.{block}.norm1.weight" in shapes) != (block < tower.published["blocks"])
        for block in range(tower.published["blocks"] + 1)
        if f"{tower.stem}.0.norm1.weight" in shapes
    )
