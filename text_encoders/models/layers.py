"""Layers over stored tensors. They compute wherever their input is, and never alter a weight."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import buffers
from ..kernels import compiled, portable
from ..kernels.hardware import CPU, product_dtype
from ..kernels.int8 import Int8Matrix
from ..kernels.tiled import TiledMatrix
from ..weights import StoredTensor

# Copies on a GPU by the address of their source, so that two models on one file share them. A
# layer that holds a copy also holds the source, so an address cannot be reused while it is listed.
_copies: weakref.WeakValueDictionary[tuple[int, torch.device], nn.Parameter]
_copies = weakref.WeakValueDictionary()


class StoredLayer(nn.Module):
    """`weight` is the mapped tensor itself, or a copy on a GPU while the layer is held there."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, stored: StoredTensor, bias: StoredTensor | None = None) -> None:
        nn.Module.__init__(self)  # not super(): a host's base classes would allocate weights
        self.stored = stored
        self.mapped = {"weight": nn.Parameter(stored.data, requires_grad=False)}
        if bias is not None:
            self.mapped["bias"] = nn.Parameter(bias.data, requires_grad=False)
        self.register_parameter("bias", None)
        self.release()

    @property
    def size(self) -> int:
        return self.stored.data.nbytes

    @property
    def held(self) -> bool:
        return self.weight is not self.mapped["weight"]

    def has_copy_on(self, device: torch.device) -> bool:
        return self._copy_key("weight", device) in _copies

    def hold(self, device: torch.device) -> None:
        for name, mapped in self.mapped.items():
            copy = _copies.get(self._copy_key(name, device))
            if copy is None:
                copy = nn.Parameter(mapped.to(device), requires_grad=False)
                _copies[self._copy_key(name, device)] = copy
            setattr(self, name, copy)

    def release(self) -> None:
        """Drop the copies. Nothing is copied back, since the mapped file still has it all."""
        for name, mapped in self.mapped.items():
            setattr(self, name, mapped)

    def value(self, name: str, device: torch.device) -> Tensor:
        """The whole of `weight` or `bias` as fp32. It may be the mapped tensor: do not write."""
        data = (self.mapped[name] if device == CPU else getattr(self, name)).to(device)
        return self._expand(data) if name == "weight" else data.float()

    def _copy_key(self, name: str, device: torch.device) -> tuple[int, torch.device]:
        source = self.stored.data if name == "weight" else self.mapped[name]
        return source.data_ptr(), device

    def _expand(self, data: Tensor) -> Tensor:
        values = portable.expand(data, self.stored, torch.float32)
        return values if self.stored.scale is None else values * self.stored.scale


class Linear(StoredLayer):
    def __init__(self, stored: StoredTensor, bias: StoredTensor | None, precision: str) -> None:
        StoredLayer.__init__(self, stored, bias)
        self.out_features, self.in_features = stored.shape
        self.precision = precision
        self.cpu_matrix: TiledMatrix | Int8Matrix
        self.cpu_matrix = TiledMatrix(stored, product_dtype(precision, CPU))

    def forward(self, x: Tensor) -> Tensor:
        """fp32 [..., in] -> fp32 [..., out]"""
        out = self.multiply(x.flatten(0, -2)).reshape(*x.shape[:-1], -1)
        return out if self.bias is None else out.add_(self.value("bias", x.device))

    def multiply(self, x: Tensor) -> Tensor:
        return self.cpu_matrix.multiply(x) if x.device == CPU else self.multiply_on_gpu(x)

    def multiply_on_gpu(self, x: Tensor) -> Tensor:
        dtype = product_dtype(self.precision, x.device)
        return portable.multiply(x, self.weight.to(x.device), self.stored, dtype)

    def narrow(self, dtype: torch.dtype) -> None:
        """Round unquantised weights into memory as `dtype`, if that is smaller."""
        data = self.stored.data
        if data.is_floating_point() and dtype.itemsize < data.itemsize:
            self.stored = dataclasses.replace(self.stored, data=data.to(dtype))
            self.mapped["weight"] = nn.Parameter(self.stored.data, requires_grad=False)
            self.cpu_matrix = TiledMatrix(self.stored, product_dtype(self.precision, CPU))
            self.release()


class Embedding(StoredLayer):
    def forward(self, ids: Tensor) -> Tensor:
        """[n] -> fp32 [n, width], on the CPU, so that Qwen's 1.09 GB table never moves."""
        table = self.stored.data
        return self._expand(table.view(torch.uint8).index_select(0, ids).view(table.dtype))


class RMSNorm(StoredLayer):
    epsilon = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        out = torch.mul(x, x, out=buffers.like(x))
        scale = torch.rsqrt(out.mean(dim=-1, keepdim=True) + self.epsilon)
        return torch.mul(x, scale, out=out).mul_(self.value("weight", x.device))


# queries, keys, values [1, heads, n, size] and an additive mask [1, heads or 1, n, keys]
Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Operations:
    """The kinds of layer that models are built from."""

    linear: Callable[[StoredTensor, StoredTensor | None, str], Linear] = Linear
    embedding: Callable[[StoredTensor], Embedding] = Embedding
    norm: Callable[[StoredTensor], RMSNorm] = RMSNorm
    attention: Attention = compiled.attend


@dataclass(frozen=True)
class Parts:
    """Builds layers from the tensors whose keys begin with `prefix`."""

    tensors: Mapping[str, StoredTensor]
    operations: Operations
    precision: str
    epsilon: float = 1e-6
    prefix: str = ""

    def under(self, name: str) -> "Parts":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def count(self, name: str) -> int:
        """How many numbered children `name` has."""
        start = f"{self.prefix}{name}."
        return len(
            {key[len(start) :].split(".")[0] for key in self.tensors if key.startswith(start)}
        )

    def linear(self, name: str) -> Linear:
        bias = self.tensors.get(f"{self.prefix}{name}.bias")
        return self.operations.linear(self._weight(name), bias, self.precision)

    def embedding(self, name: str) -> Embedding:
        return self.operations.embedding(self._weight(name))

    def norm(self, name: str) -> RMSNorm:
        norm = self.operations.norm(self._weight(name))
        norm.epsilon = self.epsilon
        return norm

    def _weight(self, name: str) -> StoredTensor:
        return self.tensors[f"{self.prefix}{name}.weight"]
