"""Undo what llama.cpp's converter does to a model's tensors and their names."""

import re
from dataclasses import replace

from torch import Tensor

from ..families import GEMMA3, QWEN3_4B, UMT5
from .contents import Contents, Listing
from .problems import damaged

_BLOCK_NUMBER = re.compile(r"(?<=blk\.)[0-9]+")


def unconverted(contents: Contents) -> Contents:
    """It takes a whole model, since of several shards only the first says which one it is."""
    is_t5 = any(name.startswith(UMT5.architecture.gguf_stem) for name in contents.entries)
    is_gemma = contents.gguf_architecture.startswith("gemma")
    # Each has all the names of its relatives.
    layers = (UMT5 if is_t5 else GEMMA3 if is_gemma else QWEN3_4B).architecture.gguf_names()
    entries = {rename(name, layers): _restored(name, contents) for name in contents.entries}
    is_converted = any(map(_BLOCK_NUMBER.search, contents.entries))
    return replace(contents, entries=entries, is_converted=is_converted)


def rename(name: str, layers: dict[str, str]) -> str:
    """Translate a tensor's name by a table in which `{}` stands for the block's number."""
    layer, _, suffix = name.rpartition(".")
    pattern = layers.get(layer) or layers.get(_BLOCK_NUMBER.sub("{}", layer))
    number = _BLOCK_NUMBER.search(layer)
    return f"{pattern.format(number[0] if number else '')}.{suffix}" if pattern else name


def _restored(name: str, contents: Contents) -> Listing:
    """A tensor that was changed takes a copy in memory."""
    entry, architecture = contents.entries[name], contents.gguf_architecture
    if architecture.startswith("gemma") and re.fullmatch(r"(blk\..*|output)_norm\.weight", name):
        return entry if entry.ggml_type else replace(entry, load=lambda: entry.load().float() - 1)
    turned = re.fullmatch(r"blk\.[0-9]+\.attn_([qk])\.weight", name)
    if not turned or architecture not in ("llama", "mistral3"):
        return entry
    heads = contents.gguf_settings.get(f"{architecture}.attention.head_count")
    if turned[1] == "k":
        heads = contents.gguf_settings.get(f"{architecture}.attention.head_count_kv", heads)

    def load() -> Tensor:
        """It puts the two rows that RoPE turns together side by side."""
        rows = entry.load()
        if not (isinstance(heads, int) and heads > 0 and rows.ndim == 2) or len(rows) % (2 * heads):
            raise damaged(contents.name, f"its heads do not divide {name}")
        return rows.view(heads, -1, 2, rows.shape[1]).transpose(1, 2).reshape(rows.shape)

    return replace(entry, load=load)
