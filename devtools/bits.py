"""Print a digest of the output for each storage, precision and kind of input.

Compare what it prints before and after a change, on one machine. If a line differs, the change
needs a new ARITHMETIC_VERSION. It goes through the nodes alone, so it runs on any release.
"""

import hashlib
import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from . import standins
from .host import import_comfyui

STORAGES = ("fp32", "bf16", "fp16", "fp8_scaled", "Q8_0", "Q4_K", "Q5_1")
PRECISIONS = ("exact", "balanced", "fast")
_SIZE = standins.QwenSize(512, 4, 4, 2, 256, vision=standins.SMALL_VISION)
_SIGN = 'A poster headed “夜市” that says "Doors open (7:30)"'
_PROMPTS = (_SIGN, f"{_SIGN} at night", "", "\nafter a blank line", "word " * 600)
_LORA_LAYERS = {
    "qwen25_7b.transformer.model.layers.1.mlp.down_proj": (512, 256),
    "byt5_small.transformer.shared": (1510, 1472),
}


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="glyph-bits-") as name, torch.inference_mode():
        base_dir = Path(name)
        os.environ["GLYPH_ENCODER_CACHE_DIR"] = str(base_dir / "cache")
        import_comfyui(base_dir)
        logging.disable(logging.WARNING)
        _write_files(base_dir / "models")
        for storage, precision in itertools.product(STORAGES, PRECISIONS):
            for case, conditionings in _cases(storage, precision):
                print(f"{storage:<11}{precision:<9}{case:<11}{_digest(conditionings)}")


def _write_files(models: Path) -> None:
    encoders, loras = models / "text_encoders", models / "loras"
    for folder in (encoders, loras):
        folder.mkdir(parents=True, exist_ok=True)
    for storage in STORAGES:
        standins.write_qwen(encoders / f"{storage}.safetensors", _SIZE, storage)
    standins.write_byt5(encoders / "byt5.safetensors")
    standins.write_projector(encoders / "projector.gguf", text_width=_SIZE.width)
    recipes = [
        standins.Recipe(f"text_encoders.{layer}.lora_{half}.weight", shape, 0.1)
        for layer, (rows, columns) in _LORA_LAYERS.items()
        for half, shape in (("up", (rows, 4)), ("down", (4, columns)))
    ]
    lora = {recipe.key: recipe.make(seed=0) for recipe in recipes}
    safetensors.torch.save_file(lora, loras / "lora.safetensors")


def _cases(storage: str, precision: str) -> Iterator[tuple[str, list[Any]]]:
    import nodes

    from ..nodes.encode import GlyphTextEncodeBatch
    from ..nodes.loader import GlyphCLIPLoader

    def load(target: str) -> Any:
        files = f"{storage}.safetensors", "byt5.safetensors"
        return GlyphCLIPLoader.execute(*files, target, precision=precision, cache=False)[0]

    def encode(clip: Any, text: str, **options: object) -> Any:
        return clip.encode_from_tokens_scheduled(clip.tokenize(text, **options))

    clip = load("hunyuan_image")
    yield "prompts", [encode(clip, prompt) for prompt in _PROMPTS]
    yield "batch", GlyphTextEncodeBatch.execute([clip], list(_PROMPTS))[0]
    yield "clip skip", [encode(nodes.CLIPSetLastLayer().set_last_layer(clip, -2)[0], _SIGN)]
    patched = nodes.LoraLoader().load_lora(None, clip, "lora.safetensors", 0, 0.8)[1]
    yield "LoRA", [encode(patched, _SIGN)]
    others = ("hunyuan_image_refiner", "hunyuan_video_15", "qwen_image")
    yield "targets", [encode(load(target), _SIGN) for target in others]
    image = torch.rand(1, 56, 84, 3, generator=torch.Generator().manual_seed(0))
    yield "image", [encode(load("qwen_image"), "make it snow", images=[image])]


def _digest(conditionings: list[Any]) -> str:
    digest = hashlib.sha256()
    for [[text, extras]] in conditionings:
        for tensor in (text, extras.get("conditioning_byt5small", torch.empty(0))):
            digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    main()
