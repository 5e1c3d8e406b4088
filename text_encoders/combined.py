"""A target's Qwen and Glyph-ByT5 together, on the ids of our own tokenizers."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .cache.results import ResultCache
from .encoding import Encoding
from .engine.caching import encode_cached
from .engine.decoder import DecoderEngine
from .engine.host import Host
from .engine.request import Request
from .engine.status import Status
from .engine.t5 import T5Engine, T5Request
from .errors import WeightFileError
from .families import Taps
from .models.decoder import Decoder
from .models.t5 import T5
from .options import Options
from .prompt import Tokens, get_target, without_byt5
from .prompt.rules import get_rules
from .weights import EncoderWeights, open_encoders

_log = logging.getLogger(__name__)


class CombinedEncoder:
    def __init__(
        self,
        text: EncoderWeights,
        glyphs: EncoderWeights | None,
        options: Options,
        cache: ResultCache | None,
        prepared_folder: Path,
    ) -> None:
        target = get_target(options.target)
        self.options, self.taps = options, fitted(target.taps, text)
        # As ComfyUI does, klein reads a Qwen3-VL as if it were the Qwen3 that it was trained with.
        text = replace(text, family=replace(text.family, rope=target.family.rope))
        self.text = DecoderEngine(Decoder(text), options.precision, prepared_folder)
        # Always in fp32: it is small, and loses much in bf16.
        self.glyphs = T5Engine(T5(glyphs), "exact", prepared_folder) if glyphs else None
        self.cache = cache  # keeps the two apart, so that a reworded scene finds its lettering

    def encode(
        self, prompts: Sequence[Tokens], host: Host, taps: Taps | None = None
    ) -> list[Encoding]:
        """`taps` overrules the target's."""
        prompts = prompts if self.glyphs else [without_byt5(each) for each in prompts]
        for tokens in prompts:
            _check_ids(tokens.qwen_ids, self.text.weights)
        requests = [_request(each) for each in prompts]
        texts = encode_cached(self.text, requests, taps or self.taps, host, self.cache)
        lettered = [T5Request(each.byt5_ids) for each in prompts if each.byt5_ids]
        spelled = []
        if self.glyphs and lettered:
            for ids in filter(None, (each.byt5_ids for each in prompts)):
                _check_ids(ids, self.glyphs.weights)
            whole = Taps((self.glyphs.weights.size["blocks"],), normed=True)
            spelled = encode_cached(self.glyphs, lettered, whole, host, self.cache)
        encodings, pending = [], iter(spelled)
        for tokens, text in zip(prompts, texts, strict=True):
            glyphs = next(pending) if tokens.byt5_ids else None
            status = Status.of_all([each.status for each in (text, glyphs) if each])
            tokens = replace(tokens, notices=[*tokens.notices, *status.notices])
            rows = text.rows.flatten(1)[None], glyphs.rows[None] if glyphs else None
            encodings.append(Encoding(*rows, tokens, status, _extras(tokens)))
        return encodings


def open_pair(
    paths: Iterable[Path], options: Options, host: type[Host], mmap: bool = True
) -> tuple[EncoderWeights, EncoderWeights | None]:
    get_rules(options.rules)  # a misspelt option is told before a wrong file
    pair = open_encoders(paths, options.target, mmap=mmap)
    for weights in filter(None, pair):
        weights.check_formats(host.obstacle)
        for notice in weights.notices:
            _log.warning("Glyph Encoder: %s", notice)
    return pair


def _check_ids(ids: Sequence[int], weights: EncoderWeights) -> None:
    check_vocabulary(ids, weights.size["vocabulary"], weights.name)


def check_vocabulary(ids: Sequence[int], known: int, name: str) -> None:
    if not 0 <= min(ids) <= max(ids) < known:
        raise WeightFileError(
            f"The prompt has token ids from {min(ids)} to {max(ids)}, but {name} has only "
            f"0 to {known - 1}. Use the published encoder, with tokens from this pack."
        )


def fitted(taps: Taps, weights: EncoderWeights) -> Taps:
    """In a file shallower than the published one, taps keep their place from the end."""
    depth = weights.size["blocks"]
    shift = min(0, depth - weights.architecture.published["blocks"])
    if taps.blocks[0] + shift >= 1:
        return Taps(tuple(blocks + shift for blocks in taps.blocks), taps.normed)
    if len(taps.blocks) == 1:
        return Taps((depth,), normed=True)
    raise WeightFileError(
        f"{weights.name} has only {depth} blocks, and this target reads up to block "
        f"{taps.blocks[-1]}. Use the published file: {weights.family.link}"
    )


def _request(tokens: Tokens) -> Request:
    (padding, dropped), padded = tokens.ending, tokens.target.padding
    ids = tokens.qwen_ids[: len(tokens.qwen_ids) - dropped]
    positions, keyed = torch.arange(len(ids)).repeat(3, 1), len(ids) - padding
    if padded and padded.position is not None:
        positions[:, keyed:] = padded.position
    mask, read = [row < keyed for row in range(len(ids))], range(tokens.crop, len(ids))
    return Request(ids, positions, mask, read=read, common_rows=tokens.template_length)


def _extras(tokens: Tokens) -> dict[str, Any]:
    """As the built-in encoder gives them."""
    target, padding = tokens.target, tokens.ending.padding
    ones = torch.ones(tokens.qwen_count, dtype=torch.long)
    # Where it crops, it also leaves out a mask that hides nothing.
    if target.extra == "attention_mask" and (padding or not target.crop):
        return {target.extra: torch.cat([ones, ones.new_zeros(padding)])[None]}
    return {target.extra: ones} if target.extra == "minimax_token_tags" else {}
