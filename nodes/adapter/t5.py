"""What stands in for ComfyUI's `T5Stack`, inside its own wrappers."""

import torch
from torch import Tensor, nn

from ...text_encoders.engine.t5 import T5Request
from ...text_encoders.families import Taps
from ...text_encoders.models.t5 import T5
from .decoder import Compute, Reading, check_call
from .shared import NotUnderstood


class StandInT5(nn.Module):
    def __init__(self, model: T5, compute: Compute) -> None:
        super().__init__()
        self.block, self.final_layer_norm = model.encoder.block, model.encoder.final_layer_norm
        self.reading, self._depth, self._compute = Reading(), len(model.blocks), compute

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        intermediate_output: object = None,
        final_layer_norm_intermediate: bool = True,
        dtype: torch.dtype | None = None,
        embeds_info: object = None,
        **others: object,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The last hidden state and the intermediate one, or None for one that will not be read."""
        check_call("T5", x, attention_mask, others)
        length, requests = x.shape[1], []
        masks = torch.ones(x.shape[:2]) if attention_mask is None else attention_mask.cpu()
        for rows, mask in zip(x.float().cpu(), masks.bool(), strict=True):
            if not (keyed := int(mask.sum())) or not mask[:keyed].all():
                raise NotUnderstood("the prompt has padding before its end")
            read = length if self.reading.padding else keyed
            requests.append(T5Request(rows[:read], padding=read - keyed))

        def states(blocks: int, is_normed: bool) -> Tensor:
            results = self._compute(requests, Taps((blocks,), is_normed))
            padded = [nn.functional.pad(each, (0, 0, 0, length - len(each))) for each in results]
            return torch.stack(padded).to(x)

        last = states(self._depth, True) if self.reading.last else None
        if intermediate_output is None or not self.reading.intermediate:
            return last, None
        depth = self._depth
        if not (isinstance(intermediate_output, int) and -depth <= intermediate_output < depth):
            raise NotUnderstood(f"its T5 was asked for the layer {intermediate_output!r}")
        return last, states(intermediate_output % depth + 1, final_layer_norm_intermediate)
