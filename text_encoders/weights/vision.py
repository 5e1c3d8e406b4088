"""The weights of Qwen's vision tower, which only prompts with images need."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from operator import mul

import torch

from ..families import Family
from ..files.identity import identify, unchanged
from .contents import Contents
from .gaps import check_filled
from .gguf_entries import rename
from .loading import EncoderWeights
from .problems import refusing
from .projectors import PATCH_FRAMES, find_projector, projector_width
from .quantisation import Weight
from .recognition import check_complete
from .sizes import measure
from .stored import StoredTensor, with_whole_rows

_UP, _DOWN = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
_PATCH_KERNEL = "visual.patch_embed.proj.weight"
_log = logging.getLogger(__name__)


def open_tower(qwen: EncoderWeights) -> EncoderWeights:
    """The tower under ComfyUI's `visual.*` keys, from Qwen's file or a projector beside it.

    Its `name` is that of the file that it came from.
    """
    with refusing(), qwen.reading():
        if own := _own_tower(qwen):
            tower = _checked(qwen.name, qwen.family, own, qwen.size["width"])
            return replace(tower, identity=qwen.identity, stamps=qwen.stamps)
        projector = _projector_of(qwen)
        identity, stamps = identify("vision", projector.stamps), projector.stamps
        with unchanged(stamps):
            tower = load_projector(projector, qwen.family)
        _log.info("Glyph Encoder: %s reads images through %s.", qwen.name, tower.name)
        return replace(tower, identity=identity, stamps=stamps)


def tower_identity(qwen: EncoderWeights) -> str | None:
    """The identity of what `open_tower` would give now, without loading it."""
    if _own_tower(qwen):
        return qwen.identity
    with refusing():
        return identify("vision", _projector_of(qwen).stamps)


def _projector_of(qwen: EncoderWeights) -> Contents:
    def misfit(contents: Contents) -> str | None:
        width, wanted = projector_width(contents, qwen.family), qwen.size["width"]
        if width == wanted:
            return None
        return f"{contents.name} is for a Qwen of width {width}, not {wanted}." if width else ""

    advice = f"the complete file: {qwen.family.link}"
    return find_projector(qwen.name, qwen.stamps, qwen.mmap, misfit, advice)


def load_projector(contents: Contents, family: Family) -> EncoderWeights:
    assert family.tower is not None
    parts = {key: Weight(entry) for key, entry in contents.entries.items()}
    check_filled(contents.stamps, parts, family)
    layers = family.tower.gguf_names()
    gate, down = (parts.get(f"v.blk.0.ffn_{name}.weight") for name in ("gate", "down"))
    # llama.cpp's first converter named two the wrong way round, and its files are still in use.
    if gate and down and down.shape == gate.shape and len(set(down.shape)) > 1:
        layers[_UP], layers[_DOWN] = layers[_DOWN], layers[_UP]
    frames = [parts.pop(key).load().dequantize() for key in PATCH_FRAMES]
    tower = {rename(key, layers): part.load() for key, part in parts.items()}

    if frames[0].shape == frames[1].shape and frames[0].ndim == 4:
        kernel = torch.stack(frames, dim=2)
        tower[_PATCH_KERNEL] = StoredTensor(kernel, tuple(kernel.shape))
    for key in parts:
        if ".attn_q." in key:
            thirds = [tower.pop(key.replace("attn_q", f"attn_{part}"), None) for part in "qkv"]
            alike = [each for each in thirds if each and each.shape == parts[key].shape]
            if len(alike) == 3:
                tower[rename(key.replace("attn_q", "attn_qkv"), layers)] = _join_rows(alike)
    return _checked(contents.name, family, tower, projector_width(contents, family) or 0)


def _join_rows(parts: list[StoredTensor]) -> StoredTensor:
    first = parts[0]
    if not first.shape:
        return first
    shape = (len(parts) * first.shape[0], *first.shape[1:])
    if all(part.storage == first.storage for part in parts):
        return StoredTensor(torch.cat([part.data for part in parts]), shape, None, first.ggml_type)
    return StoredTensor(torch.cat([part.dequantize() for part in parts]), shape)


def _own_tower(qwen: EncoderWeights) -> dict[str, StoredTensor]:
    return {key: stored for key, stored in qwen.unbuilt.items() if key.startswith("visual.")}


def _checked(
    name: str, family: Family, tower: Mapping[str, StoredTensor], text_width: int
) -> EncoderWeights:
    assert family.tower is not None
    shapes = {key: stored.shape for key, stored in tower.items()}
    size = {**measure(family.tower, shapes), "text_width": text_width}
    size["blocks"] = max([size["blocks"], *(block + 1 for block in family.tower.deepstack)])
    needed = family.tower.shapes(size)
    if kernel := tower.get(_PATCH_KERNEL):
        tower = {**tower, _PATCH_KERNEL: _unfolded(kernel, needed[_PATCH_KERNEL])}
    weights = {key: Weight.of(stored) for key, stored in tower.items()}
    check_complete(f"The vision tower in {name}", family, family.tower, size, weights)
    tensors = {
        key: with_whole_rows(replace(tower[key], shape=shape)) for key, shape in needed.items()
    }
    return EncoderWeights(family, family.tower, size, name, tensors)


def _unfolded(kernel: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """GGML has four axes, so converters merge neighbours, as stable-diffusion.cpp the first two."""
    found, wanted = (list(accumulate(each, mul)) for each in (kernel.shape, shape))
    is_folded = found != wanted and found[-1:] == wanted[-1:] and set(found) <= {1, *wanted}
    if not is_folded or kernel.host_state or Weight.of(kernel).obstacle():
        return kernel
    return StoredTensor(kernel.dequantize().reshape(shape), shape)
