"""Has ComfyUI build its own tokenizer and wrappers without weights, and puts our models inside."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import comfy.model_management as management
import comfy.sd
import comfy.sd1_clip
import folder_paths
import torch
from comfy.text_encoders import t5
from torch import Tensor, nn

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.decoder import DecoderEngine
from ...text_encoders.engine.engine import Engine
from ...text_encoders.engine.t5 import T5Engine
from ...text_encoders.errors import WeightFileError
from ...text_encoders.families import GEMMA3, GLYPH_BYT5, Taps
from ...text_encoders.models.decoder import Decoder
from ...text_encoders.models.t5 import T5
from ...text_encoders.prompt.boundary import shared_length
from ...text_encoders.weights import EncoderWeights
from ...text_encoders.weights.for_host import TOKENIZER_KEYS
from ...text_encoders.weights.sizes import measure
from . import formats, ltx, probe, side
from .decoder import Reading, StandInDecoder, StandInEmbedding
from .host import ComfyHost
from .shared import NotUnderstood, Shared
from .side import State
from .stock import clip_type
from .t5 import StandInT5
from .vision import StandInTower, with_checked_pictures

_GEMMA_TOWER = ("vision_model", "multi_modal_projector")
_SPARE_TOKENS = 64  # at the end of Gemma 3's table, which llama.cpp's converter may cut off


def outline_of(weights: EncoderWeights, as_published: bool) -> dict[str, Tensor]:
    """A state dict by which ComfyUI can tell the encoder. Only what is not ours has values."""
    family, architecture = weights.family, weights.architecture
    size = dict(architecture.published if as_published else weights.size)
    whole = GEMMA3.architecture.published["vocabulary"]
    if 0 < whole - size["vocabulary"] <= _SPARE_TOKENS:
        size["vocabulary"] = whole
    shapes = {key: each.shape for key, each in weights.unbuilt.items() if "visual." not in key}
    shapes |= architecture.shapes(size)
    shapes["lm_head.weight"] = size["vocabulary"], size["width"]  # or it would allocate one
    if family.tower:
        own = measure(family.tower, {key: each.shape for key, each in weights.unbuilt.items()})
        lengths = own if all(own.values()) and not as_published else family.tower.published
        tower = family.tower.shapes({**lengths, "text_width": size["width"]})
        shapes |= {family.comfy_tower_prefix + key: shape for key, shape in tower.items()}
    norm = next(part for part in architecture.parts(1) if part.kind == "norm")
    dtype = weights.tensors[f"{norm.name}.weight"].data.dtype
    state = {key: torch.empty(shape, dtype=dtype, device="meta") for key, shape in shapes.items()}
    for key, each in weights.unbuilt.items():
        name = key.removeprefix("vision_tower.")
        if family.name == GEMMA3.name and name.startswith(_GEMMA_TOWER):
            is_plain = each.data.is_floating_point() and len(each.parts) == 1
            state[name] = each.data if is_plain else formats.dequantize(each).to(dtype)
        elif key in TOKENIZER_KEYS:
            state[key] = each.data.clone()
    return state


def assemble(
    encoders: Sequence[EncoderWeights], states: Sequence[State], kind: str, shared: Shared
) -> tuple[nn.Module, Any]:
    """ComfyUI's model and tokenizer for the files, among which are the outlines of `encoders`."""
    options = {"load_device": shared.loader_device, "initial_device": torch.device("meta")}
    embeddings = folder_paths.get_folder_paths("embeddings")
    # Small tensors keep their values, since ComfyUI makes a few norms on the CPU whatever is asked.
    outlines = [
        {key: it.to("meta") if it.ndim > 1 else it for key, it in state.items()} for state in states
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        stock = comfy.sd.load_text_encoder_state_dicts(
            outlines, embeddings, clip_type(kind), options, True
        )
    model, ours = stock.cond_stage_model, []
    side.fill(model, states, shared.loader_device)
    for weights in sorted(encoders, key=lambda each: each.family.rope is None):
        is_decoder = weights.family.rope is not None
        wrappers = [pair for pair in model.named_modules() if _wraps(pair[1], is_decoder)]
        if len(wrappers) != 1:
            raise NotUnderstood(f"it built {len(wrappers)} models like the one in {weights.name}")
        [(name, wrapper)] = wrappers
        prefix = f"{name}.transformer.".lstrip(".")
        if is_decoder:
            ours += _replace_decoder(prefix, wrapper.transformer, wrapper.layer, weights, shared)
        else:
            ours += _replace_t5(prefix, wrapper.transformer, weights, shared)
        template = _template_of(stock.tokenizer, name) if is_decoder else []
        begin = functools.partial(_begin, shared, template, weights.family.token_pixels)
        wrapper.register_forward_pre_hook(begin)
        wrapper.register_forward_hook(_end, always_call=True)
        if hasattr(model, "text_embedding_projection"):
            ltx.skip_padding(model, name)
    shared.side = side.patcher_of(model, ours, shared.loader_device)
    return model, stock.tokenizer


def _wraps(module: Any, is_decoder: bool) -> bool:
    if not isinstance(module, comfy.sd1_clip.SDClipModel):
        return False
    if is_decoder:
        decoder = getattr(module.transformer, "model", None)
        return hasattr(decoder, "embed_tokens")
    return isinstance(module.transformer, t5.T5)


def _replace_decoder(
    prefix: str, transformer: Any, layer: object, weights: EncoderWeights, shared: Shared
) -> list[nn.Module]:
    """Returns the modules whose weights are ours."""
    config = transformer.model.config
    probe.check_decoder(transformer.model, weights)
    weights = probe.configured(weights, config)
    if not shared.is_twin and not isinstance(layer, list):  # as `combined.fitted` has it
        config.num_hidden_layers = min(config.num_hidden_layers, weights.size["blocks"])
    engine = DecoderEngine(
        Decoder(weights), shared.options.precision, shared.store, shared.prepared_folder
    )
    engine.title = engine.title if weights.family.links else weights.family.title
    compute = functools.partial(_compute, shared, shared.add(prefix, engine))
    transformer.model = StandInDecoder(
        config, engine.model, lambda: shared.patcher.overlay(weights), compute
    )
    has_gemma_tower = any(_GEMMA_TOWER[0] in key for key in weights.unbuilt)
    if hasattr(transformer, _GEMMA_TOWER[0]) and not has_gemma_tower:
        for name in _GEMMA_TOWER:
            delattr(transformer, name)
        transformer.preprocess_embed = functools.partial(_refuse_picture, weights.name)
    if not hasattr(transformer, "visual"):
        return [transformer.model]
    transformer.glyph_tower = StandInTower(transformer.visual, weights, shared)
    return [transformer.model, transformer.visual]


def _replace_t5(
    prefix: str, transformer: Any, weights: EncoderWeights, shared: Shared
) -> list[nn.Module]:
    probe.check_t5(transformer.encoder, weights)
    is_byt5, precision = weights.family == GLYPH_BYT5, shared.options.precision
    # ByT5 is small, and loses much in bf16.
    engine = T5Engine(
        T5(weights), "exact" if is_byt5 else precision, shared.store, shared.prepared_folder
    )
    engine.title = engine.title if is_byt5 else weights.family.title
    compute = functools.partial(_compute, shared, shared.add(prefix, engine))
    transformer.encoder = StandInT5(engine.model, compute)
    transformer.shared = StandInEmbedding(
        engine.model.shared, weights, lambda: shared.patcher.overlay(weights)
    )
    return [transformer.encoder, transformer.shared]


def _compute(
    shared: Shared, engine: Engine[Any], requests: Sequence[Any], taps: Taps
) -> list[Tensor]:
    outputs = ComfyHost(shared).submit(engine, requests, taps)
    if shared.side is not None and shared.side not in management.loaded_models():
        shared.patcher.load_side()  # making room has evicted it, and taken off its LoRAs
    return [each.rows for each in outputs]


def _refuse_picture(name: str, *_: object, **__: object) -> None:
    raise WeightFileError(
        f"{name} has no vision tower, so it cannot read a picture. Use the safetensors file that "
        "ComfyUI's workflow names, or leave the picture out."
    )


def _template_of(tokenizer: Any, name: str) -> list[Any]:
    """The tokens with which any prompt starts."""
    pairs = (tokenizer.tokenize_with_weights(text) for text in "a1")
    first, second = (each.get(name, [[]])[0] if name else () for each in pairs)
    return [token for token, *_ in first[: shared_length(first, second)]]


def _begin(
    shared: Shared, template: list[Any], token_pixels: int, wrapper: Any, given: tuple[Any, ...]
) -> tuple[Any, ...]:
    sequences = given[0]
    if token_pixels:
        sequences = [with_checked_pictures(each, token_pixels) for each in sequences]
    has_picture = any(isinstance(each, dict) for sequence in sequences for each in sequence)
    # What it adds is small, and a cache hit should move nothing. But it runs Gemma's tower itself.
    if shared.visit is not None and (token_pixels or not has_picture):
        wrapper.execution_device = CPU
    # Another `forward` might read anything.
    if getattr(wrapper.forward, "__func__", None) is comfy.sd1_clip.SDClipModel.forward:
        is_last, start = wrapper.layer == "last", sequences[0][: len(template)]
        is_usual = all(isinstance(each, int) for each in start) and start == template
        _stand_in_of(wrapper).reading = Reading(
            is_last, not is_last, not wrapper.zero_out_masked, len(template) * is_usual
        )
    return sequences, *given[1:]


def _end(wrapper: Any, *_: object) -> None:
    _stand_in_of(wrapper).reading = Reading()


def _stand_in_of(wrapper: Any) -> StandInDecoder | StandInT5:
    children = wrapper.transformer.children()
    return next(each for each in children if isinstance(each, StandInDecoder | StandInT5))
