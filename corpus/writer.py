"""Encode batches of prompts into files, in the command's own process or in a Ray worker."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ..text_encoders.conditioning_file import save_conditioning
from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.library import TextEncoder
from ..text_encoders.prompt import Tokens
from ..text_encoders.weights import EncoderWeights
from .plan import Job
from .settings import EncoderSettings, token_digest

# Of each tensor. For the published Qwen that reads about 30 MB in place of 14 GB.
_SAMPLES = 8
_SAMPLE_BYTES = 16 << 10


class Outcome(NamedTuple):
    """Of one batch."""

    prompts: int
    tokens: int
    notices: list[str]  # about the machine, such as a fall back to the CPU


class Writer:
    def __init__(self, settings: EncoderSettings, root: Path) -> None:
        if settings.qwen is None:
            raise GlyphEncoderError("Name the Qwen file with --qwen, or pass --dry-run.")
        self._settings = settings
        self._root = root
        self._encoder = TextEncoder([settings.qwen, settings.byt5], settings.options)

    def identity(self) -> dict[str, str | None]:
        """Everything but the prompt that decides a file's content, under the flags' names."""
        byt5 = self._encoder.byt5_weights
        return {
            "qwen": content_fingerprint(self._encoder.qwen_weights),
            "byt5": None if byt5 is None else content_fingerprint(byt5),
            "target": self._settings.options.target,
            "rules": self._settings.options.rules,
            "precision": self._settings.options.precision,
        }

    def tokenize(self, prompt: str, lettering: Sequence[str] | None = None) -> Tokens:
        has_byt5 = self._encoder.byt5_weights is not None
        return self._settings.tokenize(prompt, lettering, has_byt5=has_byt5)

    def write(self, jobs: Sequence[Job]) -> Outcome:
        tokens = [self.tokenize(job.prompt, json.loads(job.lettering)) for job in jobs]
        if [token_digest(each) for each in tokens] != [job.digest for job in jobs]:
            raise GlyphEncoderError(
                "A worker tokenizes differently. Install one version of Glyph Encoder everywhere."
            )
        encodings = self._encoder.encode_tokens(tokens)
        for job, encoding in zip(jobs, encodings, strict=True):
            save_conditioning(self._root / job.file, encoding.conditioning(), overwrite=True)
        notices = [notice for notice in encodings[0].notices if notice not in tokens[0].notices]
        return Outcome(len(jobs), sum(job.tokens for job in jobs), notices)


def content_fingerprint(weights: EncoderWeights) -> str:
    """Survives copying and renaming the file, and changes with a fine-tune of any one tensor."""
    digest = hashlib.sha256()
    for key, stored in sorted(weights.tensors.items()):
        scale = None if stored.scale is None else stored.scale.tolist()
        digest.update(f"{key} {stored.shape} {stored.storage} {scale}".encode())
        data = stored.data.reshape(-1).view(torch.uint8).numpy()
        for start in range(0, len(data), max(len(data) // _SAMPLES, _SAMPLE_BYTES)):
            digest.update(data[start : start + _SAMPLE_BYTES].tobytes())
    return digest.hexdigest()[:16]
