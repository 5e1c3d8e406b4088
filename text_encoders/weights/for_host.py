"""Any encoder that we can run, at any size, for a host that decides what the file is for."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..architectures import Shapes
from ..errors import UnusableFile, WeightFileError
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
from ..prompt.notices import Notice
from .gguf_tokenizers import tokenizers_in
from .layouts import Layout, find_layouts
from .loading import EncoderWeights, load, read_first
from .other_models import identify_layout, name_stranger
from .problems import damaged
from .quantisation import join_weights
from .recognition import Recognised, validate
from .sizes import measure
from .stored import StoredTensor
from .strays import foreign_scheme, strays_of

TOKENIZER_KEYS = ("spiece_model", "tekken_model")  # under which ComfyUI's files hold theirs
TWO_OF_A_KIND = Notice("two_encoders", "it loads two large encoders of one kind")

_TEKKEN_TOKENS = 131072
_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pt2", ".pth")  # of which a host may read older kinds
_USUAL_NAMES = re.compile(
    r"(?i)(?!.*(mmproj|ace.?15|qwen.?3[._]5(?!\d*b)))"
    r".*(qwen|ovis|byt5|umt5|t5.*xxl|(?<!t5)gemma.?[23](?!n)|m(in)?istral|llama|ernie.*enhancer)"
)


def open_for_host(path: Path, *, mmap: bool = True) -> EncoderWeights | str:
    """Its weights, or else why a sound file holds none that we can run."""
    try:
        if isinstance(found := _recognised(path, mmap), str):
            return found
        weights = load(found, mmap)
        return replace(weights, unbuilt=weights.unbuilt | _tokenizers(found))
    except UnusableFile as problem:
        raise WeightFileError(str(problem)) from problem.__cause__


def check_readable(path: Path) -> None:
    """Raises even for a file that `open_for_host` leaves to the host to try."""
    try:
        read_first(path, mmap=True)
    except UnusableFile as problem:
        raise WeightFileError(str(problem)) from problem.__cause__


def are_of_distinct_kinds(encoders: Sequence[EncoderWeights]) -> bool:
    """One CLIP can have a decoder and a T5 of ours."""
    return len({each.family.rope is None for each in encoders}) == len(encoders)


def is_computed(name: str, path: Path | None) -> bool:
    """Whether a twin loader would run this file itself. Its name decides if it is not there."""
    if path is None:
        return bool(_USUAL_NAMES.match(re.split(r"[/\\]", name)[-1]))
    try:
        return not isinstance(_recognised(path, mmap=True), str)
    except UnusableFile:
        return False


def lacks_tokenizer(weights: EncoderWeights) -> bool:
    """Whether ComfyUI would look for one in this file in vain."""
    is_mistral = weights.family.name == LLAMA.name and weights.size["vocabulary"] == _TEKKEN_TOKENS
    needs_one = is_mistral or weights.family.name in (UMT5.name, GEMMA2.name, GEMMA3.name)
    return needs_one and not any(key in weights.unbuilt for key in TOKENIZER_KEYS)


def _recognised(path: Path, mmap: bool) -> Recognised | str:
    try:
        contents = read_first(path, mmap)
    except UnusableFile as problem:
        if path.suffix.lower() in _PICKLES:
            return str(problem).partition(". ")[0]
        raise
    layouts = list(find_layouts(contents))
    main = [each for each in layouts if each.kind == "decoder"] or layouts
    if len(main) != 1 or (family := _family_of(main[0])) is None:
        found = identify_layout(layouts[0]) if layouts else name_stranger(contents)
        return f"{contents.name} is {found if isinstance(found, str) else found[0].title}"
    if not family.links:  # it has relatives with more in their blocks, such as Gemma 4
        weights = join_weights(contents.name, main[0].entries, main[0].header_markers)
        size = measure(family.architecture, {key: each.shape for key, each in weights.items()})
        strays = strays_of(family.architecture, size, weights)
        if strays and not foreign_scheme(strays, weights):
            return (
                f"{contents.name} has tensors that {family.title} lacks, such as {strays[0][:80]}"
            )
    return validate(contents, main[0], family, (family,))


def _tokenizers(found: Recognised) -> dict[str, StoredTensor]:
    """Those outside the model's own keys: at the top of a saved file, or in a GGUF header."""
    contents = found.contents
    tensors = {k: contents.entries[k].load() for k in TOKENIZER_KEYS if k in contents.entries}
    if not tensors and not found.family.links and found.family != T5:  # ComfyUI has those others
        try:
            rebuilt = tokenizers_in(contents.gguf_settings)
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            raise damaged(contents.name, "its tokenizer cannot be read") from error
        tensors = {k: torch.frombuffer(bytearray(v), dtype=torch.uint8) for k, v in rebuilt.items()}
    return {key: StoredTensor(each, tuple(each.shape)) for key, each in tensors.items()}


def _family_of(layout: Layout) -> Family | None:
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
