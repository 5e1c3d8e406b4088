"""Wan's UMT5 and LTX's Gemma 3, behind the twin loaders."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from ..devtools import standins
from ..devtools.oracles import relative_error
from ..devtools.resizing import resized
from ..text_encoders.families import GEMMA3, UMT5, Family
from ..text_encoders.options import Options
from .files import Files
from .in_comfyui import start_comfyui
from .measuring import LONG_RUNS, Peak, Remote, private_bytes, take_turns
from .rows import Row

_TOKENS = 100
GEMMA_BLOCKS = 8  # with all 48, one encode by core takes five minutes on two cores
PROJECTION = (4096, 2048)


class Side:
    def __init__(self, paths: list[Path], kind: str, is_ours: bool) -> None:
        self._base_dir = start_comfyui()
        import comfy.sd

        from ..nodes.adapter.loading.loaders import load_type

        process = psutil.Process()
        self._memory = Peak(lambda: private_bytes(process))
        with (
            self._memory,
            torch.inference_mode(),
            resized({"num_hidden_layers": GEMMA_BLOCKS}, {}),
        ):
            if is_ours:
                self._clip = load_type(paths, Options(kind, "comfyui", "balanced", "cpu"), False)
                [first] = self._clip.encode_together([self._clip.tokenize("a first prompt")])
                assert first.status is not None, first.notices
            else:
                clip_type = comfy.sd.CLIPType[kind.upper()]
                self._clip = comfy.sd.load_clip(list(map(str, paths)), clip_type=clip_type)
        self._prompt, self._is_ours = _prompt_for(self._clip), is_ours

    def seconds(self) -> float:
        for engine in self._clip.encoder.engines if self._is_ours else ():
            if hasattr(engine, "prefixes"):
                engine.prefixes.clear()
        with torch.inference_mode():
            return self._memory.timed(self._encode)

    def findings(self) -> tuple[int, Any]:
        return self._memory.rise, self._text.numpy()

    def _encode(self) -> None:
        self._text = self._clip.encode(self._prompt)


def rows(files: Files, runs: int) -> Iterator[Row]:
    yield from _compared("Wan, fp8 file", wan_files(files), "wan", runs, 10, 1)
    case = f"LTX, fp8 file, {GEMMA_BLOCKS} of 48 blocks and their projection on both sides"
    yield from _compared(case, ltx_files(files), "ltxv", runs, 15, 0.5)


def wan_files(files: Files) -> list[Path]:
    return [_kept(files, "umt5", UMT5)]


def ltx_files(files: Files) -> list[Path]:
    recipes = projection_recipes(GEMMA_BLOCKS, PROJECTION)
    return [
        _kept(files, f"gemma3_{GEMMA_BLOCKS}_blocks", GEMMA3, blocks=GEMMA_BLOCKS),
        files.kept(
            f"ltx_projection_{GEMMA_BLOCKS}_blocks.safetensors",
            lambda path: standins.write_safetensors(path, recipes, "bf16", 0),
        ),
    ]


def _kept(files: Files, name: str, family: Family, **sizes: int) -> Path:
    recipes, extras = standins.recipes_of(family, **sizes), _tokenizer(family)
    write = partial(standins.write_safetensors, recipes=recipes, storage="fp8_scaled", seed=0)
    return files.kept(f"{name}_fp8_scaled.safetensors", partial(write, extras=extras))


def _compared(
    case: str, paths: list[Path], kind: str, runs: int, goal: float, most_gb: float
) -> Iterator[Row]:
    with ExitStack() as stack:
        sides = [stack.enter_context(Remote(partial(Side, paths, kind, o))) for o in (True, False)]
        seconds, core_time = take_turns(min(runs, LONG_RUNS), *(each.timer() for each in sides))
        (memory, found), (core_memory, expected) = (each.call("findings") for each in sides)
    yield Row.faster(f"{case}, {_TOKENS} tokens", seconds, "core", core_time, goal)
    error = relative_error(torch.from_numpy(found), torch.from_numpy(expected))
    yield Row.below(f"{case}: distance from core", error, 0.03)
    name, against = f"{case}: private memory", f"core, {core_memory / 1e9:.1f} GB"
    yield Row.below(name, memory / 1e9, most_gb, "GB", against)


def _tokenizer(family: Family) -> dict[str, torch.Tensor]:
    return {"spiece_model": standins.spiece_model(family)}


def projection_recipes(blocks: int, widths: tuple[int, int]) -> list[standins.Recipe]:
    inputs = GEMMA3.architecture.published["width"] * (blocks + 1)
    return [
        standins.Recipe(
            f"text_embedding_projection.{kind}_aggregate_embed.{name}", shape, inputs**-0.5
        )
        for kind, width in zip(("video", "audio"), widths, strict=True)
        for name, shape in (("weight", (width, inputs)), ("bias", (width,)))
    ]


def _prompt_for(clip: Any) -> str:
    def length(prompt: str) -> int:
        [[section]] = clip.tokenize(prompt).values()
        return sum(token != 0 for token, _ in section)

    text = "a red fox runs over the snow " * _TOKENS
    return next(text[:end] for end in range(len(text)) if length(text[:end]) >= _TOKENS)
