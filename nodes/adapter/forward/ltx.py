"""LTX pads Gemma to 1,024 tokens on the left, and then drops those rows. We never make them."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .methods import method_of, take_over


def skip_padding(model: Any) -> None:
    """For ComfyUI's `LTXAVTEModel`.

    Rotary attention sees only how far apart two rows are, so the others may then count from 0.
    """
    [name] = (name for name, each in model.named_children() if hasattr(each, "special_tokens"))
    if torch.equal(_tried(model, name, padding=0), _tried(model, name, padding=2)):
        pad = getattr(model, name).special_tokens["pad"]
        encode = method_of(model, "encode_token_weights")
        take_over(model, "encode_token_weights", functools.partial(_unpadded, encode, pad))


def _unpadded(
    encode: Callable[..., Any], pad: int, model: Any, pairs: Any, *given: Any, **named: Any
) -> Any:
    def trimmed(sections: Any) -> Any:
        if len(sections) != 1 or any(weight != 1 for _, weight, *_ in sections[0]):
            return sections
        tokens = (token for token, *_ in sections[0][:-1])
        skipped = len([*itertools.takewhile(lambda t: isinstance(t, int) and t == pad, tokens)])
        return [sections[0][skipped:]]

    pairs = {key: trimmed(it) if isinstance(it, list) else it for key, it in pairs.items()}
    return encode(model, pairs, *given, **named)


def _tried(model: Any, name: str, padding: int) -> Any:
    """What the model makes of three rows after some padding, with none of its layers."""
    rows = nn.functional.pad(torch.arange(24.0).view(1, 2, 3, 4), (0, 0, padding, 0), value=99)
    mask = nn.functional.pad(torch.ones(1, 3, dtype=torch.long), (padding, 0))
    shell = copy.copy(model)
    shell._modules = {each: nn.Identity() for each in model._modules}
    getattr(shell, name).encode_token_weights = lambda _: (rows, None, {"attention_mask": mask})
    shell.compat_mode, shell.execution_device = False, rows.device
    return type(model).encode_token_weights(shell, defaultdict(list))[0]
