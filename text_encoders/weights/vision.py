"""The weights of Qwen's vision tower, which only prompts with images need."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from ..errors import UnusableFile, WeightFileError
from ..families import Family
from ..files.identity import identify, reading
from .contents import Contents
from .file_sets import visible_files
from .formats import read_contents
from .gguf_file import rename
from .loading import EncoderWeights
from .problems import refusing
from .quantisation import Weight
from .recognition import check_complete
from .sizes import measure
from .stored import StoredTensor

_UP, _DOWN = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
# GGML has no 3-D convolution, so the patch embedding is stored as one kernel for each frame.
_PATCH_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_FORMAT_WORD = re.compile(r"(q|f|bf|fp)?[0-9]+|[kmsl]")


def open_tower(qwen: EncoderWeights) -> EncoderWeights:
    """The tower under ComfyUI's `visual.*` keys, from Qwen's file or a projector beside it."""
    qwen.check_unchanged()
    with refusing():
        if own := _own_tower(qwen):
            tower = _checked(qwen.name, qwen.family, own, qwen.size["width"])
            return replace(tower, identity=qwen.identity, stamps=qwen.stamps)
        projector = _find_projector(qwen)
        identity, stamps = identify("vision", projector.stamps), projector.stamps
        return replace(load_projector(projector, qwen.family), identity=identity, stamps=stamps)


def tower_identity(qwen: EncoderWeights) -> str | None:
    """The identity of what `open_tower` would give now, without loading it."""
    if _own_tower(qwen):
        return qwen.identity
    with refusing():
        return identify("vision", _find_projector(qwen).stamps)


def projector_width(contents: Contents, family: Family) -> int | None:
    """The width of the Qwen that a projector feeds, if it is built like the family's tower."""
    if family.tower is None:
        return None
    # The first tells it from other Qwens' projectors, and the second frame from everyone else's.
    deepstack = family.tower.deepstack
    mark = f"v.deepstack.{deepstack[0]}.fc1.weight" if deepstack else "v.blk.0.ffn_gate.weight"
    if not {mark, "mm.2.weight", *_PATCH_FRAMES} <= contents.entries.keys():
        return None
    return next(iter(contents.entries["mm.2.weight"].shape), None)


def load_projector(contents: Contents, family: Family) -> EncoderWeights:
    assert family.tower is not None
    parts = {key: Weight(entry) for key, entry in contents.entries.items()}
    layers = family.tower.gguf_names()
    gate, down = (parts.get(f"v.blk.0.ffn_{name}.weight") for name in ("gate", "down"))
    # llama.cpp's first converter named two the wrong way round, and its files are still in use.
    if gate and down and down.shape == gate.shape and len(set(down.shape)) > 1:
        layers[_UP], layers[_DOWN] = layers[_DOWN], layers[_UP]
    frames = [parts.pop(key).load().expand() for key in _PATCH_FRAMES]
    tower = {rename(key, layers): part.load() for key, part in parts.items()}

    if frames[0].shape == frames[1].shape and frames[0].ndim == 4:
        kernel = torch.stack(frames, dim=2)
        tower["visual.patch_embed.proj.weight"] = StoredTensor(kernel, tuple(kernel.shape))
    for key in parts:
        if ".attn_q." in key:
            thirds = [tower.get(key.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            alike = [each for each in thirds if each and each.shape == tower[key].shape]
            if len(alike) == 3:
                tower[rename(key.replace("attn_q", "attn_qkv"), layers)] = _join_rows(alike)
    return _checked(contents.name, family, tower, projector_width(contents, family) or 0)


def _join_rows(parts: list[StoredTensor]) -> StoredTensor:
    first = parts[0]
    shape = (len(parts) * first.shape[0], *first.shape[1:])
    if all(part.storage == first.storage for part in parts):
        return StoredTensor(torch.cat([part.data for part in parts]), shape, None, first.ggml_type)
    return StoredTensor(torch.cat([part.expand() for part in parts]), shape)


def _own_tower(qwen: EncoderWeights) -> dict[str, StoredTensor]:
    return {key: stored for key, stored in qwen.unbuilt.items() if key.startswith("visual.")}


def _checked(
    name: str, family: Family, tower: Mapping[str, StoredTensor], text_width: int
) -> EncoderWeights:
    assert family.tower is not None
    shapes = {key: stored.shape for key, stored in tower.items()}
    size = {**measure(family.tower, shapes), "text_width": text_width}
    size["blocks"] = max([size["blocks"], *(block + 1 for block in family.tower.deepstack)])
    weights = {key: Weight.of(stored) for key, stored in tower.items()}
    check_complete(f"The vision tower in {name}", family, family.tower, size, weights)
    tensors = {
        key: replace(tower[key], shape=shape) for key, shape in family.tower.shapes(size).items()
    }
    return EncoderWeights(family, family.tower, size, name, tensors)


def _find_projector(qwen: EncoderWeights) -> Contents:
    matches, passed_over, wanted = [], [], qwen.size["width"]
    for path in _neighbours(qwen):
        try:
            contents = read_contents(path, qwen.mmap)
        except UnusableFile as problem:
            passed_over.append(str(problem))
            continue
        if (width := projector_width(contents, qwen.family)) == wanted:
            matches.append(contents)
        elif width:
            passed_over.append(f"{path.name} is for a Qwen of width {width}, not {wanted}.")
    if not matches:
        raise WeightFileError(
            " ".join([f"{qwen.name} has no vision tower, which images need.", *passed_over])
            + " Put the mmproj GGUF that is published with it in the same folder, or use the "
            f"complete file: {qwen.family.link}"
        )
    # Fine-tunes have projectors of their own, so the closest name wins, then the most precise.
    return max(matches, key=lambda each: (_shared_words(each.name, qwen.name), each.stamps[0].size))


def _neighbours(qwen: EncoderWeights) -> Iterator[Path]:
    """The other GGUF files beside Qwen's file and, if that is a link, beside its target."""
    if not qwen.stamps:
        return
    path = qwen.stamps[0].path
    with reading(path):
        own = path.resolve()
        folders = dict.fromkeys([path.parent.resolve(), own.parent])
        files = [file for folder in folders for file in visible_files(folder)]
    for file in files:
        if file.suffix.lower() == ".gguf" and file.resolve() != own:
            yield file


def _shared_words(first: str, second: str) -> int:
    """How many words two names share, leaving out those that give a format."""
    words = [set(re.findall(r"[^\W_]+", name.lower())) for name in (first, second)]
    return sum(not _FORMAT_WORD.fullmatch(word) for word in words[0] & words[1])
