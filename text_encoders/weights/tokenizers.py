"""The tokenizers that ComfyUI expects among an encoder's tensors."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import GEMMA2, GEMMA3, LLAMA, T5, UMT5, Family
from ..files.identity import reading
from .contents import Contents, Listing, entries_of
from .formats import HEAD_BYTES, failed_download
from .gguf_tokenizers import tokenizers_in
from .loading import EncoderWeights
from .problems import damaged
from .stored import StoredTensor

TOKENIZER_KEYS = ("spiece_model", "tekken_model", "tokenizer_json")
_TEKKEN_TOKENS = 131072
_LARGEST_FILE = 64 * 1024**2  # Mistral's takes 19 MB


class _Published(NamedTuple):
    key: str
    file: str
    repository: str


_PUBLISHED = {
    UMT5.name: _Published("spiece_model", "spiece.model", "google/umt5-xxl"),
    GEMMA2.name: _Published("spiece_model", "tokenizer.model", "google/gemma-2-2b"),
    GEMMA3.name: _Published("spiece_model", "tokenizer.model", "google/gemma-3-12b-it"),
    LLAMA.name: _Published(
        "tekken_model", "tekken.json", "mistralai/Mistral-Small-3.2-24B-Instruct-2506"
    ),
}


def tokenizers_of(contents: Contents, family: Family) -> tuple[dict[str, StoredTensor], bool]:
    """From its tensors, its GGUF header or beside it, and whether ComfyUI would find them too."""
    tensors = {k: contents.entries[k].load() for k in TOKENIZER_KEYS if k in contents.entries}
    found = {}
    if not tensors and not family.has_target and family != T5:  # ComfyUI has those others
        found = _in_header(contents)
        if not found and (published := _needed_by(family)):
            found = _beside(contents.stamps[0].path, published)
        tensors = _as_tensors(found)
    return {key: StoredTensor(each, tuple(each.shape)) for key, each in tensors.items()}, not found


def header_tokenizers(contents: Contents) -> dict[str, Listing]:
    """As if they were among the file's tensors."""
    return entries_of(_as_tensors(_in_header(contents)))


def lacking_tokenizer(weights: EncoderWeights) -> str | None:
    """What to do, if ComfyUI would look for one in this file in vain."""
    published = _needed_by(weights.family)
    if published is None or any(key in weights.unbuilt for key in TOKENIZER_KEYS):
        return None
    return (
        f"Download {published.file} from https://huggingface.co/{published.repository} and put it "
        "in the same folder, or use the file that ComfyUI's workflow names."
    )


def _in_header(contents: Contents) -> dict[str, bytes]:
    try:
        return tokenizers_in(contents.gguf_settings)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise damaged(contents.name, "its tokenizer cannot be read") from error


def _as_tensors(found: dict[str, bytes]) -> dict[str, Tensor]:
    return {key: torch.frombuffer(bytearray(it), dtype=torch.uint8) for key, it in found.items()}


def _needed_by(family: Family) -> _Published | None:
    is_mistral = family.architecture.published["vocabulary"] == _TEKKEN_TOKENS
    return _PUBLISHED.get(family.name) if family.name != LLAMA.name or is_mistral else None


def _beside(weights: Path, published: _Published) -> dict[str, bytes]:
    """Wan's download has a folder named after the repository, and diffusers has `tokenizer`."""
    for folder in (published.repository, ".", "../tokenizer"):
        if not (path := weights.parent / folder / published.file).is_file():
            continue
        with reading(path), path.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
        is_page = content[:1] != b"{" and failed_download(content[:HEAD_BYTES])
        if is_page or not 0 < len(content) <= _LARGEST_FILE:
            raise damaged(f"The tokenizer {path}", "it is not the published file")
        return {published.key: content}
    return {}
