"""Layers over stored tensors. They never change: the runner of each call does their arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor, nn

from ..errors import GlyphEncoderError
from ..weights import EncoderWeights, StoredTensor, Weights
from .runner import Overlay, Runner

SomeWeights = TypeVar("SomeWeights", bound=Weights)


def refuse_loading(state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """torch's `load_state_dict` would write into the read-only mapping, and end the process."""
    if any(key.startswith(prefix) for key in state):
        raise read_only()


def read_only() -> GlyphEncoderError:
    return GlyphEncoderError(
        "This encoder's weights stay in their file, and cannot be overwritten. Load the other "
        "weights from a file of their own, or use ComfyUI's own loader."
    )


class Layer(nn.Module):
    """Its parameters are there for hosts that look for them, as LoRA loaders do."""

    def __init__(self, weight: StoredTensor, bias: StoredTensor | None = None) -> None:
        super().__init__()
        self.stored, self.stored_bias = weight, bias
        self.weight = nn.Parameter(weight.data, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.data, requires_grad=False)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
        refuse_loading(state, prefix)


class Linear(Layer):
    def forward(self, x: Tensor, runner: Runner) -> Tensor:
        """[rows, in] -> [rows, out]"""
        return runner.linear(x, self.stored, self.stored_bias)


class Embedding(Layer):
    scale = 1.0

    def forward(self, ids: Tensor, overlay: Overlay) -> Tensor:
        rows = overlay.look_up(self.stored, ids)
        return rows if self.scale == 1 else rows * self.scale


class RMSNorm(Layer):
    def __init__(self, weight: StoredTensor, epsilon: float) -> None:
        super().__init__(weight)
        self.epsilon = epsilon

    def forward(self, x: Tensor, runner: Runner) -> Tensor:
        return runner.rms_norm(x, self.stored, self.epsilon)


@dataclass(frozen=True)
class Scope:
    """Makes layers of the tensors whose keys start with `prefix`."""

    weights: EncoderWeights
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.weights, f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.weights.tensors

    def linear(self, name: str) -> Linear:
        return Linear(self._weight(name), self.weights.tensors.get(f"{self.prefix}{name}.bias"))

    def embedding(self, name: str) -> Embedding:
        return Embedding(self._weight(name))

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(self._weight(name), self.weights.family.epsilon)

    def _weight(self, name: str) -> StoredTensor:
        return self.weights.tensors[f"{self.prefix}{name}.weight"]


class Model(nn.Module, Generic[SomeWeights]):
    """Its layers have the names of their keys in the file."""

    def __init__(self, weights: SomeWeights) -> None:
        super().__init__()
        self.weights = weights

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """Those that `forward` shows to `Runner.block`. The host's modules show it none."""
        return ()
