"""Our decoder, with the arguments and the results of ComfyUI's `Llama2_`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....text_encoders.engine.request import Request
from ....text_encoders.errors import WeightFileError
from ....text_encoders.families import Taps
from ....text_encoders.models.decoder import Decoder
from ....text_encoders.models.spans import DeepStack
from ....text_encoders.prompt.limits import MAX_ROWS
from ..encoder import NotUnderstood
from .stack import Compute, Needs, States, check_call


class DecoderForward:
    def __init__(self, config: Any, decoder: Decoder, compute: Compute) -> None:
        self.config, self._decoder, self._compute = config, decoder, compute
        sliding = decoder.rope.sliding
        self._window = min(filter(None, sliding.windows if sliding else ()), default=MAX_ROWS)

    def __call__(
        self,
        stack: Any,
        needs: Needs,
        /,
        x: Tensor | None,
        attention_mask: Tensor | None = None,
        embeds: Tensor | None = None,
        num_tokens: object = None,
        intermediate_output: int | list[int] | str | None = None,
        final_layer_norm_intermediate: bool = True,
        dtype: torch.dtype | None = None,
        position_ids: Tensor | None = None,
        embeds_info: object = None,
        *,
        deepstack_embeds: Sequence[Tensor] | None = None,
        visual_pos_masks: Tensor | None = None,
        **others: object,
    ) -> States:
        rows: Tensor = (
            stack.embed_tokens(x, out_dtype=dtype or torch.float32) if embeds is None else embeds
        )
        check_call("decoder", rows, attention_mask, others)
        positions = self._positions(position_ids, rows.shape[1])
        masks = [None] * len(rows) if attention_mask is None else attention_mask.bool().tolist()
        added = _deepstacks(deepstack_embeds, visual_pos_masks, len(rows))
        shared = needs.common_rows, needs.stays_on_device
        requests = [
            self._request(Request(own, positions, mask, deepstack, None, *shared), needs)
            for own, mask, deepstack in zip(rows.float().cpu(), masks, added, strict=True)
        ]

        def states(taps: Taps) -> Tensor:
            """[batch, taps, rows, width]"""
            results = self._compute(requests, self._checked(taps))
            if len(results) == 1 and len(results[0]) == rows.shape[1]:  # then nothing is copied
                out = results[0].transpose(0, 1)[None]
                return out if needs.stays_on_device else out.to(rows)
            out = results[0].new_zeros(len(rows), len(taps.blocks), *rows.shape[1:])
            for own, mask, result in zip(out, masks, results, strict=True):
                is_whole = mask is None or needs.padding or not any(mask)
                own[:, slice(None) if is_whole else torch.tensor(mask)] = result.transpose(0, 1)
            return out.to(rows)

        whole = Taps((self.config.num_hidden_layers,), normed=True)
        taps = self._taps(intermediate_output, final_layer_norm_intermediate)
        last = states(whole)[:, 0] if needs.last else None
        if taps is None or not needs.intermediate:
            return last, None
        return last, states(taps)[:, 0] if isinstance(intermediate_output, int) else states(taps)

    def _taps(self, wanted: int | list[int] | str | None, is_normed: bool) -> Taps | None:
        """A number means after that block, counted from 0. A list means before each of them."""
        depth = self.config.num_hidden_layers
        if wanted is None:
            return None
        if isinstance(wanted, int):
            end = depth + wanted + 1 if wanted < 0 else wanted + 1
            return Taps((end,), is_normed) if 0 < end <= depth else None
        if wanted != "all" and not isinstance(wanted, list):
            raise NotUnderstood(f"its decoder was asked for the layer {wanted!r}")
        every = range(depth + 1)
        blocks = tuple(each for each in every if isinstance(wanted, str) or each in wanted)
        is_last = blocks[-1] == every[-1]
        if is_normed and self.config.final_norm and (len(blocks) > 1 or is_last):
            raise NotUnderstood("its decoder was asked to normalise several layers")
        return Taps(blocks, is_normed or is_last)

    def _checked(self, taps: Taps) -> Taps:
        taps, depth = replace(taps, normed=taps.normed and self.config.final_norm), taps.blocks[-1]
        weights = self._decoder.weights
        if depth > weights.size["blocks"] or (taps.normed and self._decoder.norm is None):
            lacking = "final norm" if depth <= weights.size["blocks"] else f"block {depth}"
            raise WeightFileError(
                f"{weights.name} is incomplete: it has no {lacking}, which this model reads. "
                "Use the encoder that is published with the model."
            )
        return taps

    def _positions(self, given: Tensor | None, count: int) -> Tensor:
        if given is None:
            return torch.arange(count).expand(3, -1)
        axes = (1, 3) if self.config.rope_dims else (1,)
        if given.shape not in [(each, count) for each in axes] or given.float().frac().any():
            raise NotUnderstood(f"its decoder was given positions of {list(given.shape)}")
        return given.cpu().long().expand(3, -1)

    def _request(self, request: Request, needs: Needs) -> Request:
        mask, rows = request.key_mask, request.rows
        assert isinstance(rows, Tensor)
        if mask is None or all(mask):
            return request
        if len(mask) > self._window:
            raise NotUnderstood("the prompt has padding, and is longer than the sliding window")
        if not any(mask) and rows.eq(rows[0]).all():  # an empty prompt: every row is like the first
            return Request(rows[:1], read=[0] * len(rows))
        if not needs.padding and any(mask):
            return replace(request, read=[row for row, has_key in enumerate(mask) if has_key])
        if not mask[0]:  # ComfyUI's mask lets such rows look at later ones
            raise NotUnderstood("the prompt starts with padding")
        return request


def _deepstacks(
    features: Sequence[Tensor] | None, places: Tensor | None, batch: int
) -> Sequence[DeepStack | None]:
    """ComfyUI lists the features of all sequences' pictures end to end."""
    if not features or places is None:
        return [None] * batch
    places = places.cpu()
    counts = places.sum(dim=1).tolist()
    each = zip(*(torch.split(it.float().cpu(), counts) for it in features), strict=True)
    return [
        DeepStack(own.nonzero()[:, 0], added) if own.any() else None
        for own, added in zip(places, each, strict=True)
    ]
