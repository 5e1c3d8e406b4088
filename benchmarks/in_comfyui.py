"""Our encoder or core's, behind stock `CLIPTextEncode` in a real ComfyUI on the CPU."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from ..devtools.host import import_comfyui
from ..text_encoders.options import Options
from . import prompts
from .measuring import Peak, private_bytes, seconds_of


@dataclass(frozen=True)
class Findings:
    private_bytes: int  # the peak above an idle ComfyUI, loading included
    text: np.ndarray[Any, Any]  # Qwen's output for the last prompt
    arithmetic: str


class Side:
    """ComfyUI is imported once a process, so each wants one of its own."""

    def __init__(self, qwen: Path, byt5: Path, precision: str | None) -> None:
        """A `precision` of None means core."""
        self._base_dir = tempfile.TemporaryDirectory(prefix="glyph-benchmark-")
        import_comfyui(Path(self._base_dir.name), ["--cpu"])
        import comfy.sd

        import nodes

        from ..nodes.adapter.loading import load_clip

        logging.disable(logging.WARNING)
        self._node, self._precision, self._arithmetic = nodes.CLIPTextEncode(), precision, ""
        self._watched: set[str] = set()
        process = psutil.Process()
        with Peak(lambda: private_bytes(process)) as self._memory, torch.inference_mode():
            if precision:
                options = Options("hunyuan_image", "standard", precision, "cpu")
                clip = load_clip([qwen, byt5], options, cache=False)
                [(_, first)] = clip.encode_together([clip.tokenize("a first prompt")])
                self._arithmetic = first.arithmetic
            else:
                kind = comfy.sd.CLIPType.HUNYUAN_IMAGE
                clip = comfy.sd.load_clip([str(qwen), str(byt5)], clip_type=kind)
        self._clip = clip

    def seconds(self, job: str) -> float:
        """A job is a number of tokens, or a name in `_prepare`."""
        # Watching memory takes a little time, so only a job's first run is watched.
        watch = nullcontext() if job in self._watched else self._memory
        self._watched.add(job)
        with watch, torch.inference_mode():
            return seconds_of(self._prepare(job))

    def findings(self) -> Findings:
        return Findings(self._memory.rise, self._text.numpy(), self._arithmetic)

    def _prepare(self, job: str) -> Callable[[], object]:
        clip = self._clip
        if self._precision:
            clip.cond_stage_model.engine.beginnings.recent.clear()
        if job == "batch":
            return lambda: clip.encode_together(list(map(clip.tokenize, prompts.short_ones())))
        if job == "one by one":
            return lambda: list(map(self._encode, prompts.short_ones()))
        if job == "edit":
            before, prompt = prompts.before_and_after_an_edit()
            self._encode(before)
        elif job == "longest":
            prompt = prompts.longest()
        else:
            prompt = prompts.of_length(int(job)) if int(job) else ""
        return lambda: self._encode(prompt)

    def _encode(self, prompt: str) -> None:
        [[[self._text, _]]] = self._node.encode(self._clip, prompt)
