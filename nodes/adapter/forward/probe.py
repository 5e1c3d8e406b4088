"""Whether this ComfyUI's models still compute what ours do, tried on a tiny one of each.

A setting or a step that a later release adds would otherwise be left out without a word.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ....text_encoders.architectures import Size
from ....text_encoders.buffers import CPU
from ....text_encoders.engine.decoder import DecoderEngine
from ....text_encoders.engine.engine import Call, Engine
from ....text_encoders.engine.t5 import T5Engine
from ....text_encoders.families import Rope, Sliding, Taps
from ....text_encoders.models.decoder import Decoder
from ....text_encoders.models.runner import Overlay, Runner
from ....text_encoders.models.t5 import T5
from ....text_encoders.weights import EncoderWeights, StoredTensor
from ....text_encoders.weights.loading import marked
from ..encoder import NotUnderstood
from .decoder import DecoderForward
from .stack import Compute, Needs, States
from .t5 import T5Forward

_WIDTH, _BLOCKS, _ROWS = 16, 3, 6
_T5_ROWS = 140  # beyond its farthest bucket
_TOLERANCE = 2e-3  # rounding gives 1e-6, or 5e-4 if a flag makes attention fp16


def configured(weights: EncoderWeights, config: Any) -> EncoderWeights:
    """With the settings that ComfyUI runs this decoder with."""
    sections = tuple(config.rope_dims or (config.head_dim // 2,))
    is_interleaved = getattr(config, "interleaved_mrope", False)
    rope = Rope(config.head_dim, config.rope_theta, sections, is_interleaved)
    if windows := getattr(config, "sliding_attention", None):
        (base, own_base), (scale, _) = config.rope_theta, config.rope_scale
        sliding = Sliding(tuple(map(int, windows)), own_base)
        rope = replace(rope, base=base, scale=scale, sliding=sliding)
    return replace(weights, family=replace(weights.family, rope=rope, epsilon=config.rms_norm_eps))


def check_decoder(original: nn.Module, weights: EncoderWeights) -> None:
    config: Any = copy.copy(original.config)
    # A window is longer than the trial, which would not show one that it has not shortened.
    names = (name for name in dir(config) if "sliding" in name or "window" in name)
    if any(getattr(config, name) for name in names if name != "sliding_attention"):
        raise NotUnderstood("its decoder has a sliding window of a new kind")
    windows = [each and _ROWS // 2 for each in getattr(config, "sliding_attention", None) or ()]
    blocks = max(_BLOCKS, len(windows))
    vars(config).update(
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        vocab_size=_ROWS,
        lm_head=False,
        num_hidden_layers=blocks,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_attention=windows or None,
    )
    random, head = torch.Generator().manual_seed(0), config.head_dim
    size = {"blocks": blocks, "query_width": 4 * head, "key_width": 2 * head, "head_size": head}
    tiny = _tiny(configured(weights, config), size, random)
    with _as_expected("decoder"):
        theirs = type(original)(config, device=CPU, dtype=torch.float32, ops=comfy.ops.manual_cast)
    own = {key.removeprefix("model."): each.data.clone() for key, each in tiny.tensors.items()}
    with _as_expected("decoder"):
        missing, unexpected = theirs.load_state_dict(own, strict=False, assign=True)
    if strangers := [*missing, *(key for key in unexpected if key != "norm.weight")]:
        raise NotUnderstood(f"its decoder differs from the file in {strangers[0]}")
    engine = DecoderEngine(Decoder(tiny), "exact", Path())
    ours = DecoderForward(config, engine.model, _plainly(engine))
    _compare("decoder", ours, theirs, _trials(bool(config.rope_dims), bool(windows), random))


def check_t5(original: Any, weights: EncoderWeights) -> None:
    stack = copy.copy(original)  # it keeps no settings from which to make another
    layers = {
        name for name, each in stack.named_modules(prefix="encoder") if hasattr(each, "weight")
    }
    own = {key.removesuffix(".weight") for key in weights.tensors if key.startswith("encoder.")}
    if strangers := layers ^ own:
        raise NotUnderstood(f"its T5 differs from the file in {min(strangers)}")
    stack._modules = copy.deepcopy(stack._modules | {"block": stack.block[:_BLOCKS]})
    random, heads = torch.Generator().manual_seed(0), weights.size["heads"]
    size = {"blocks": len(stack.block), "heads": heads, "attention_width": 2 * heads}
    tiny = _tiny(weights, size, random)
    for key, each in tiny.tensors.items():
        if key.startswith("encoder."):
            layer = stack.get_submodule(key.removeprefix("encoder.").removesuffix(".weight"))
            layer.weight = nn.Parameter(each.data.clone(), requires_grad=False)
    engine = T5Engine(T5(tiny), "exact", Path())
    trial = {
        "x": torch.randn(1, _T5_ROWS, _WIDTH, generator=random) / 100,  # so that epsilon shows
        "attention_mask": (torch.arange(_T5_ROWS) < _T5_ROWS - 2).long()[None],
        "intermediate_output": -2,
    }
    _compare("T5", T5Forward(engine.model, _plainly(engine)), stack, [trial])


def _tiny(weights: EncoderWeights, size: Size, random: torch.Generator) -> EncoderWeights:
    size = {"width": _WIDTH, "feed_forward": _WIDTH, "vocabulary": _ROWS, **size}
    # A file may lack the final norm, which the trial reads.
    norm = replace(weights.architecture.block[0], name="model.norm")
    architecture = replace(weights.architecture, after=weights.architecture.after or (norm,))
    tensors = {
        key: StoredTensor(torch.randn(shape, generator=random) / shape[-1] ** 0.25, shape)
        for key, shape in architecture.shapes(size).items()
    }
    tensors = marked(tensors, architecture, size)
    return replace(weights, size=size, tensors=tensors, identity=None, stamps=())


def _plainly(engine: Engine[Any]) -> Compute:
    """In plain torch, so that nothing has to be compiled or sent to a GPU."""

    def compute(requests: Sequence[Any], taps: Taps) -> list[Tensor]:
        return engine.run(requests, Call(taps, Overlay(), None), Runner())

    return compute


@contextlib.contextmanager
def _as_expected(kind: str) -> Iterator[None]:
    """Surrounds ComfyUI's code alone, which may have other arguments or shapes by now."""
    try:
        yield
    except (TypeError, AttributeError, RuntimeError) as error:
        raise NotUnderstood(f"its {kind} is built in another way in this ComfyUI") from error


def _compare(
    kind: str, ours: Callable[..., States], theirs: nn.Module, trials: Iterable[Any]
) -> None:
    for arguments in trials:
        with torch.no_grad():
            with _as_expected(kind):
                results = theirs(**copy.deepcopy(arguments))
            pairs = zip(ours(theirs, Needs(), **arguments), results, strict=False)
        for found, expected in pairs:
            if (
                len(results) != 2
                or found is None
                or found.shape != expected.shape
                or not (found - expected).norm() < _TOLERANCE * found.norm()
            ):
                raise NotUnderstood(f"its {kind} computes something else in this ComfyUI")


def _trials(has_axes: bool, has_window: bool, random: torch.Generator) -> Iterator[dict[str, Any]]:
    yield {"x": torch.arange(_ROWS)[None], "dtype": torch.float32, "intermediate_output": -2}
    mask = torch.tensor([[1, 1, 1, 0, 1, 0]])
    yield {
        "x": None,
        "embeds": torch.randn(1, _ROWS, _WIDTH, generator=random),
        "attention_mask": None if has_window else mask,
        "position_ids": torch.randint(1000, (3 if has_axes else 1, _ROWS), generator=random),
        "intermediate_output": [0, 2, _BLOCKS],
        "final_layer_norm_intermediate": False,
        "deepstack_embeds": list(torch.randn(2, 4, _WIDTH, generator=random)),
        "visual_pos_masks": mask.bool(),
    }
