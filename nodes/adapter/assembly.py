"""Has ComfyUI build its own tokenizer and wrappers without weights, and puts our models inside."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.model_patcher
import comfy.sd
import comfy.sd1_clip
import folder_paths
import torch
from torch import Tensor, nn

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.decoder import DecoderEngine
from ...text_encoders.engine.request import Request
from ...text_encoders.families import Rope, Taps
from ...text_encoders.models.decoder import Decoder
from ...text_encoders.prompt.boundary import shared_length
from ...text_encoders.weights import EncoderWeights
from ...text_encoders.weights.sizes import measure
from . import probe
from .decoder import Reading, StandInDecoder
from .host import ComfyHost
from .shared import NotUnderstood, Shared
from .stock import clip_type
from .vision import StandInTower, with_checked_pictures

State = Mapping[str, Tensor]


def outline_of(weights: EncoderWeights, as_published: bool) -> dict[str, Tensor]:
    """A state dict without values, by which ComfyUI can tell the encoder."""
    family, norm = weights.family, weights.tensors["model.layers.0.input_layernorm.weight"]
    size = weights.architecture.published if as_published else weights.size
    shapes = {key: each.shape for key, each in weights.unbuilt.items() if "visual." not in key}
    shapes |= weights.architecture.shapes(size)
    shapes["lm_head.weight"] = size["vocabulary"], size["width"]  # or it would allocate one
    if family.tower:
        own = measure(family.tower, {key: each.shape for key, each in weights.unbuilt.items()})
        lengths = own if all(own.values()) and not as_published else family.tower.published
        tower = family.tower.shapes({**lengths, "text_width": size["width"]})
        shapes |= {family.comfy_tower_prefix + key: shape for key, shape in tower.items()}
    dtype = norm.data.dtype
    return {key: torch.empty(shape, dtype=dtype, device="meta") for key, shape in shapes.items()}


def assemble(
    weights: EncoderWeights, states: Sequence[State], kind: str, shared: Shared
) -> tuple[nn.Module, Any]:
    """ComfyUI's model and tokenizer for the files, of which the outline of `weights` is one."""
    options = {"load_device": shared.loader_device, "initial_device": torch.device("meta")}
    embeddings = folder_paths.get_folder_paths("embeddings")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        stock = comfy.sd.load_text_encoder_state_dicts(
            [dict(each) for each in states], embeddings, clip_type(kind), options, True
        )
    model = stock.cond_stage_model
    wrappers = [(name, each) for name, each in model.named_modules() if _wraps_decoder(each)]
    if len(wrappers) != 1:
        raise NotUnderstood(f"it built {len(wrappers)} decoders of the kind that Qwen has")
    [(name, wrapper)] = wrappers
    ours = _stand_in(name, wrapper, weights, stock.tokenizer, shared)
    others = [{key: it for key, it in state.items() if not it.is_meta} for state in states]
    shared.side = _side_patcher(model, ours, [each for each in others if each], shared)
    return model, stock.tokenizer


def _wraps_decoder(module: nn.Module) -> bool:
    decoder = getattr(getattr(module, "transformer", None), "model", None)
    return isinstance(module, comfy.sd1_clip.SDClipModel) and hasattr(decoder, "embed_tokens")


def _stand_in(
    name: str, wrapper: Any, weights: EncoderWeights, tokenizer: Any, shared: Shared
) -> list[nn.Module]:
    """Returns the modules whose weights are ours."""
    transformer, config = wrapper.transformer, wrapper.transformer.model.config
    sections = tuple(config.rope_dims or (config.head_dim // 2,))
    is_interleaved = getattr(config, "interleaved_mrope", False)
    rope = Rope(config.head_dim, config.rope_theta, sections, is_interleaved)
    weights = replace(
        weights, family=replace(weights.family, rope=rope, epsilon=config.rms_norm_eps)
    )
    probe.check(transformer.model, weights)
    if not shared.is_twin and not isinstance(wrapper.layer, list):  # as `combined.fitted` has it
        config.num_hidden_layers = min(config.num_hidden_layers, weights.size["blocks"])
    engine = DecoderEngine(
        Decoder(weights), shared.options.precision, shared.store, shared.prepared_folder
    )
    shared.add(f"{name}.transformer.", engine)

    def compute(requests: Sequence[Request], taps: Taps) -> list[Tensor]:
        return [each.rows for each in ComfyHost(shared).submit(engine, requests, taps)]

    transformer.model = StandInDecoder(
        config, engine.model, lambda: shared.patcher.overlay(weights), compute
    )
    begin = functools.partial(
        _begin, shared, _template_of(tokenizer, name), weights.family.token_pixels
    )
    wrapper.register_forward_pre_hook(begin)
    wrapper.register_forward_hook(_end, always_call=True)
    if not hasattr(transformer, "visual"):
        return [transformer.model]
    transformer.glyph_tower = StandInTower(transformer.visual, weights, shared)
    return [transformer.model, transformer.visual]


def _template_of(tokenizer: Any, name: str) -> list[Any]:
    """The tokens with which any prompt starts."""
    first, second = (tokenizer.tokenize_with_weights(text).get(name, [[]])[0] for text in "a1")
    return [token for token, *_ in first[: shared_length(first, second)]]


def _begin(
    shared: Shared, template: list[Any], token_pixels: int, wrapper: Any, given: tuple[Any, ...]
) -> tuple[Any, ...]:
    if shared.visit is not None:  # what it adds is small, and a cache hit should move nothing
        wrapper.execution_device = CPU
    sequences = [with_checked_pictures(each, token_pixels or 1) for each in given[0]]
    # Another `forward` might read anything.
    if getattr(wrapper.forward, "__func__", None) is comfy.sd1_clip.SDClipModel.forward:
        is_last, start = wrapper.layer == "last", sequences[0][: len(template)]
        is_usual = all(isinstance(each, int) for each in start) and start == template
        wrapper.transformer.model.reading = Reading(
            is_last, not is_last, not wrapper.zero_out_masked, len(template) * is_usual
        )
    return sequences, *given[1:]


def _end(wrapper: Any, *_: object) -> None:
    wrapper.transformer.model.reading = Reading()


def _side_patcher(
    model: nn.Module, ours: Sequence[nn.Module], states: Sequence[State], shared: Shared
) -> Any:
    """A stock patcher over the other modules, such as a CLIP-L, once they have their weights."""
    holder = nn.Module()
    for path, module in _others(model, ours):
        *parents, name = path.split(".")
        parent = holder
        for each in parents:
            if not hasattr(parent, each):
                parent.add_module(each, nn.Module())
            parent = getattr(parent, each)
        parent.add_module(name, module)
    if not holder.state_dict():
        return None
    patcher = comfy.model_patcher.CoreModelPatcher(holder, shared.loader_device, CPU)
    patcher.set_model_compute_dtype(torch.float32)
    for module in holder.modules():
        if any(each.is_meta for each in module.parameters(recurse=False)):
            module.to_empty(device=CPU, recurse=False)
        module.can_assign_sd = patcher.is_dynamic()
    unloaded = set(holder.state_dict())
    for state in states:
        missing, _ = model.load_sd(dict(state))  # type: ignore[operator]
        unloaded = {key for key in unloaded if not key.endswith(tuple(state.keys() - missing))}
    # Neither of these is ever read, and files leave them out.
    if lacking := [
        key for key in unloaded if not key.endswith(("logit_scale", "text_projection.weight"))
    ]:
        raise NotUnderstood(f"it has weights that no file gave it, such as {min(lacking)}")
    return patcher


def _others(module: nn.Module, ours: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The largest parts of a model in which nothing is ours."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta:
            raise NotUnderstood(f"it has a weight of its own beside the decoder, {name}")
    for name, child in module.named_children():
        if not any(each in ours for each in child.modules()):
            yield name, child
        elif child not in ours:
            yield from ((f"{name}.{path}", each) for path, each in _others(child, ours))
