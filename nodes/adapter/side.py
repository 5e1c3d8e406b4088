"""The weights that are not ours, such as a CLIP-L or LTX's projection. ComfyUI manages those."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import comfy.model_patcher
import torch
from torch import Tensor, nn

from ...text_encoders.buffers import CPU
from .shared import NotUnderstood

State = Mapping[str, Tensor]

_UNREAD = ("text_projection.weight",)  # which CLIP files leave out where no model reads it


class Unfilled(NotUnderstood):
    """Most likely the other file is not the one that this type needs."""


def fill(model: Any, states: Sequence[State], device: torch.device) -> None:
    """Give a model that was built without values those of the states that have any."""
    dtypes = {key: each.dtype for key, each in model.named_parameters()}
    for module in model.modules():
        module.can_assign_sd = True
    for state in states:
        if not all(each.is_meta for each in state.values() if each.is_floating_point()):
            _, unexpected = model.load_sd(dict(state))
            for key in unexpected:
                layer, _, name = key.rpartition(".")
                if name in ("comfy_quant", "weight_scale") and f"{layer}.weight" not in unexpected:
                    raise NotUnderstood(f"another of its parts is quantised, at {layer}")
    if not comfy.model_patcher.CoreModelPatcher(nn.Module(), device, CPU).is_dynamic():
        for key, each in model.named_parameters():  # ComfyUI then copies, and lets go of the file
            each.data = each.data.to(dtypes.get(key, each.dtype), copy=True)


def patcher_of(model: nn.Module, ours: Sequence[nn.Module], device: torch.device) -> Any:
    """A stock patcher over all other modules, under the same names, if they have weights."""
    holder = nn.Module()
    for path, module in _others(model, ours):
        *parents, name = path.split(".")
        parent = holder
        for each in parents:
            if not hasattr(parent, each):
                parent.add_module(each, nn.Module())
            parent = getattr(parent, each)
        parent.add_module(name, module)
    for key, tensor in (*holder.named_parameters(), *holder.named_buffers()):
        if tensor.is_meta and key.endswith(_UNREAD):
            layer = holder.get_submodule(key.removesuffix(".weight"))
            layer.weight = nn.Parameter(torch.zeros_like(tensor, device=CPU), requires_grad=False)
        elif tensor.is_meta:
            raise Unfilled(f"no file has the model's weight {key}")
    if not holder.state_dict():
        return None
    patcher = comfy.model_patcher.CoreModelPatcher(holder, device, CPU)
    patcher.set_model_compute_dtype(torch.float32)
    return patcher


def _others(module: nn.Module, ours: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The largest parts of a model in which nothing is ours."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta:
            raise NotUnderstood(f"it has a weight of its own beside the encoder, {name}")
    for name, child in module.named_children():
        if not any(each in ours for each in child.modules()):
            yield name, child
        elif child not in ours:
            yield from ((f"{name}.{path}", each) for path, each in _others(child, ours))
