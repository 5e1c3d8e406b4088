"""The tokenizers that ComfyUI expects among an encoder's tensors."""

import torch

from ..families import GEMMA2, GEMMA3, LLAMA, T5, UMT5, Family
from .contents import Contents
from .gguf_tokenizers import tokenizers_in
from .loading import EncoderWeights
from .problems import damaged
from .stored import StoredTensor

TOKENIZER_KEYS = ("spiece_model", "tekken_model", "tokenizer_json")
_TEKKEN_TOKENS = 131072


def tokenizers_of(contents: Contents, family: Family) -> tuple[dict[str, StoredTensor], bool]:
    """From the file's tensors or its GGUF header, and whether ComfyUI would find them too."""
    tensors = {k: contents.entries[k].load() for k in TOKENIZER_KEYS if k in contents.entries}
    found = {}
    if not tensors and not family.has_target and family != T5:  # ComfyUI has those others
        try:
            found = tokenizers_in(contents.gguf_settings)
        except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            raise damaged(contents.name, "its tokenizer cannot be read") from error
        tensors = {k: torch.frombuffer(bytearray(v), dtype=torch.uint8) for k, v in found.items()}
    return {key: StoredTensor(each, tuple(each.shape)) for key, each in tensors.items()}, not found


def lacking_tokenizer(weights: EncoderWeights) -> str | None:
    """What to do, if ComfyUI would look for one in this file in vain."""
    is_mistral = weights.family.name == LLAMA.name and weights.size["vocabulary"] == _TEKKEN_TOKENS
    needs_one = is_mistral or weights.family.name in (UMT5.name, GEMMA2.name, GEMMA3.name)
    if not needs_one or any(key in weights.unbuilt for key in TOKENIZER_KEYS):
        return None
    return "Use the file that ComfyUI's workflow names, or a GGUF file made by llama.cpp."
