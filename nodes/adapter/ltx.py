"""LTX pads Gemma to 1,024 tokens on the left, and then drops those rows. We never make them."""

import copy
import functools
import itertools
import weakref
from typing import Any

import torch
from torch import nn

from .shared import NotUnderstood


def skip_padding(model: Any, name: str) -> None:
    """For ComfyUI's `LTXAVTEModel`, of which the child `name` wraps our decoder."""
    if not torch.equal(_tried(model, name, padding=0), _tried(model, name, padding=2)):
        raise NotUnderstood("LTX reads its padding in this ComfyUI")
    # A cycle would keep the files mapped.
    model.encode_token_weights = functools.partial(_unpadded, weakref.ref(model), name)


def _unpadded(weak: Any, name: str, pairs: Any, *given: Any, **named: Any) -> Any:
    model = weak()
    wrapper, sections = getattr(model, name), pairs[name]
    pad, decoder = wrapper.special_tokens["pad"], wrapper.transformer.model
    if len(sections) == 1 and all(weight == 1 for _, weight, *_ in sections[0]):
        tokens = (token for token, *_ in sections[0][:-1])
        skipped = len([*itertools.takewhile(lambda t: isinstance(t, int) and t == pad, tokens)])
        pairs, decoder.first_position = {**pairs, name: [sections[0][skipped:]]}, skipped
    try:
        return type(model).encode_token_weights(model, pairs, *given, **named)
    finally:
        decoder.first_position = 0


def _tried(model: Any, name: str, padding: int) -> Any:
    """What the model makes of three rows after some padding, with none of its layers."""
    rows = nn.functional.pad(torch.arange(24.0).view(1, 2, 3, 4), (0, 0, padding, 0), value=99)
    mask = nn.functional.pad(torch.ones(1, 3, dtype=torch.long), (padding, 0))
    shell = copy.copy(model)
    shell._modules = {each: nn.Identity() for each in model._modules}
    getattr(shell, name).encode_token_weights = lambda _: (rows, None, {"attention_mask": mask})
    shell.compat_mode, shell.execution_device = False, rows.device
    return shell.encode_token_weights({name: []})[0]
