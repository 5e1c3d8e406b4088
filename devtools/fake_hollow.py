"""A hollow card keeps only indices and masks, since shapes depend on them. All else is `meta`."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

KEPT = (torch.bool, torch.int32, torch.int64)
_CPU = torch.device("cpu")


def hollow_call(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Any device that it names is `meta`."""
    if any(each.is_meta for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)):
        if name in ("__getitem__", "__setitem__"):
            return func(_emptied(args[0]), args[1], *tree_map_only(Tensor, _emptied, args[2:]))
        args, kwargs = tree_map_only(Tensor, _emptied, (args, kwargs))
        return func(*args, **kwargs)
    result = func(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta and result.dtype in KEPT:
        args, kwargs = tree_map_only(torch.device, lambda _: _CPU, (args, kwargs))
        return func(*args, **kwargs)
    return tree_map_only(Tensor, lambda it: it if it.dtype in KEPT else it.to("meta"), result)


def _emptied(tensor: Tensor) -> Tensor:
    return tensor.to("meta") if tensor.ndim else tensor


class KnownShapes(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """torch works out a `meta` result slowly, in Python, and every block asks the same again."""

    # For a call's arguments: which of them is its result, or else what to make.
    _results: ClassVar[dict[object, int | tuple[Any, ...]]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        tensors = [each for each in given if isinstance(each, Tensor)]
        is_plain = not types and not any(isinstance(each, list | tuple) for each in given)
        if not (is_plain and tensors and all(each.is_meta for each in tensors)):
            return func(*args, **kwargs)
        key = func, *kwargs, *(_layout(it) if isinstance(it, Tensor) else repr(it) for it in given)
        if isinstance(known := self._results.get(key), int):
            return tensors[known]
        if known is not None:
            return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        result = func(*args, **kwargs)
        if same := [at for at, each in enumerate(tensors) if each is result]:
            self._results[key] = same[0]
        elif type(result) is Tensor and result.is_meta:
            memory = result.untyped_storage()
            if not any(each.untyped_storage() is memory for each in tensors):
                self._results[key] = _layout(result)
        return result


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
