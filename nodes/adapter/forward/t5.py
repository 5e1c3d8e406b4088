"""Our T5, with the arguments and the results of ComfyUI's `T5Stack`."""

import torch
from torch import Tensor, nn

from ....text_encoders.engine.t5 import T5Request
from ....text_encoders.families import Taps
from ....text_encoders.models.t5 import T5
from ..encoder import NotUnderstood
from .stack import Compute, Needs, States, check_call


class T5Forward:
    def __init__(self, model: T5, compute: Compute) -> None:
        self._depth, self._compute = len(model.blocks), compute

    def __call__(
        self,
        stack: nn.Module,
        needs: Needs,
        /,
        x: Tensor,
        attention_mask: Tensor | None = None,
        intermediate_output: object = None,
        final_layer_norm_intermediate: bool = True,
        dtype: torch.dtype | None = None,
        embeds_info: object = None,
        **others: object,
    ) -> States:
        check_call("T5", x, attention_mask, others)
        length, requests = x.shape[1], []
        masks = torch.ones(x.shape[:2]) if attention_mask is None else attention_mask.cpu()
        for rows, mask in zip(x.float().cpu(), masks.bool(), strict=True):
            if not (keyed := int(mask.sum())) or not mask[:keyed].all():
                raise NotUnderstood("the prompt has padding before its end")
            read = length if needs.padding else keyed
            requests.append(T5Request(rows[:read], padding=read - keyed))

        def states(blocks: int, is_normed: bool) -> Tensor:
            results = self._compute(requests, Taps((blocks,), is_normed))
            padded = [nn.functional.pad(each, (0, 0, 0, length - len(each))) for each in results]
            return torch.stack(padded).to(x)

        last = states(self._depth, True) if needs.last else None
        if intermediate_output is None or not needs.intermediate:
            return last, None
        depth = self._depth
        if not (isinstance(intermediate_output, int) and -depth <= intermediate_output < depth):
            raise NotUnderstood(f"its T5 was asked for the layer {intermediate_output!r}")
        return last, states(intermediate_output % depth + 1, final_layer_norm_intermediate)
