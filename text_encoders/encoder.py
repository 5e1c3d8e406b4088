"""The library's encoder."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from .cache.location import standalone_cache_folder
from .cache.store import DiskStore
from .combined import CombinedEncoder, Settings
from .encoding import Encoding, Request
from .errors import GlyphEncoderError
from .options import DEVICES, PRECISIONS, check_option
from .prompt import RULES, Tokens, get_target, tokenize
from .runtime import Runtime
from .weights import open_encoders

_log = logging.getLogger(__name__)

FilePath = str | os.PathLike[str]


def check_choices(target: str, rules: str, precision: str, device: str) -> None:
    get_target(target)
    check_option("rules", rules, RULES)
    check_option("precision", precision, PRECISIONS)
    check_option("device", device, DEVICES)


class TextEncoder:
    """Qwen2.5-VL-7B and, optionally, Glyph-ByT5, without ComfyUI.

    >>> encoder = TextEncoder.load("qwen.safetensors", "byt5.safetensors")
    >>> [result] = encoder.encode(['A sign that says "OPEN"'])
    """

    def __init__(self, combined: CombinedEncoder, target: str, rules: str, device: str) -> None:
        self.combined, self.target, self.rules, self.device = combined, target, rules, device
        self.qwen_weights, self.byt5_weights = combined.qwen_weights, combined.byt5_weights

    @classmethod
    def load(
        cls,
        qwen_path: FilePath,
        byt5_path: FilePath | None = None,
        target: str = "hunyuan_image",
        rules: str = "standard",
        precision: str = "balanced",
        device: str = "auto",
        cache_dir: FilePath | None = None,
    ) -> "TextEncoder":
        """Check and map the files. No weight is read until a prompt misses the cache."""
        check_choices(target, rules, precision, device)
        qwen, byt5 = open_encoders([Path(p) for p in (qwen_path, byt5_path) if p is not None])
        for notice in [*qwen.notices, *(byt5.notices if byt5 else ())]:
            _log.warning("%s", notice)
        folder = standalone_cache_folder() if cache_dir is None else Path(cache_dir)
        store = None if cache_dir is None else DiskStore(folder)
        combined = CombinedEncoder(qwen, byt5, Settings(precision, store, folder / "prepared"))
        return cls(combined, target, rules, device)

    def encode(self, prompts: Iterable[str]) -> list[Encoding]:
        """One result for each prompt. They are packed, and share passes over the weights."""
        if isinstance(prompts, str):
            raise GlyphEncoderError("encode takes a list of prompts: write encode([prompt]).")
        return self.encode_tokens([tokenize(p, self.target, self.rules) for p in prompts])

    def encode_tokens(self, tokens: Iterable[Tokens]) -> list[Encoding]:
        """The same for results of `tokenize`, which can also set the lettering."""
        requests = [Request(one) for one in tokens]
        for request in requests:
            if request.tokens.target.name != self.target:
                raise GlyphEncoderError(
                    f"These tokens are for {request.tokens.target.name}, but the encoder was "
                    f"loaded for {self.target}. Pass the same target to tokenize."
                )
        layer = get_target(self.target).layer
        return self.combined.encode(requests, layer, Runtime.standalone(self.device))
