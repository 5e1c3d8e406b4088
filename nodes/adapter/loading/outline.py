"""The state dicts that ComfyUI is shown. By their keys and shapes it decides what to build."""

import functools

import torch
from torch import Tensor

from ....text_encoders.weights import EncoderFile, EncoderWeights
from ....text_encoders.weights.sizes import measure
from ....text_encoders.weights.tokenizers import TOKENIZER_KEYS
from ..weights.mapped import MappedWeight, Reader, value_type


def state_of(file: EncoderFile) -> dict[str, Tensor]:
    """A tensor is read only if ComfyUI has a place for it: LTX's second file is a checkpoint."""
    reader, state = Reader(file.stamps), dict[str, Tensor]()
    if (known := file.known) is None:
        for key, each in file.weights.items():
            read = functools.partial(file.read, key)
            state[key] = MappedWeight(each.shape, value_type(each.entry.dtype), read, reader)
    else:
        for key, stored in (known.tensors | known.unbuilt).items():
            if not key.startswith("visual."):
                state[key.removeprefix("vision_tower.")] = MappedWeight.of(stored, reader)
        state |= _tower_outline(known, known.size["width"], as_published=False)
    for key in state.keys() & TOKENIZER_KEYS:  # which some GGUF files hold as floats
        state[key] = state[key].to(torch.uint8, copy=True)
    return state


def published_outline(weights: EncoderWeights) -> dict[str, Tensor]:
    """Shapes alone, for a file whose target says what it is, whatever its size."""
    size = weights.architecture.published
    shapes = weights.architecture.shapes(size)
    outline = {key: _shape_only(weights, shape) for key, shape in shapes.items()}
    return outline | _tower_outline(weights, size["width"], as_published=True)


def _tower_outline(weights: EncoderWeights, width: int, as_published: bool) -> dict[str, Tensor]:
    """ComfyUI tells a Qwen3-VL by its tower, which a GGUF file lacks."""
    if (tower := weights.family.tower) is None:
        return {}
    own = measure(tower, {key: each.shape for key, each in weights.unbuilt.items()})
    lengths = own if all(own.values()) and not as_published else tower.published
    shapes, prefix = (
        tower.shapes({**lengths, "text_width": width}),
        weights.family.comfy_tower_prefix,
    )
    return {prefix + key: _shape_only(weights, shape) for key, shape in shapes.items()}


def _shape_only(weights: EncoderWeights, shape: tuple[int, ...]) -> Tensor:
    """ComfyUI builds a model in the type of its norms."""
    norm = next(part for part in weights.architecture.parts(1) if part.kind == "norm")
    dtype = weights.tensors[f"{norm.name}.weight"].data.dtype
    return torch.empty(shape, dtype=dtype, device="meta")
