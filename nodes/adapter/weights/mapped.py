"""The tensor that ComfyUI's modules hold in place of each of their weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ....text_encoders.buffers import CPU
from ....text_encoders.files.identity import Stamp, unchanged
from ....text_encoders.models.layers import read_only
from ....text_encoders.weights import StoredTensor
from .formats import dequantize

_NEED_NO_VALUES = {"__get__", "__hash__", "__len__", "size", "dim", "numel", "element_size"}
_NEED_NO_VALUES |= {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "stride"}
_VIEWS = (Tensor.T, Tensor.mT)
_WRITING = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Reader:
    """Gives weights their values. This one reads the file as it is, on the CPU."""

    def __init__(self, stamps: Sequence[Stamp] = ()) -> None:
        self._stamps = stamps

    @property
    def device(self) -> torch.device:
        return CPU

    def values(self, weight: "MappedWeight") -> Tensor:
        assert weight.stored is not None
        with unchanged(self._stamps):
            return dequantize(weight.stored)

    def look_up(self, table: "MappedWeight", ids: Tensor) -> Tensor:
        return self.values(table)[ids.cpu()].to(ids.device)

    def linear(self, x: Tensor, weight: "MappedWeight", bias: Tensor | None) -> Tensor:
        return functional.linear(x, self.values(weight).to(x), bias if bias is None else bias.to(x))


class MappedWeight(Tensor):
    """It has a shape and a type, but no memory: its values stay in their file.

    A matmul goes to the reader with the weight as it is stored, so `logits` never widens a table of
    tokens. Any other use gets the values, with LoRAs, on the device where the model is running.
    """

    key: str  # in the model's state dict
    reader: Reader
    rows: slice  # those of the stored matrix that it stands for
    _read: Callable[[], StoredTensor | None]

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        read: Callable[[], StoredTensor | None],
        reader: Reader,
        key: str = "",
        rows: slice = slice(None),
    ) -> "MappedWeight":
        self: MappedWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=CPU)
        vars(self).update(key=key, reader=reader, rows=rows, _read=read, _is_param=True)
        return self

    @classmethod
    def of(cls, stored: StoredTensor, reader: Reader) -> "MappedWeight":
        return cls(stored.shape, value_type(stored.data.dtype), lambda: stored, reader)

    @property
    def stored(self) -> StoredTensor | None:
        """None if no file has this weight."""
        return self._read()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.reader.device

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        """`Module.to` sets it. Each call places the weights itself."""

    def detach(self) -> Tensor:
        return self

    def requires_grad_(self, mode: bool = True) -> Tensor:
        return self

    def __deepcopy__(self, _: object) -> Tensor:
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MappedWeight({self.key}, {list(self.shape)})"

    def _values(self) -> Tensor:
        values = self.reader.values(self)
        return (values if self.rows == slice(None) else values[self.rows]).to(self.dtype)

    def _like(self, shape: Sequence[int], dtype: torch.dtype, rows: slice) -> "MappedWeight":
        return MappedWeight(shape, dtype, self._read, self.reader, self.key, rows)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs, first = getattr(func, "__name__", ""), kwargs or {}, next(iter(args), None)
        if name == "_has_compatible_shallow_copy_type":  # so that `Module.to` only sets `data`
            return True
        if name == "__set__" or (
            name in _NEED_NO_VALUES and getattr(func, "__self__", None) not in _VIEWS
        ):
            with torch._C.DisableTorchFunction():
                return None if name == "__set__" else func(*args, **kwargs)
        if func is functional.linear and isinstance(weight := args[1], cls):
            return weight._multiplied(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if isinstance(first, cls):
            if name in _WRITING or (name.endswith("_") and not name.endswith("__")):
                raise read_only()
            if (
                first.ndim == 2
                and (same := first._still_unread(name, args[1:], kwargs)) is not None
            ):
                return same
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _multiplied(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.rows == slice(None):
            return self.reader.linear(x, self, bias)
        out = self.reader.linear(x, self, None)[..., self.rows]
        return out if bias is None else out + bias

    def _still_unread(self, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A matrix after a cast or a slice, which ComfyUI makes before it multiplies."""
        if name == "to" and not kwargs.get("copy"):
            given = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*args, **given)
            if device in (None, self.device):
                return self._like(self.shape, dtype or self.dtype, self.rows)
        elif name == "__getitem__" and isinstance(args[0], slice) and self.rows == slice(None):
            count = len(range(len(self))[args[0]])
            return self._like((count, self.shape[1]), self.dtype, args[0])
        return None


def value_type(stored: torch.dtype) -> torch.dtype:
    """Nothing computes in a type of one byte."""
    return torch.float32 if stored.itemsize == 1 else stored
