"""The trainers' cache files. Each carries a stamp, which tells ours from theirs and from stale."""

import io
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch

from .trainers import Cache

_STAMP_KEY = "glyph_encoder"
_STAMP_START = b"glyph_encoder "
CLIP_PART = r"_\d{5,}-\d{3,}"  # the first frame and the number of frames
_LATENT_NAME = re.compile(rf"(.+?)({CLIP_PART})?_\d+x\d+_mmh3\.safetensors")
_CONDITION_KEY = re.compile(r"latents_(first|last|cond|ref)_")


class Encoded(NamedTuple):
    prompt: str
    text: torch.Tensor  # [L, width]
    glyphs: torch.Tensor  # [M, 1472], with no rows if there is no lettering


def dumps(cache: Cache, encoded: Encoded, stamp: str) -> bytes:
    return (_as_npz if cache.suffix.endswith(".npz") else _as_safetensors)(cache, encoded, stamp)


def stamp_of(path: Path) -> str | None:
    """None for a file that another program wrote, or that is damaged."""
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                _, start, stamp = archive.comment.partition(_STAMP_START)
            return stamp.decode() if start else None
        with safetensors.safe_open(path, "pt") as file:
            return dict(file.metadata() or {}).get(_STAMP_KEY)
    except (zipfile.BadZipFile, safetensors.SafetensorError, UnicodeDecodeError):
        return None


def latents_in(folder: Path) -> dict[str, list[tuple[str, Path]]]:
    """musubi-tuner's for MiniMax H3, by stem. Each comes with the part that names its clip."""
    latents = defaultdict(list)
    for path in sorted(folder.glob("*_mmh3.safetensors")):
        if found := _LATENT_NAME.fullmatch(path.name):
            latents[found[1]].append((found[2] or "", path))
    return latents


def has_conditions(latent: Path) -> bool:
    """Whether it was cached for a task in which the text encoder sees pictures too."""
    try:
        with safetensors.safe_open(latent, "pt") as file:
            return any(map(_CONDITION_KEY.match, list(file.keys())))
    except safetensors.SafetensorError:
        return False  # the trainer will name it


def _as_safetensors(cache: Cache, encoded: Encoded, stamp: str) -> bytes:
    """musubi-tuner's: in the types that its encoders run in, which end each key."""
    text = encoded.text.bfloat16()
    if cache.stacks_taps:
        text = text.reshape(len(text), len(cache.target.taps.blocks), -1)
    tensors = {f"{cache.key}_bfloat16": text}
    if cache.architecture == "minimax_h3":  # 1 marks text, and 0 a picture
        tensors["varlen_mmh3_token_tags_int64"] = torch.ones(len(text), dtype=torch.int64)
    if cache.target.reads_lettering:
        tensors["varlen_byt5_embed_float16"] = encoded.glyphs.half()
    metadata = {
        "architecture": cache.architecture,
        "caption1": encoded.prompt,
        "format_version": "1.0.1",
        _STAMP_KEY: stamp,
    }
    return safetensors.torch.save(tensors, metadata)


def _as_npz(cache: Cache, encoded: Encoded, stamp: str) -> bytes:
    """sd-scripts': ByT5's rows are padded to its limit, which only other rules can pass."""
    count = len(encoded.glyphs)
    padding = max((cache.target.byt5_limit or 0) - count, 0)
    stream = io.BytesIO()
    np.savez(
        stream,
        vlm_embed=encoded.text.numpy(),
        vlm_mask=np.ones(len(encoded.text), np.int64),
        byt5_embed=np.pad(encoded.glyphs.numpy(), ((0, padding), (0, 0))),
        byt5_mask=np.pad(np.ones(count, np.int64), (0, padding)),
        ocr_mask=np.array(count > 0),
    )
    with zipfile.ZipFile(stream, "a") as archive:
        archive.comment = _STAMP_START + stamp.encode()
    return stream.getvalue()
