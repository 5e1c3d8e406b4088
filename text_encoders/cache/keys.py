"""The recipe of every cache key. Keys are digests, and so hold no text of a prompt.

A key of None means that something cannot be described, so nothing that depends on it is cached.
"""

import hashlib
from typing import NamedTuple

import torch
from blake3 import blake3
from torch import Tensor

from ..families import Taps
from ..weights import Weights

# Raise this with any change to the models or kernels that changes the bits of a result.
ARITHMETIC_VERSION = 9


class Route(NamedTuple):
    """How a result is really computed, which can differ from what the options asked for."""

    device_option: str
    on_gpu: bool
    int8: bool
    packed: bool  # whether other prompts shared its matmuls, and changed the rounding


def of_model(weights: Weights, patches: str | None, precision: str, taps: Taps) -> str | None:
    """All that one call's inputs have in common."""
    if weights.identity is None or patches is None:
        return None
    return digest(weights.identity, *weights.settings, patches, precision, taps)


def of_tensor(tensor: Tensor) -> str:
    return digest(str(tensor.dtype), tuple(tensor.shape), blake3(_bytes(tensor)).digest())


def of_rows(tensor: Tensor) -> list[bytes]:
    data = _bytes(tensor)
    size = len(data) // len(tensor)
    return [blake3(data[at : at + size]).digest() for at in range(0, len(data), size)]


def of_result(key: str, route: Route) -> str:
    """It leaves out how this machine rounds, so that a new CPU or torch still finds it.

    For the same reason `auto` takes a result from any placement. A GPU option never takes one of
    the CPU's.
    """
    return digest(
        "result", key, route._replace(on_gpu=route.on_gpu and route.device_option != "auto")
    )


def of_context(model: str | None, dtype: torch.dtype, rounding_traits: str) -> str | None:
    """All but the rows that shapes a prefix. Later rows build on its very bits."""
    return model and digest("context", model, str(dtype), rounding_traits, torch.__version__)


def of_prepared(weights: Weights) -> str:
    return digest("prepared", weights.identity)


def digest(*parts: object) -> str:
    """Of strings, bytes, numbers, None, and lists, tuples or records of those."""
    return hashlib.sha256(repr((ARITHMETIC_VERSION, parts)).encode()).hexdigest()


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
