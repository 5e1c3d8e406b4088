"""The text side of the official workflows that are used most, on files of the published sizes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...devtools import standins
from ...text_encoders import families
from ...text_encoders.families import Family
from ..hollow import write_hollow
from ..others import PROJECTION, projection_recipes

GENERATED_TOKENS = 4  # stand for a text. With Krea 2, ComfyUI's own code makes them on both sides


@dataclass(frozen=True)
class Workflow:
    name: str
    family: Family
    storage: str
    type: str  # of Load CLIP
    words: int  # each is a token
    images: tuple[tuple[int, int], ...] = ()  # which stay as they are when the prompt changes
    instruction_words: int = 0  # for a prompt enhancer, if it has one

    def write_files(self, folder: Path, storage: str | None = None) -> list[Path]:
        family, path = self.family, folder / "encoder.safetensors"
        if family in (families.UMT5, families.GEMMA3):
            recipes = list(standins.recipes_of(family))
            extras = {"spiece_model": standins.spiece_model(family)}
        else:
            size = replace(standins.published(family), tower_prefix=family.comfy_tower_prefix)
            recipes, extras = list(standins.qwen_recipes(size)), {}
        paths = [write_hollow(path, recipes, storage or self.storage, **extras)]
        if self.type == "ltxv":
            recipes = projection_recipes(family.architecture.published["blocks"], PROJECTION)
            paths.append(write_hollow(folder / "ltx.safetensors", recipes, "bf16"))
        return paths

    def generate(self, clip: Any, number: int, length: int = GENERATED_TOKENS) -> None:
        tokens = clip.tokenize(self._prompt(number, self.instruction_words))
        clip.generate(tokens, do_sample=False, max_length=length)

    def encode(self, clip: Any, number: int) -> None:
        images = [torch.full((1, *size, 3), 1 / (2 + n)) for n, size in enumerate(self.images)]
        named = {"images": images} if images else {}
        clip.encode_from_tokens_scheduled(clip.tokenize(self._prompt(number, self.words), **named))

    def _prompt(self, number: int, words: int) -> str:
        return f"{number:03}" + " a" * words


Z_IMAGE = Workflow("Z-Image", families.QWEN3_4B, "bf16", "lumina2", 100)
Z_IMAGE_GGUF = replace(Z_IMAGE, name="Z-Image as Q4_K", storage="Q4_K")
KREA = Workflow("Krea 2", families.QWEN3VL_4B, "fp8_scaled", "krea2", 140, instruction_words=600)
WORKFLOWS = (
    Workflow("MiniMax H3", families.QWEN3VL_32B, "nvfp4", "minimax", 700, ((480, 832),)),
    # Until ComfyUI has its type, the one that reads the same encoder with images stands for it.
    Workflow(
        "Qwen-Image 2.1 edit", families.QWEN3VL_8B, "int8_convrot", "boogu", 40, ((1024, 1024),) * 2
    ),
    Workflow("LTX-2.3", families.GEMMA3, "nvfp4", "ltxv", 370),
    Z_IMAGE,
    Workflow("Wan", families.UMT5, "fp8_scaled", "wan", 100),
    KREA,
    Z_IMAGE_GGUF,
)
