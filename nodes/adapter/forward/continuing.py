"""Lets ComfyUI's decoders read several tokens on top of a cache, where they would read only one.

Its caches differ from release to release, so they are copied without being understood. `prefill.py`
tries all this on the model before it relies on it.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..encoder import NotUnderstood
from .methods import replacing

_DELTA_RULE = "torch_chunk_gated_delta_rule"

Carried = dict[tuple[int, str], Tensor]  # what each layer of linear attention has left


@contextlib.contextmanager
def continuing(decoder: Any, start: int, carried: Carried) -> Iterator[None]:
    """For one call of the decoder, whose cache holds `start` tokens. It updates `carried`."""
    with contextlib.ExitStack() as stack:
        for number, layer in enumerate(decoder.layers):
            if (mixer := getattr(layer, "linear_attn", None)) is not None:
                convolve = functools.partial(_convolved, mixer.conv1d.forward, carried, number)
                stack.enter_context(replacing(mixer.conv1d, "forward", convolve))
                stack.enter_context(replacing(mixer, "forward", _resuming(mixer, carried, number)))
            elif start:
                hook = functools.partial(_with_mask, start)
                stack.enter_context(
                    layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
                )
        yield


def filled_part(state: Any, capacity: int, rows: int) -> Any:
    """Views, in plain containers, of a cache that holds `rows` of its `capacity` tokens."""
    if isinstance(state, Tensor):
        return state[tuple(slice(rows if each == capacity else None) for each in state.shape)]
    if isinstance(state, list | tuple):
        return type(state)(filled_part(each, capacity, rows) for each in state)
    if not hasattr(state, "__dict__"):
        return state
    fields = ((name, it) for name, it in vars(state).items() if isinstance(it, Tensor | int))
    return {name: filled_part(each, capacity, rows) for name, each in fields}


def refilled(empty: Any, kept: Any, device: torch.device) -> Any:
    """A new cache, with a copy of what `filled_part` gave. Some caches start without tensors."""
    if isinstance(kept, Tensor):
        if not isinstance(empty, Tensor):
            return kept.to(device, copy=True)
        empty[tuple(map(slice, kept.shape))] = kept.to(device)
        return empty
    if isinstance(kept, list | tuple):
        pairs = zip(empty or [None] * len(kept), kept, strict=True)
        return type(kept)(refilled(new, old, device) for new, old in pairs)
    if not isinstance(kept, dict):
        return kept
    vars(empty).update({k: refilled(vars(empty).get(k), it, device) for k, it in kept.items()})
    return empty


def _with_mask(start: int, _: nn.Module, given: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    """ComfyUI's has rows for the cached tokens too, and columns for keys outside the window."""
    x = given[0] if given else named["hidden_states"]
    rows, past, shared = x.shape[1], named.get("past_key_value"), named.get("shared_kv")
    if shared is not None:
        start = shared[0].shape[2] - rows
    elif isinstance(past, tuple):
        start = min(start, past[0].shape[2])
    hidden = x.new_full((rows, start + rows), torch.finfo(x.dtype).min / 4)
    mask = hidden.triu(start + 1)
    if window := named.get("sliding_window"):
        mask += hidden.tril(start - window)
    return given, named | {"attention_mask": mask}


def _convolved(convolve: Any, carried: Carried, number: int, x: Tensor) -> Tensor:
    """[batch, channels, rows], after the last rows of the call before."""
    before = carried.get((number, "inputs"), x[..., :0])
    whole = torch.cat([before.to(x), x], dim=-1)
    out: Tensor = convolve(whole)
    padding = out.shape[-1] - whole.shape[-1]  # as many rows as the kernel looks back
    carried[number, "inputs"] = x[..., x.shape[-1] - padding :].clone()
    return out[..., before.shape[-1] :]


def _resuming(mixer: nn.Module, carried: Carried, number: int) -> Any:
    """Its own forward. ComfyUI's delta rule takes a state to start from, but is never given one."""
    forward = type(mixer).forward
    if "forward" in vars(mixer) or _DELTA_RULE not in forward.__globals__:
        raise NotUnderstood("its linear attention is of an unknown kind")

    def delta_rule(query: Tensor, *given: Any, **named: Any) -> Any:
        if (state := carried.get((number, "state"))) is not None:
            named["initial_state"] = state.to(query.device)
        out, carried[number, "state"] = forward.__globals__[_DELTA_RULE](query, *given, **named)
        return out, carried[number, "state"]

    names = forward.__globals__ | {_DELTA_RULE: delta_rule}
    copy = types.FunctionType(
        forward.__code__, names, None, forward.__defaults__, forward.__closure__
    )
    return types.MethodType(copy, mixer)
