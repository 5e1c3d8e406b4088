"""What each precision costs on trained weights, whose outliers random stand-ins lack.

Qwen's and Glyph-ByT5's own are too large for a test, so small models of the same architectures
go through our blocks.
"""

import copy
import functools
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..text_encoders.engine.decoder import DecoderEngine
from ..text_encoders.engine.host import Host
from ..text_encoders.engine.request import Request
from ..text_encoders.engine.t5 import T5Engine, T5Request
from ..text_encoders.families import GLYPH_BYT5, QWEN25_VL, Family, Rope, Taps
from ..text_encoders.models.decoder import Decoder
from ..text_encoders.models.t5 import T5
from ..text_encoders.options import PRECISIONS, Options
from ..text_encoders.weights import EncoderWeights, StoredTensor
from ..text_encoders.weights.sizes import measure
from .oracles import hidden_states, relative_error

LIKE_QWEN = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIKE_BYT5 = "google/flan-t5-small"
PROMPTS = (
    'A hand-painted shop sign reading "Fresh Bread Daily" above a green door, soft morning light',
    "An old fisherman mends a net on a stone pier while gulls circle overhead, 35 mm photograph",
    'Minimalist concert poster, black on yellow, with the title "NIGHT TRAIN" and "Doors 7:30"',
    "A red fox asleep in deep snow between birch trees, watercolour with loose blue shadows",
    "Isometric cutaway of a small space station with a greenhouse, a kitchen and two astronauts",
    'A chalkboard outside a cafe lists "Soup of the day: tomato" in neat white handwriting',
)
_LAYER = -3


def qwen_errors(gpu: torch.device | None = None) -> dict[str, float]:
    """Relative L2 against fp32 `transformers`, of our precisions and of two yardsticks.

    On a GPU, of `balanced` alone.
    """
    reference, sequences = _load(LIKE_QWEN, transformers.AutoModel)
    state = {f"model.{key}": value for key, value in reference.state_dict().items()}
    settings = reference.config
    rope = Rope(settings.head_dim, settings.rope_parameters["rope_theta"], (settings.head_dim,))
    weights = _weights(replace(QWEN25_VL, rope=rope, epsilon=settings.rms_norm_eps), state)
    model, taps = Decoder(weights), Taps((settings.num_hidden_layers + 1 + _LAYER,))

    found, requests = {}, [Request(ids) for ids in sequences]
    for precision in ("balanced",) if gpu else PRECISIONS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            engine = DecoderEngine(model, precision, Path(folder))
            found[precision] = [
                each.rows[:, 0] for each in engine.encode(requests, taps, _host(gpu))
            ]
    yardsticks = ("fp32",) if gpu else ("fp32", "all bf16", "fp8 file")
    found |= {name: _qwen_in_transformers(name) for name in yardsticks}

    # A sequence's first row is hundreds of times as long as the others and would hide their
    # error. It is always cropped.
    cropped = {name: torch.cat([each[1:] for each in rows]) for name, rows in found.items()}
    expected = cropped.pop("fp32")
    return {name: relative_error(rows, expected) for name, rows in cropped.items()}


def byt5_errors() -> dict[str, float]:
    reference, sequences = _load(LIKE_BYT5, transformers.T5EncoderModel)
    expected = torch.cat([hidden_states(reference, ids)[0] for ids in sequences])
    narrow = _as_bf16(reference)
    weights = _weights(GLYPH_BYT5, reference.state_dict())
    engine, whole = (
        T5Engine(T5(weights), "exact", Path()),
        Taps((weights.size["blocks"],), normed=True),
    )
    outputs = engine.encode([T5Request(ids) for ids in sequences], whole, _host(None))
    found = {
        "every precision": [each.rows for each in outputs],
        "all bf16": [hidden_states(narrow, ids)[0] for ids in sequences],
    }
    return {name: relative_error(torch.cat(rows), expected) for name, rows in found.items()}


@functools.cache
def _qwen_in_transformers(name: str) -> list[Tensor]:
    model, sequences = _load(LIKE_QWEN, transformers.AutoModel)
    model = model if name == "fp32" else {"all bf16": _as_bf16, "fp8 file": _as_fp8}[name](model)
    return [hidden_states(model, ids, _LAYER)[0] for ids in sequences]


@functools.cache
def _load(name: str, model_class: Any) -> tuple[Any, list[list[int]]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = model_class.from_pretrained(name, dtype=torch.float32).eval()
    return model, [tokenizer(prompt).input_ids for prompt in PROMPTS]


def _host(gpu: torch.device | None) -> Host:
    return Host(Options("", "", "exact", "gpu" if gpu else "cpu"), gpu)


def _weights(family: Family, state: Mapping[str, Tensor]) -> EncoderWeights:
    """Past recognition, which would rightly refuse these models."""
    tensors = {key: StoredTensor(value, tuple(value.shape)) for key, value in state.items()}
    size = measure(family.architecture, {key: each.shape for key, each in tensors.items()})
    return EncoderWeights(family, family.architecture, size, "trained", tensors, identity="trained")


def _as_bf16(model: Any) -> Any:
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():  # not the buffers: loading keeps RoPE's in fp32
        parameter.data = parameter.data.bfloat16()
    return narrow


def _as_fp8(model: Any) -> Any:
    """Each matrix rounded as in a scaled fp8 file."""
    rounded = copy.deepcopy(model)
    for layer in rounded.modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.data.abs().max() / torch.finfo(torch.float8_e4m3fn).max
            layer.weight.data = (layer.weight.data / scale).to(torch.float8_e4m3fn).float() * scale
    return rounded
