"""The recipe of every cache key. Keys are digests, and so hold no text of a prompt.

A key of None means that something cannot be described, so nothing that depends on it is cached.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import Taps
from ..weights import EncoderWeights

# Raise this with any change to the models or kernels that changes the bits of a result.
ARITHMETIC_VERSION = 5


class Route(NamedTuple):
    """How a result is really computed, which can differ from what the options asked for."""

    device_option: str
    on_gpu: bool
    int8: bool


def of_model(
    weights: EncoderWeights, patches: str | None, precision: str, taps: Taps
) -> str | None:
    """All that one call's prompts have in common."""
    if weights.identity is None or patches is None:
        return None
    return _digest(weights.identity, str(weights.residence.narrow_to), patches, precision, taps)


def of_patches(description: object) -> str:
    """The description is made of strings, numbers, None, and lists or tuples of those."""
    return _digest("patches", description)


def of_tensor(tensor: Tensor) -> str:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return _digest(str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(data.data).hexdigest())


def of_picture(tower: str | None, pixels: Tensor) -> str:
    """`tower` is the identity of the weights that read it."""
    return _digest("picture", tower, of_tensor(pixels))


def of_input(
    model: str | None, ids: Sequence[int], pictures: Sequence[str], layout: Sequence[object]
) -> str | None:
    return model and _digest(model, tuple(ids), tuple(pictures), tuple(layout))


def of_result(input_key: str, route: Route, packed: bool) -> str:
    """It leaves out how this machine rounds, so that a picture can be repeated after an update.

    For the same reason `auto` takes a result from any placement. A GPU option never takes one of
    the CPU's. `packed` says that other prompts shared the pass, and changed the rounding.
    """
    place = route.device_option if route.on_gpu or route.device_option == "auto" else "cpu"
    return _digest("result", input_key, place, route.int8, packed)


def of_context(model: str | None, int8: bool, machine: object) -> str | None:
    """All but the ids that shapes a beginning. Later rows build on its very bits."""
    return model and _digest("context", model, int8, machine)


def of_template(context: str, ids: Sequence[int | str]) -> str:
    return _digest("template", context, tuple(ids))


def of_prepared(weights: EncoderWeights) -> str:
    return _digest(weights.identity, str(weights.residence.narrow_to))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((ARITHMETIC_VERSION, parts)).encode()).hexdigest()
