"""Our encoder and core's, each behind stock `CLIPTextEncode` in a real ComfyUI on the CPU.

ComfyUI is imported once a process, so each function here wants one of its own.
"""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from ..devtools.host import import_comfyui
from . import prompts
from .measuring import Peak, best_seconds, private_bytes


@dataclass(frozen=True)
class Side:
    seconds: dict[str, float]  # by job
    private_bytes: int  # the peak above an idle ComfyUI, loading included
    text: np.ndarray[Any, Any]  # Qwen's output for the last prompt
    arithmetic: str


def measure(qwen: Path, byt5: Path, precision: str | None, jobs: Sequence[str], runs: int) -> Side:
    """A `precision` of None means core. A job is a number of tokens, or a name in `_job`."""
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as base_dir, torch.inference_mode():
        import_comfyui(Path(base_dir), ["--cpu"])
        import comfy.sd

        import nodes

        from ..nodes.adapter.loading import load_clip

        logging.disable(logging.WARNING)
        last: list[Any] = []

        def encode(prompt: str) -> None:
            last[:] = nodes.CLIPTextEncode().encode(clip, prompt)[0][0]

        def forget() -> None:
            if precision:
                clip.cond_stage_model.combined.runner.recent.clear()

        process = psutil.Process()
        with Peak(lambda: private_bytes(process)) as memory:
            if precision:
                clip = load_clip([qwen, byt5], "hunyuan_image", "standard", precision, "cpu", False)
                [(_, first)] = clip.encode_together([clip.tokenize("the template")])
            else:
                kind = comfy.sd.CLIPType.HUNYUAN_IMAGE
                clip = comfy.sd.load_clip([str(qwen), str(byt5)], clip_type=kind)
            seconds = {job: best_seconds(*_job(job, clip, encode, forget, runs)) for job in jobs}
        return Side(seconds, memory.rise, last[0].numpy(), first.arithmetic if precision else "")


def _job(
    name: str, clip: Any, encode: Callable[[str], None], forget: Callable[[], None], runs: int
) -> tuple[Callable[[], object], int, Callable[[], object]]:
    """The work, how often to run it, and what to do before each run."""
    if name == "edit":
        before, after = prompts.before_and_after_an_edit()

        def start_over() -> None:
            forget()
            encode(before)

        return lambda: encode(after), runs, start_over
    if name == "batch":
        short = prompts.short_ones()
        return lambda: clip.encode_together(list(map(clip.tokenize, short))), runs, forget
    if name == "one by one":
        return lambda: list(map(encode, prompts.short_ones())), runs, forget
    if name == "longest":
        prompt = prompts.longest()
    else:
        prompt = prompts.of_length(int(name)) if int(name) else ""
    return lambda: encode(prompt), runs, forget
