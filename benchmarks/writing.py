"""Generate Text on a CPU, with a system prompt of 300 tokens."""

import importlib.util
import itertools
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from ..devtools.host import import_comfyui
from ..text_encoders.families import QWEN3_4B, QWEN3VL_4B
from ..text_encoders.options import Options
from ..text_encoders.prompt import get_target, tokenize
from . import peers, prompts
from .files import Files
from .measuring import Peak, Remote, private_bytes, take_turns
from .rows import Row

_SYSTEM_TOKENS, _WRITTEN = 300, 128
_CORE_WRITTEN = 3  # all of them would take the built-in encoder half an hour
_STEPS = 16  # that are timed at once, beside llama.cpp


class Writer:
    """Ours or core's, behind the stock node. Each wants a process of its own."""

    def __init__(self, qwen: Path, target: str, is_ours: bool) -> None:
        self._base_dir = tempfile.TemporaryDirectory(prefix="glyph-benchmark-")
        import_comfyui(Path(self._base_dir.name), ["--cpu"])
        import comfy.sd
        from comfy_extras.nodes_textgen import TextGenerate

        from ..nodes.adapter.loading.loaders import load_target

        logging.disable(logging.WARNING)
        self._node, process = TextGenerate, psutil.Process()
        with Peak(lambda: private_bytes(process)) as self._memory, torch.inference_mode():
            if is_ours:
                self._clip = load_target(
                    [qwen], Options(target, "standard", "balanced", "cpu"), False
                )
                self.write("Nothing of this is kept", 2)  # compiles, and reads the file
            else:
                kind = comfy.sd.CLIPType[get_target(target).loader_types[0].upper()]
                self._clip = comfy.sd.load_clip([str(qwen)], clip_type=kind)

    def write(self, prompt: str, tokens: int) -> list[float]:
        """How long each token was waited for."""
        from comfy.text_encoders.llama import BaseGenerate

        sample, times = BaseGenerate.sample_token, [time.perf_counter()]

        def timed(*arguments: Any, **options: Any) -> Any:
            times.append(time.perf_counter())
            return sample(*arguments, **options)

        with mock.patch.object(BaseGenerate, "sample_token", timed), torch.inference_mode():
            self._node.execute(self._clip, prompt, tokens, {"sampling_mode": "off"})
        assert len(times) == tokens + 1, "The stand-in wrote a stop token."
        return [end - start for start, end in itertools.pairwise(times)]

    def private_bytes(self, prompt: str) -> int:
        """The peak above an idle ComfyUI. Watching it takes time, so this run is not timed."""
        with self._memory:
            self.write(prompt, _WRITTEN)
        return self._memory.rise

    def seconds(self, prompt: str) -> float:
        """For each token after the first."""
        return statistics.mean(self.write(prompt, _STEPS + 1)[1:])


def rows(files: Files, runs: int) -> Iterator[Row]:
    system = prompts.of_length(_SYSTEM_TOKENS, target="krea2")
    first, second, third = (f"{system}\n\n{each}" for each in prompts.short_ones()[::4][:3])
    fp8, case = files.qwen("fp8_scaled", QWEN3VL_4B), "Writing, Qwen3-VL-4B, fp8 file"
    with Remote(partial(Writer, fp8, "krea2", True)) as ours:
        waits, [again] = ours.call("write", first, _WRITTEN), ours.call("write", second, 1)
        memory = ours.call("private_bytes", third)
    with Remote(partial(Writer, fp8, "krea2", False)) as core:
        prefill, *steps = core.call("write", first, _CORE_WRITTEN)
    against = f"core, reckoned from its prefill and the quicker of {len(steps)} more tokens"
    whole = prefill + min(steps) * (_WRITTEN - 1)
    yield Row.faster(f"{case}: {_WRITTEN} tokens", sum(waits), against, whole, 4)
    yield Row.faster(f"{case}: first token", waits[0], "core", prefill)
    yield Row.faster(f"{case}: first token of a second run", again, "the first run", waits[0], 4)
    yield Row.below(f"{case}: private memory", memory / 1e9, 1, "GB")

    if importlib.util.find_spec("llama_cpp") is None:
        yield Row("Writing, GGUF", "not measured: llama-cpp-python is not installed")
        return
    # It has the decoder of Qwen3-VL-4B, and older builds of llama.cpp know it too.
    for storage in ("Q4_K", "Q8_0"):
        path, ids = files.qwen(storage, QWEN3_4B), tokenize(first, "z_image").qwen_ids
        with (
            Remote(partial(Writer, path, "z_image", True)) as ours,
            Remote(partial(peers.LlamaCppWriter, path, ids, _STEPS)) as peer,
        ):
            seconds, peer_time = take_turns(min(runs, 3), ours.timer(first), peer.timer())
        case = f"Writing, Qwen3-4B, GGUF {storage}: {_STEPS} tokens after the first"
        yield Row.faster(case, seconds * _STEPS, "llama.cpp", peer_time * _STEPS)
