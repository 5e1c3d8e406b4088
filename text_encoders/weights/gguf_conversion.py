"""Undo what llama.cpp's converter does to a model's tensors and their names."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..errors import UnsupportedFormat
from ..families import GEMMA3, QWEN3_4B, UMT5
from .contents import Contents, Listing
from .gguf_decoders import DECODERS
from .gguf_entries import BLOCK_NUMBER, rename
from .problems import USE_ANOTHER, damaged


def unconverted(contents: Contents) -> Contents:
    """It takes a whole model, since of several shards only the first says which one it is."""
    if any(key.startswith("prism.hadamard.") for key in contents.gguf_settings):
        raise UnsupportedFormat(
            f"{contents.name} has weights that were rotated for llama.cpp, which is not "
            f"supported. {USE_ANOTHER}"
        )
    is_converted = any(map(BLOCK_NUMBER.search, contents.entries))
    if is_converted and (restore := DECODERS.get(contents.gguf_architecture)):
        with checking(contents):
            return replace(contents, entries=restore(contents), is_converted=True)
    is_t5 = any(name.startswith(UMT5.architecture.gguf_stem) for name in contents.entries)
    is_gemma = contents.gguf_architecture.startswith("gemma")
    # Each has all the names of its relatives.
    layers = (UMT5 if is_t5 else GEMMA3 if is_gemma else QWEN3_4B).architecture.gguf_names()
    entries = {rename(name, layers): _restored(name, contents) for name in contents.entries}
    return replace(contents, entries=entries, is_converted=is_converted)


@contextlib.contextmanager
def checking(contents: Contents) -> Iterator[None]:
    """Around code that computes with a header's settings and shapes, which may be anything."""
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise damaged(contents.name, "its header does not fit its tensors") from error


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
