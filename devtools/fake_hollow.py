"""A hollow card keeps only indices and masks, since shapes depend on them. All else is `meta`."""

from typing import Any

import torch
from torch import Tensor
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
