"""Chooses for each part of a model what computes it: a forward of ours, or else ComfyUI's."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.sd1_clip
from torch import Tensor, nn

from ....text_encoders.engine.caching import encode_cached
from ....text_encoders.engine.decoder import DecoderEngine
from ....text_encoders.engine.engine import Engine
from ....text_encoders.engine.t5 import T5Engine
from ....text_encoders.families import GLYPH_BYT5, Taps
from ....text_encoders.models.decoder import Decoder
from ....text_encoders.models.t5 import T5
from ....text_encoders.prompt.boundary import shared_length
from ....text_encoders.weights import EncoderWeights
from ..devices.host import ComfyHost
from ..encoder import NotUnderstood
from ..forward import comfyui, ltx, probe, vision
from ..forward.comfyui import RunnerReader
from ..forward.comfyui_generation import ComfyGenerator
from ..forward.decoder import DecoderForward
from ..forward.generation import Generator
from ..forward.methods import take_over
from ..forward.projector import Projector, lacks_tower
from ..forward.stack import QuickForward, runs_comfyuis_forward
from ..forward.t5 import T5Forward


def install(model: nn.Module, tokenizer: Any, reader: RunnerReader) -> None:
    encoder, quick = reader.encoder, list[nn.Module]()
    found = list(_known_models(model, reader))
    # A second decoder, as ACE-Step has, is called token by token from a loop of the model's own.
    has_loop = sum(weights.family.is_decoder for *_, weights in found) > 1
    for prefix, wrapper, weights in found:
        try:
            if has_loop:
                encoder.keep(prefix, weights)
            elif weights.family.is_decoder:
                template = _template_of(tokenizer, prefix.removesuffix("transformer.").rstrip("."))
                quick.append(_install_decoder(reader, prefix, wrapper, weights, template))
            else:
                quick.append(_install_t5(reader, prefix, wrapper, weights))
        except NotUnderstood as reason:
            encoder.keep(prefix, weights)
            encoder.notices.append(runs_comfyuis_forward(reason))

    towers = {wrapper.transformer: (prefix, it) for prefix, wrapper, it in found if it.family.tower}
    _enter_the_rest(model, "", quick, reader)
    for prefix, wrapper in wrappers_of(model):
        transformer = wrapper.transformer
        if hasattr(transformer, "logits"):
            comfyui.check_logits(transformer, reader)
            if transformer.model not in quick:
                take_over(transformer, "generate", ComfyGenerator(reader, prefix).generate)
        for name, tower in transformer.named_children():
            if name == "visual":
                vision.bound_attention(tower)
            if name == "visual" and transformer in towers:
                vision.TowerForward(reader, *towers[transformer]).install(tower)
        if transformer not in towers and lacks_tower(transformer):
            table = transformer.get_input_embeddings().weight.stored
            file = next((each for each in encoder.files if each.holds(table)), encoder.files[0])
            encoder.projector = Projector(reader, prefix, transformer, file)
    if hasattr(model, "text_embedding_projection"):
        ltx.skip_padding(model)


def wrappers_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each with the prefix of its transformer's keys."""
    for name, module in model.named_modules():
        if isinstance(module, comfy.sd1_clip.SDClipModel):
            yield f"{name}.transformer.".lstrip("."), module


def _known_models(
    model: nn.Module, reader: RunnerReader
) -> Iterator[tuple[str, Any, EncoderWeights]]:
    """The wrappers into which ComfyUI has loaded a model that we know, under its own keys."""
    stored = reader.encoder.stored
    for prefix, wrapper in wrappers_of(model):
        for weights in filter(None, (file.known for file in reader.encoder.files)):
            name, first = next(iter(weights.matrices.items()))
            if stored.get(f"{prefix}{name}.weight") is first:
                yield prefix, wrapper, weights


def _install_decoder(
    reader: RunnerReader, prefix: str, wrapper: Any, weights: EncoderWeights, template: list[Any]
) -> nn.Module:
    encoder, decoder = reader.encoder, wrapper.transformer.model
    probe.check_decoder(decoder, weights)
    model = Decoder(probe.configured(weights, decoder.config))
    engine = DecoderEngine(model, encoder.options.precision, encoder.prepared_folder)
    engine.title = engine.title if weights.family.has_target else weights.family.title
    encoder.keep(prefix, encoder.add(engine).weights)
    forward = DecoderForward(decoder.config, model, functools.partial(_compute, reader, engine))
    pixels = weights.family.token_pixels
    QuickForward(reader, f"{prefix}model.", forward, template, pixels).install(wrapper)
    encoder.generator = Generator(reader, prefix, wrapper.transformer, engine)
    return decoder  # type: ignore[no-any-return]


def _install_t5(
    reader: RunnerReader, prefix: str, wrapper: Any, weights: EncoderWeights
) -> nn.Module:
    encoder, stack = reader.encoder, wrapper.transformer.encoder
    probe.check_t5(stack, weights)
    is_byt5 = weights.family == GLYPH_BYT5  # which is small, and loses much in bf16
    precision = "exact" if is_byt5 else encoder.options.precision
    engine = T5Engine(model := T5(weights), precision, encoder.prepared_folder)
    engine.title = engine.title if is_byt5 else weights.family.title
    encoder.keep(prefix, encoder.add(engine).weights)
    forward = T5Forward(model, functools.partial(_compute, reader, engine))
    QuickForward(reader, f"{prefix}encoder.", forward).install(wrapper)
    return stack  # type: ignore[no-any-return]


def _enter_the_rest(
    module: nn.Module, prefix: str, quick: Sequence[nn.Module], reader: RunnerReader
) -> None:
    """The largest parts in which we have no forward get ComfyUI's."""
    if not any(each in quick for each in module.modules()):
        comfyui.enter_at(module, prefix, reader)
    elif module not in quick:
        for name, child in module.named_children():
            _enter_the_rest(child, f"{prefix}{name}.", quick, reader)


def _compute(
    reader: RunnerReader, engine: Engine[Any], requests: Sequence[Any], taps: Taps
) -> list[Tensor]:
    # Lettering is also cached by itself, for a scene that is reworded around it.
    is_lettering = isinstance(engine, T5Engine) and engine.weights.family == GLYPH_BYT5
    cache, host = reader.encoder.cache if is_lettering else None, ComfyHost(reader.encoder)
    return [each.rows for each in encode_cached(engine, requests, taps, host, cache)]


def _template_of(tokenizer: Any, name: str) -> list[Any]:
    """The tokens with which any prompt starts."""
    pairs = (tokenizer.tokenize_with_weights(text) for text in "a1")
    first, second = (each.get(name, [[]])[0] if name else () for each in pairs)
    return [token for token, *_ in first[: shared_length(first, second)]]
