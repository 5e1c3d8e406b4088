"""Find the models inside a file by their key names, and give their tensors canonical keys."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ..architectures import Shapes
from .contents import Contents, Listing

# The group is the stem: whatever precedes the numbered blocks.
_DECODER_BLOCK = re.compile(
    r"((?:.*\.)?)layers\.[0-9]+\.(?:(?:input|post_attention)_layernorm|mlp\.gate_proj)\.weight"
    # CLIP's attention has these names too, so they count only under a language model's own stem.
    r"|(model\.(?:language_model\.)?)layers\.[0-9]+\.self_attn\.\w+\.(?:weight|bias)"
)
_T5_BLOCK = re.compile(
    r"((?:.*\.)?)block\.[0-9]+\.layer\.[01]\."
    r"(?:layer_norm|SelfAttention\.\w+|DenseReluDense\.\w+)\.weight"
)
# How transformers has named Qwen's text model. Files of that model alone have no such part.
_DECODER_STEMS = ("model.language_model.", "language_model.model.", "language_model.", "model.")
_MOST_MODELS = 8

Kind = Literal["decoder", "t5"]


@dataclass(frozen=True)
class Layout:
    """A model built like one of the encoders, which may yet prove to be a relative."""

    kind: Kind
    entries: dict[str, Listing]
    header_markers: dict[str, Any]
    gguf_architecture: str

    @property
    def shapes(self) -> Shapes:
        return {key: entry.shape for key, entry in self.entries.items()}


def find_layouts(contents: Contents) -> Iterator[Layout]:
    decoders, t5_stacks = _stems(contents, _DECODER_BLOCK), _stems(contents, _T5_BLOCK)
    for stem in decoders:
        ending = next((each for each in _DECODER_STEMS if f".{stem}".endswith(f".{each}")), "")
        root = stem.removesuffix(ending)
        yield _layout("decoder", contents, root, t5_stacks, partial(_decoder_key, ending))
    for stem in t5_stacks:
        if not stem.endswith("decoder."):
            ending = "encoder." if f".{stem}".endswith(".encoder.") else ""
            root = stem.removesuffix(ending)
            has_shared = f"{root}shared.weight" in contents.entries
            canonical = partial(_t5_key, ending, has_shared)
            yield _layout("t5", contents, root, decoders, canonical)


def _stems(contents: Contents, block: re.Pattern[str]) -> list[str]:
    stems = {
        match[match.lastindex or 0] for key in contents.entries if (match := block.fullmatch(key))
    }
    return sorted(stems)[:_MOST_MODELS]


def _layout(
    kind: Kind,
    contents: Contents,
    root: str,
    other_stems: list[str],
    canonical: Callable[[str], str],
) -> Layout:
    """Everything under the model's root, except what belongs to another model that is there too."""
    foreign = tuple(stem for stem in other_stems if stem.startswith(root) and stem != root)
    entries = {
        canonical(key.removeprefix(root)): entry
        for key, entry in contents.entries.items()
        if key.startswith(root) and not key.startswith(foreign)
    }
    markers = {
        canonical(f"{layer.removeprefix(root)}.").removesuffix("."): marker
        for layer, marker in contents.layer_markers.items()
    }
    return Layout(kind, entries, markers, contents.gguf_architecture)


def _decoder_key(stem: str, key: str) -> str:
    if key.startswith((f"{stem}layers.", f"{stem}embed_tokens.", f"{stem}norm.")):
        return f"model.{key.removeprefix(stem)}"
    if key.startswith(("model.visual.", "model.lm_head.", "language_model.lm_head.")):
        return key.partition(".")[2]
    return key


def _t5_key(stem: str, has_shared: bool, key: str) -> str:
    if key.startswith(f"{stem}embed_tokens.") and not has_shared:
        return f"shared.{key.removeprefix(f'{stem}embed_tokens.')}"
    if key.startswith((f"{stem}block.", f"{stem}final_layer_norm.")):
        return f"encoder.{key.removeprefix(stem)}"
    return key
