"""Whether this ComfyUI's decoder still computes what ours does, tried on a tiny one of each.

A setting or a step that a later release adds would otherwise be left out without a word.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.decoder import DecoderEngine
from ...text_encoders.engine.engine import Call
from ...text_encoders.engine.request import Request
from ...text_encoders.families import Taps
from ...text_encoders.models.decoder import Decoder
from ...text_encoders.models.runner import Overlay, Runner
from ...text_encoders.weights import EncoderWeights, StoredTensor
from .decoder import StandInDecoder
from .shared import NotUnderstood

_WIDTH, _BLOCKS, _ROWS = 16, 3, 6
_TOLERANCE = 2e-3  # rounding gives 1e-6, or 5e-4 if a flag makes attention fp16


def check(original: nn.Module, weights: EncoderWeights) -> None:
    config: Any = copy.copy(original.config)
    # A window is longer than the trial, which would not show it.
    if any(getattr(config, name) for name in dir(config) if "sliding" in name or "window" in name):
        raise NotUnderstood("its decoder has a sliding window")
    tiny = {
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "vocab_size": _ROWS,
        "lm_head": False,
    }
    tiny |= {"num_hidden_layers": _BLOCKS, "num_attention_heads": 4, "num_key_value_heads": 2}
    vars(config).update(tiny)
    size = dict.fromkeys(("width", "feed_forward"), _WIDTH) | {
        "blocks": _BLOCKS,
        "vocabulary": _ROWS,
    }
    size |= {"query_width": 4 * config.head_dim, "key_width": 2 * config.head_dim}
    random = torch.Generator().manual_seed(0)
    shapes = {**weights.architecture.shapes(size), "model.norm.weight": (_WIDTH,)}
    state = {key: torch.randn(s, generator=random) / s[-1] ** 0.25 for key, s in shapes.items()}

    theirs = type(original)(config, device=CPU, dtype=torch.float32, ops=comfy.ops.manual_cast)
    own = {key.removeprefix("model."): value.clone() for key, value in state.items()}
    missing, unexpected = theirs.load_state_dict(own, strict=False, assign=True)
    if strangers := [*missing, *(key for key in unexpected if key != "norm.weight")]:
        raise NotUnderstood(f"its decoder differs from the file in {strangers[0]}")
    tensors = {key: StoredTensor(value, tuple(value.shape)) for key, value in state.items()}
    ours = _stand_in(config, replace(weights, size=size, tensors=tensors, identity=None, stamps=()))
    for arguments in _trials(bool(config.rope_dims), random):
        with torch.no_grad():
            pairs = zip(ours(**arguments), theirs(**copy.deepcopy(arguments)), strict=True)
        for found, expected in pairs:
            if (
                found.shape != expected.shape
                or not (found - expected).norm() < _TOLERANCE * found.norm()
            ):
                raise NotUnderstood("its decoder computes something else in this ComfyUI")


def _stand_in(config: Any, weights: EncoderWeights) -> StandInDecoder:
    """In plain torch, so that nothing has to be compiled or sent to a GPU."""
    engine = DecoderEngine(Decoder(weights), "exact", None, Path())

    def compute(requests: Sequence[Request], taps: Taps) -> list[Tensor]:
        results = engine.run(requests, Call(taps, Overlay(), None), Runner())
        return [each.answer(result) for each, result in zip(requests, results, strict=True)]

    return StandInDecoder(config, engine.model, Overlay, compute)


def _trials(has_axes: bool, random: torch.Generator) -> Iterator[dict[str, Any]]:
    yield {"x": torch.arange(_ROWS)[None], "dtype": torch.float32, "intermediate_output": -2}
    mask = torch.tensor([[1, 1, 1, 0, 1, 0]])
    yield {
        "x": None,
        "embeds": torch.randn(1, _ROWS, _WIDTH, generator=random),
        "attention_mask": mask,
        "position_ids": torch.randint(1000, (3 if has_axes else 1, _ROWS), generator=random),
        "intermediate_output": [0, 2, _BLOCKS],
        "final_layer_norm_intermediate": False,
        "deepstack_embeds": list(torch.randn(2, 4, _WIDTH, generator=random)),
        "visual_pos_masks": mask.bool(),
    }
