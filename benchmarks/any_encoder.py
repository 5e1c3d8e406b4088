"""Encoders that run on ComfyUI's own forward, and our own models against an earlier release."""

import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from ..devtools import comfy_standins
from ..devtools.links import ROOT
from ..devtools.oracles import relative_error
from ..text_encoders.families import QWEN3_4B
from ..text_encoders.options import Options
from . import others
from .files import Files
from .in_comfyui import side, start_comfyui
from .measuring import (
    LONG_RUNS,
    Peak,
    Remote,
    in_own_process,
    private_bytes,
    take_turns,
)
from .rows import Row

_TOKENS = 100
RELEASE = "88c3802"  # 0.3.0
# ComfyUI's names for them. Alone, Gemma 4 only generates, so its prompt ends in the first token.
_MODELS = {"QWEN35_4B": "Qwen3.5-4B", "GEMMA_4_E2B": "Gemma 4 E2B, to its first token"}


class Side:
    def __init__(self, path: Path, kind: str, is_ours: bool) -> None:
        self._base_dir = start_comfyui()
        import comfy.sd

        from ..nodes.adapter.loading.loaders import load_type

        process, self._generates = psutil.Process(), "GEMMA" in kind
        self._memory = Peak(lambda: private_bytes(process))
        with self._memory, torch.inference_mode(), comfy_standins.told(kind):
            options = Options("stable_diffusion", "comfyui", "balanced", "cpu")
            load = partial(load_type, [path], options, False)
            self._clip: Any = load() if is_ours else comfy.sd.load_clip([str(path)])
            text = "a red fox runs over the snow " * _TOKENS
            prompts = (self._clip.tokenize(text[:end]) for end in range(len(text)))
            self._tokens = next(it for it in prompts if len(next(iter(it.values()))[0]) >= _TOKENS)
            if is_ours:  # which compiles the kernels
                self._encode()

    def seconds(self) -> float:
        with torch.inference_mode():
            return self._memory.timed(self._encode)

    def findings(self) -> tuple[int, Any]:
        return self._memory.rise, self._result.numpy()

    def _encode(self) -> None:
        if not self._generates:
            self._result = self._clip.encode_from_tokens(self._tokens)
            return

        def keep(_: object, logits: torch.Tensor, *__: object, **___: object) -> torch.Tensor:
            self._result = logits.clone()
            return logits.argmax(dim=-1, keepdim=True)

        with mock.patch("comfy.text_encoders.llama.BaseGenerate.sample_token", keep):
            self._clip.generate(self._tokens, False, 1)


def rows(files: Files, runs: int) -> Iterator[Row]:
    for kind, title in _MODELS.items():
        path = files.kept(
            f"{kind.lower()}_bf16.safetensors",
            lambda path, kind=kind: in_own_process(partial(_write, path, kind)),  # type: ignore[misc]
        )
        with ExitStack() as stack:
            sides = [
                stack.enter_context(Remote(partial(Side, path, kind, o))) for o in (True, False)
            ]
            seconds, core_time = take_turns(min(runs, LONG_RUNS), *(it.timer() for it in sides))
            (memory, found), (core_memory, expected) = (each.call("findings") for each in sides)
        case = f"{title}, bf16 file"
        yield Row.faster(f"{case}, {_TOKENS} tokens", seconds, "core", core_time, 5)
        error = relative_error(torch.from_numpy(found), torch.from_numpy(expected))
        yield Row.below(f"{case}: distance from core", error, 0.03)
        against = f"core, {core_memory / 1e9:.1f} GB"
        yield Row.below(f"{case}: private memory", memory / 1e9, 1, "GB", against)
    yield from _against_the_release(files, runs)


def _against_the_release(files: Files, runs: int) -> Iterator[Row]:
    def fp8(target: str, byt5: Path | None) -> Remote:
        return side(files, files.qwen("fp8_scaled"), byt5, "balanced", target)

    def other(paths: list[Path], kind: str) -> Remote:
        return Remote(partial(others.Side, paths, kind, True))

    cases: dict[str, tuple[Callable[[], Remote], tuple[str, ...]]] = {
        "Z-Image": (
            lambda: side(files, files.qwen("bf16", QWEN3_4B), None, "balanced", "z_image"),
            ("62",),
        ),
        "Wan": (lambda: other(others.wan_files(files), "wan"), ()),
        "LTX": (lambda: other(others.ltx_files(files), "ltxv"), ()),
        "HunyuanImage": (lambda: fp8("hunyuan_image", files.byt5()), ("62",)),
        "A new edit instruction": (lambda: fp8("qwen_image", None), ("instruction",)),
    }
    with released_tree() as tree:
        for case, (start, job) in cases.items():
            with ExitStack() as stack:
                ours = stack.enter_context(start())
                with mock.patch.object(sys, "path", [str(tree.parent), *sys.path]):  # a child's too
                    released = stack.enter_context(start())
                timers = [each.timer(*job) for each in (ours, released)]
                seconds, before = take_turns(2 * runs, *timers)
                yield Row.within(case, seconds, RELEASE, before, 1.1)
                if case == "LTX":
                    memory, earlier = (it.call("findings")[0] / 1e9 for it in (ours, released))
                    against = f"{RELEASE}, {earlier:.2f} GB"
                    yield Row.below("LTX: private memory", memory, 0.5, "GB", against)


def _write(path: Path, kind: str) -> None:
    with start_comfyui(), comfy_standins.told(kind):
        tokens = {"tokenizer_json": comfy_standins.tokenizer_json()}
        model = comfy_standins.empty_model("stable_diffusion", 1, tokens)
        comfy_standins.write(path, comfy_standins.transformers_of(model)[0], "bf16", tokens)


@contextmanager
def released_tree() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="glyph-release-") as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tree:
            tree.extractall(Path(folder, "glyph_encoder"), filter="data")
        yield Path(folder, "glyph_encoder")
