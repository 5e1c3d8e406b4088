"""Layers over stored tensors. They never change: the backend of each call does their arithmetic."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from ..kernels import compiled
from ..weights import EncoderWeights, StoredTensor

_NO_BIAS = compiled.Operands([])


class Backend(Protocol):
    """Knows where the weights are and how to multiply them. Activations are always fp32."""

    device: torch.device

    def bring(self, tensor: Tensor) -> Tensor:
        """Activations, from the CPU to `device`."""
        return tensor.to(self.device)

    def multiply(self, weight: StoredTensor, x: Tensor) -> Tensor:
        """[rows, in] -> [rows, out]"""

    def values(self, weight: StoredTensor, device: torch.device) -> Tensor:
        """The whole tensor. It may be the mapped file itself: do not write."""

    def look_up(self, table: StoredTensor, ids: Tensor) -> Tensor:
        """[n] -> [n, width], on the CPU, so that Qwen's 1.09 GB table never moves."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Each [1, heads, n, size], and an additive mask [1, heads or 1, n, keys]."""

    def operands(self, weight: StoredTensor) -> compiled.Operands | None:
        """What the compiled kernels read for a matrix or a vector, if they alone apply it."""
        return None

    def walk(self, blocks: Sequence["Branch"], run: Callable[[int, "Branch"], None]) -> None:
        """Run each block in turn, with its index."""


class Layer(nn.Module):
    """Its parameters are there for hosts that look for them, as LoRA loaders do."""

    def __init__(self, weight: StoredTensor, bias: StoredTensor | None = None) -> None:
        super().__init__()
        self.stored, self.stored_bias = weight, bias
        self.weight = nn.Parameter(weight.data, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias.data, requires_grad=False)

    def operands(self, backend: Backend) -> list[compiled.Operands] | None:
        """None if it has to be called as a module, as when a bypass LoRA replaces its `forward`."""
        is_own = getattr(self.forward, "__func__", None) is type(self).forward
        if not is_own or self._forward_hooks or self._forward_pre_hooks:
            return None
        if (weight := backend.operands(self.stored)) is None:
            return None
        bias = _NO_BIAS if self.stored_bias is None else backend.operands(self.stored_bias)
        return None if bias is None else [weight, bias]


class Linear(Layer):
    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        """[..., in] -> [..., out]"""
        out = backend.multiply(self.stored, x.flatten(0, -2)).reshape(*x.shape[:-1], -1)
        bias = self.stored_bias
        return out if bias is None else compiled.add(out, backend.values(bias, x.device))


def project(layers: Sequence[Linear], x: Tensor, backend: Backend) -> list[Tensor]:
    """What each layer makes of one input. A bypass LoRA needs each to be called as a module."""
    with compiled.sharing(x):
        return [layer(x, backend) for layer in layers]


class Embedding(Layer):
    def forward(self, ids: Tensor, backend: Backend) -> Tensor:
        return backend.look_up(self.stored, ids)


class RMSNorm(Layer):
    def __init__(self, weight: StoredTensor, epsilon: float) -> None:
        super().__init__(weight)
        self.epsilon = epsilon

    def forward(self, x: Tensor, backend: Backend) -> Tensor:
        return compiled.rms_norm(x, backend.values(self.stored, x.device), self.epsilon)


class Branch(nn.Module):
    """Children under the names that they have in the file's keys. Numbered ones can be indexed."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __getitem__(self, number: int) -> Any:
        return list(self.children())[number]

    def operands(self, backend: Backend) -> list[compiled.Operands] | None:
        """Those of all its layers, if each has some."""
        found = []
        for child in self._modules.values():
            if not isinstance(child, (Branch, Layer)) or (some := child.operands(backend)) is None:
                return None
            found += some
        return found

    def graft(self, path: str, layer: Layer) -> None:
        name, _, rest = path.partition(".")
        if name not in self._modules:
            self.add_module(name, Branch() if rest else layer)
        if rest:
            getattr(self, name).graft(rest, layer)


class Model(Branch):
    """The layers that a family's record lists."""

    def __init__(self, weights: EncoderWeights) -> None:
        super().__init__()
        self.weights = weights
        for part in weights.architecture.parts(weights.size["blocks"]):
            weight, bias = (weights.tensors.get(f"{part.name}.{end}") for end in ("weight", "bias"))
            assert weight is not None
            if part.kind == "norm":
                self.graft(part.name, RMSNorm(weight, weights.family.epsilon))
            else:
                kind = Linear if part.kind == "linear" else Embedding
                self.graft(part.name, kind(weight, bias))

    @property
    def blocks(self) -> list[Branch]:
        stack: Any = self.get_submodule(self.weights.architecture.stem)
        return list(stack.children())
