"""The weights of Qwen's vision tower, which only prompts with images need."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..errors import WeightFileError
from .architectures import vision_shapes
from .contents import Contents
from .disk import identify, reading
from .file_sets import visible_files
from .formats import read_contents
from .gguf_file import rename
from .loading import EncoderWeights
from .problems import LINKS, UnusableFile, refusing
from .quantisation import Weight
from .recognition import check_complete
from .stored import StoredTensor

_PROJECTOR_LAYERS = {
    "v.post_ln": "visual.merger.ln_q",
    "mm.0": "visual.merger.mlp.0",
    "mm.2": "visual.merger.mlp.2",
    "v.blk.{}.ln1": "visual.blocks.{}.norm1",
    "v.blk.{}.ln2": "visual.blocks.{}.norm2",
    "v.blk.{}.attn_qkv": "visual.blocks.{}.attn.qkv",
    "v.blk.{}.attn_out": "visual.blocks.{}.attn.proj",
    "v.blk.{}.ffn_gate": "visual.blocks.{}.mlp.gate_proj",
    "v.blk.{}.ffn_up": "visual.blocks.{}.mlp.up_proj",
    "v.blk.{}.ffn_down": "visual.blocks.{}.mlp.down_proj",
}
# llama.cpp's first converter named these two the wrong way round, and its files are still in use.
_EARLY_PROJECTOR_LAYERS = _PROJECTOR_LAYERS | {
    "v.blk.{}.ffn_up": _PROJECTOR_LAYERS["v.blk.{}.ffn_down"],
    "v.blk.{}.ffn_down": _PROJECTOR_LAYERS["v.blk.{}.ffn_up"],
}
# GGML has no 3-D convolution, so the patch embedding is stored as one kernel for each frame.
_PATCH_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_FORMAT_WORD = re.compile(r"(q|f|bf|fp)?[0-9]+|[kmsl]")


def vision_state(qwen: EncoderWeights) -> dict[str, StoredTensor]:
    """The tower under ComfyUI's `visual.*` keys, from Qwen's file or a projector beside it."""
    qwen.check_unchanged()
    with refusing():
        if own := _own_tower(qwen):
            return _checked(qwen.name, own, _width(qwen), qwen.host_formats)
        return load_projector(_find_projector(qwen))


def vision_identity(qwen: EncoderWeights) -> str | None:
    """Like `EncoderWeights.identity`, for the file that `vision_state` would read now."""
    if _own_tower(qwen):
        return qwen.identity
    with refusing():
        return identify("vision", _find_projector(qwen).stamps)


def projector_width(contents: Contents) -> int | None:
    """The width of the Qwen2.5-VL that a projector feeds, or None for any other file."""
    # The gate tells it from Qwen2-VL's and Qwen3-VL's, and the second frame from everyone else's.
    if not {"mm.2.weight", "v.blk.0.ffn_gate.weight", *_PATCH_FRAMES} <= contents.entries.keys():
        return None
    return next(iter(contents.entries["mm.2.weight"].shape), None)


def load_projector(contents: Contents) -> dict[str, StoredTensor]:
    parts = {key: Weight(entry) for key, entry in contents.entries.items()}
    down = parts.get("v.blk.0.ffn_down.weight")
    is_early = (
        down is not None
        and down.shape == parts["v.blk.0.ffn_gate.weight"].shape
        and len(set(down.shape)) > 1
    )
    layers = _EARLY_PROJECTOR_LAYERS if is_early else _PROJECTOR_LAYERS
    tower = {rename(key, layers): part.load() for key, part in parts.items()}

    frames = [tower.pop(key).expand() for key in _PATCH_FRAMES]
    if frames[0].shape == frames[1].shape and frames[0].ndim == 4:
        kernel = torch.stack(frames, dim=2)
        tower["visual.patch_embed.proj.weight"] = StoredTensor(kernel, tuple(kernel.shape))
    for key in parts:
        if ".attn_q." in key:
            thirds = [tower.get(key.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            alike = [each for each in thirds if each and each.shape == tower[key].shape]
            if len(alike) == 3:
                tower[rename(key.replace("attn_q", "attn_qkv"), layers)] = _join_rows(alike)
    return _checked(contents.name, tower, projector_width(contents) or 0, host_formats=False)


def _join_rows(parts: list[StoredTensor]) -> StoredTensor:
    first = parts[0]
    shape = (len(parts) * first.shape[0], *first.shape[1:])
    if all(part.storage == first.storage for part in parts):
        return StoredTensor(torch.cat([part.data for part in parts]), shape, None, first.ggml_type)
    return StoredTensor(torch.cat([part.expand() for part in parts]), shape)


def _own_tower(qwen: EncoderWeights) -> dict[str, StoredTensor]:
    return {key: stored for key, stored in qwen.unbuilt.items() if key.startswith("visual.")}


def _width(qwen: EncoderWeights) -> int:
    return qwen.tensors["model.norm.weight"].shape[0]


def _checked(
    name: str, tower: Mapping[str, StoredTensor], text_width: int, host_formats: bool
) -> dict[str, StoredTensor]:
    needed = vision_shapes({key: stored.shape for key, stored in tower.items()}, text_width)
    weights = {key: Weight.of(stored) for key, stored in tower.items()}
    check_complete(f"The vision tower in {name}", "qwen", weights, needed, host_formats)
    return {key: replace(tower[key], shape=shape) for key, shape in needed.items()}


def _find_projector(qwen: EncoderWeights) -> Contents:
    matches, passed_over = [], []
    for path in _neighbours(qwen):
        try:
            contents = read_contents(path, qwen.mmap)
        except UnusableFile as problem:
            passed_over.append(str(problem))
            continue
        if (width := projector_width(contents)) == _width(qwen):
            matches.append(contents)
        elif width:
            passed_over.append(f"{path.name} is for a Qwen of width {width}, not {_width(qwen)}.")
    if not matches:
        raise WeightFileError(
            " ".join([f"{qwen.name} has no vision tower, which images need.", *passed_over])
            + " Put the mmproj GGUF that is published with it in the same folder, or use the "
            f"complete file: {LINKS['qwen']}"
        )
    # Fine-tunes have projectors of their own, so the closest name wins, then the most precise.
    return max(matches, key=lambda each: (_shared_words(each.name, qwen.name), each.stamps[0].size))


def _neighbours(qwen: EncoderWeights) -> Iterator[Path]:
    """The other GGUF files beside Qwen's file and, if that is a link, beside its target."""
    if qwen.path is None:
        return
    with reading(qwen.path):
        own = qwen.path.resolve()
        folders = dict.fromkeys([qwen.path.parent.resolve(), own.parent])
        files = [file for folder in folders for file in visible_files(folder)]
    for file in files:
        if file.suffix.lower() == ".gguf" and file.resolve() != own:
            yield file


def _shared_words(first: str, second: str) -> int:
    """How many words two names share, leaving out those that give a format."""
    words = [set(re.findall(r"[^\W_]+", name.lower())) for name in (first, second)]
    return sum(not _FORMAT_WORD.fullmatch(word) for word in words[0] & words[1])
