"""LTX pads Gemma to 1,024 tokens on the left, and then drops those rows. We never make them.

It also takes all 49 layers to the CPU, and back for its projection. We leave them on the GPU.
"""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import comfy.model_management as management
import comfy.sd1_clip
import torch
from torch import nn

from .methods import is_taken_over, method_of, replacing, take_over
from .stack import STAYS_ON_DEVICE

_METHOD = "encode_token_weights"


def skip_padding(model: Any) -> None:
    """For ComfyUI's `LTXAVTEModel`.

    Rotary attention sees only how far apart two rows are, so the others may then count from 0.
    """
    [name] = (name for name, each in model.named_children() if hasattr(each, "special_tokens"))
    if torch.equal(_tried(model, name, padding=0), _tried(model, name, padding=2)):
        pad = getattr(model, name).special_tokens["pad"]
        encode = method_of(model, _METHOD)
        take_over(model, _METHOD, functools.partial(_unpadded, encode, name, pad))


def _unpadded(
    encode: Callable[..., Any],
    name: str,
    pad: int,
    model: Any,
    pairs: Any,
    *given: Any,
    **named: Any,
) -> Any:
    def trimmed(sections: Any) -> Any:
        if not _is_plain(sections):
            return sections
        tokens = (token for token, *_ in sections[0][:-1])
        skipped = len([*itertools.takewhile(lambda t: isinstance(t, int) and t == pad, tokens)])
        return [sections[0][skipped:]]

    pairs = {key: trimmed(it) if isinstance(it, list) else it for key, it in pairs.items()}
    wrapper = getattr(model, name)
    if not (_is_plain(pairs.get(name, ())) and _only_applies_weights(wrapper)):
        return encode(model, pairs, *given, **named)
    with (
        replacing(model, "execution_device", model.execution_device),
        replacing(wrapper, _METHOD, functools.partial(_where_computed, model, wrapper)),
    ):
        rows, *others = encode(model, pairs, *given, **named)
    return rows.to(management.intermediate_device()), *others


def _is_plain(sections: Any) -> bool:
    return len(sections) == 1 and all(weight == 1 for _, weight, *_ in sections[0])


def _only_applies_weights(wrapper: Any) -> bool:
    """Whether its method is the one that all of ComfyUI's wrappers inherit."""
    if _METHOD in vars(wrapper) and not is_taken_over(wrapper, _METHOD):
        return False
    return getattr(getattr(type(wrapper), _METHOD), "__globals__", None) is vars(comfy.sd1_clip)


def _where_computed(model: Any, wrapper: Any, sections: Any) -> Any:
    with replacing(wrapper, STAYS_ON_DEVICE, True):
        states, *others = wrapper.encode([[token for token, *_ in sections[0]]])
    model.execution_device = states.device
    return states, *others


def _tried(model: Any, name: str, padding: int) -> Any:
    """What the model makes of three rows after some padding, with none of its layers."""
    rows = nn.functional.pad(torch.arange(24.0).view(1, 2, 3, 4), (0, 0, padding, 0), value=99)
    mask = nn.functional.pad(torch.ones(1, 3, dtype=torch.long), (padding, 0))
    shell = copy.copy(model)
    shell._modules = {each: nn.Identity() for each in model._modules}
    getattr(shell, name).encode_token_weights = lambda _: (rows, None, {"attention_mask": mask})
    shell.compat_mode, shell.execution_device = False, rows.device
    return type(model).encode_token_weights(shell, defaultdict(list))[0]
