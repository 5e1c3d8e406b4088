"""Our encoder or core's, behind the stock encode nodes in a real ComfyUI on the CPU."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from ..devtools.host import import_comfyui
from ..devtools.oracles import relative_error
from ..text_encoders.options import Options
from ..text_encoders.prompt import TARGETS
from . import prompts
from .files import Files
from .measuring import Peak, Remote, private_bytes, seconds_of
from .rows import Row


@dataclass(frozen=True)
class Findings:
    private_bytes: int  # the peak above an idle ComfyUI, loading included
    text: np.ndarray[Any, Any]  # Qwen's output for the last prompt
    arithmetic: str
    load_seconds: float


def start_comfyui() -> "tempfile.TemporaryDirectory[str]":
    base_dir = tempfile.TemporaryDirectory(prefix="glyph-benchmark-")
    import_comfyui(Path(base_dir.name), ["--cpu"])
    logging.disable(logging.WARNING)
    return base_dir


class Side:
    """ComfyUI is imported once a process, so each wants one of its own."""

    def __init__(
        self, qwen: Path, byt5: Path | None, precision: str | None, target: str, is_twin: bool
    ) -> None:
        """A `precision` of None means core. For it and the twin, `target` may be a stock `type`."""
        self._base_dir = start_comfyui()
        import nodes

        self._node, self._precision, self._arithmetic = nodes.CLIPTextEncode(), precision, ""
        self._target = target
        paths = [path for path in (qwen, byt5) if path]
        process = psutil.Process()
        with Peak(lambda: private_bytes(process)) as self._memory, torch.inference_mode():
            self._load_seconds = seconds_of(lambda: self._load(paths, is_twin))
            if precision:
                [first] = self._clip.encode_together([self._clip.tokenize("a first prompt")])
                assert first.status is not None, first.notices
                self._arithmetic = first.status.arithmetic

    def seconds(self, job: str) -> float:
        """A job is a number of tokens, or a name in `_prepare`."""
        with torch.inference_mode():
            return self._memory.timed(self._prepare(job), job)

    def findings(self) -> Findings:
        return Findings(self._memory.rise, self._text.numpy(), self._arithmetic, self._load_seconds)

    def _load(self, paths: list[Path], is_twin: bool) -> None:
        import comfy.sd

        kind = TARGETS[self._target].loader_types[0] if self._target in TARGETS else self._target
        if self._precision is None:
            clip_type = comfy.sd.CLIPType[kind.upper()]
            self._clip = comfy.sd.load_clip(list(map(str, paths)), clip_type=clip_type)
            return
        from ..nodes.adapter.loading.loaders import (  # a first load pays for this
            load_target,
            load_type,
        )

        if is_twin:
            self._clip = load_type(paths, Options(kind, "comfyui", self._precision, "cpu"), False)
        else:
            options = Options(self._target, "standard", self._precision, "cpu")
            self._clip = load_target(paths, options, cache=False)

    def _prepare(self, job: str) -> Callable[[], object]:
        clip = self._clip
        engines: list[Any] = clip.encoder.engines if self._precision else []
        for engine in engines[:1]:
            engine.prefixes.recent.clear()
        if job == "batch":
            return lambda: clip.encode_together(list(map(clip.tokenize, prompts.short_ones())))
        if job == "one by one":
            return lambda: list(map(self._encode, prompts.short_ones()))
        if job in ("picture", "instruction"):
            if job == "picture" and engines:
                engines[0].prefixes.pictures.clear()
                for tower in engines[1:]:  # which is opened at the first picture
                    tower.memory.clear()
            return lambda: self._edit(prompts.INSTRUCTIONS[job == "instruction"])
        if job.startswith(("edit ", "edited ")):  # with the earlier wording encoded, or afresh
            before, prompt = prompts.before_and_after_an_edit(int(job.split()[1]))
            if job.startswith("edit "):
                self._encode(before)
        elif job == "longest":
            prompt = prompts.longest()
        else:
            counted_as = self._target if self._target in TARGETS else "hunyuan_image"
            prompt = prompts.of_length(int(job), target=counted_as)
        return lambda: self._encode(prompt)

    def _encode(self, prompt: str) -> None:
        [[[self._text, _]]] = self._node.encode(self._clip, prompt)

    def _edit(self, instruction: str) -> None:
        from comfy_extras.nodes_qwen import TextEncodeQwenImageEditPlus

        clip, generator = self._clip, torch.Generator().manual_seed(0)
        picture = torch.rand(1, 1024, 1024, 3, generator=generator)
        if self._target == "qwen_image":
            [[self._text, _]] = TextEncodeQwenImageEditPlus.execute(
                clip, instruction, image1=picture
            )[0]
        else:  # what MiniMax H3's nodes call
            self._text = clip.encode_from_tokens(clip.tokenize(instruction, images=[picture]))


def side(
    files: Files,
    qwen: Path,
    byt5: Path | None,
    precision: str | None,
    target: str = "hunyuan_image",
    variables: Mapping[str, str] | None = None,
    is_twin: bool = False,
) -> Remote:
    build = partial(Side, qwen, byt5, precision, target, is_twin)
    return Remote(build, {"GLYPH_ENCODER_CACHE_DIR": str(files.folder), **(variables or {})})


def error_and_memory(
    case: str, ours: Findings, core: Findings, tolerance: float | None, gigabytes: float = 1.5
) -> Iterator[Row]:
    if tolerance is not None:
        error = relative_error(torch.from_numpy(ours.text), torch.from_numpy(core.text))
        yield Row.below(f"{case}: distance from core", error, tolerance)
    against = f"core, {core.private_bytes / 1e9:.1f} GB"
    yield Row.below(f"{case}: private memory", ours.private_bytes / 1e9, gigabytes, "GB", against)
