"""The library's encoder."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch

from .cache.location import standalone_cache_folder
from .cache.results import ResultCache, finish_writing
from .cache.store import DiskStore
from .combined import CombinedEncoder, open_pair
from .encoding import Encoding
from .engine.host import Host
from .errors import GlyphEncoderError
from .options import Options
from .prompt import Tokens, tokenize

FilePath = str | os.PathLike[str]


class TextEncoder:
    """A target's Qwen and, optionally, Glyph-ByT5, without ComfyUI.

    >>> encoder = TextEncoder.load("qwen.safetensors", "byt5.safetensors")
    >>> [result] = encoder.encode(['A sign that says "OPEN"'])
    """

    def __init__(
        self, files: Iterable[FilePath | None], options: Options, cache_dir: FilePath | None = None
    ) -> None:
        paths = [Path(file) for file in files if file is not None]
        self.qwen_weights, self.byt5_weights = pair = open_pair(paths, options, Host)
        folder = standalone_cache_folder() if cache_dir is None else Path(cache_dir)
        cache = None if cache_dir is None else ResultCache(DiskStore(folder))
        self.combined = CombinedEncoder(*pair, options, cache, folder / "prepared")
        self.target, self.rules, self.device = options.target, options.rules, options.device_option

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
        return cls([qwen_path, byt5_path], Options(target, rules, precision, device), cache_dir)

    def encode(self, prompts: Iterable[str]) -> list[Encoding]:
        """One result for each prompt. They are packed, and share passes over the weights."""
        if isinstance(prompts, str):
            raise GlyphEncoderError("encode takes a list of prompts: write encode([prompt]).")
        return self.encode_tokens([tokenize(p, self.target, self.rules) for p in prompts])

    def encode_tokens(self, tokens: Iterable[Tokens]) -> list[Encoding]:
        """The same for results of `tokenize`, which can also set the lettering."""
        prompts = list(tokens)
        for each in prompts:
            if each.target.name != self.target:
                raise GlyphEncoderError(
                    f"These tokens are for {each.target.name}, but the encoder was "
                    f"loaded for {self.target}. Pass the same target to tokenize."
                )
        has_gpu = self.device != "cpu" and torch.cuda.is_available()
        gpu = torch.device("cuda", torch.cuda.current_device()) if has_gpu else None
        try:
            return self.combined.encode(prompts, Host(self.combined.options, gpu, len(prompts) > 1))
        finally:
            finish_writing()  # a program may well hand the folder to another one next
