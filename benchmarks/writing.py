"""Generate Text on a CPU, against llama.cpp and against ComfyUI's own encoder."""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from ..devtools import comfy_standins, gguf_standins, quantised_standins
from ..devtools.oracles import relative_error
from ..text_encoders.families import QWEN3_4B
from ..text_encoders.options import Options
from . import peers
from .files import Files
from .in_comfyui import start_comfyui
from .measuring import Peak, Remote, in_own_process, private_bytes, take_turns
from .rows import Row

# ComfyUI's names. The next sizes, 27B and 31B, do not fit into 23 GB beside llama.cpp's copy.
_TITLES = {"QWEN3_4B": "Qwen3-4B", "QWEN35_9B": "Qwen3.5-9B", "GEMMA_4_12B": "Gemma 4 12B"}
_PROMPT, _LONG_PROMPT, _SHORT_PROMPT = 280, 2000, 16  # tokens
_STEPS = 16  # that are timed at once
_QUESTION = 20  # tokens at the end of a prompt, in which the next one differs


class Writer:
    """Ours or ComfyUI's, behind Generate Text's own call. Each wants a process of its own."""

    def __init__(self, path: Path, kind: str, is_ours: bool) -> None:
        self._base_dir = start_comfyui()
        import comfy.sd

        from ..nodes.adapter.loading.loaders import load_type

        process, options = psutil.Process(), Options("lumina2", "comfyui", "balanced", "cpu")
        self._memory = Peak(lambda: private_bytes(process))
        with self._memory, torch.inference_mode(), comfy_standins.told(kind):
            load = partial(load_type, [path], options, False)
            self._clip: Any = load() if is_ours else comfy.sd.load_clip([str(path)])
            if is_ours:
                self.write(_prompt(_SHORT_PROMPT), 2)  # compiles, and reads the file

    def write(self, prompt: list[int], tokens: int) -> list[float]:
        """How long each token was waited for. A stand-in's own choice might be a stop token."""
        times, [name] = [time.perf_counter()], self._clip.tokenize("a")

        def choose(_: object, logits: torch.Tensor, *__: object, **___: object) -> torch.Tensor:
            if len(times) == 1:
                self._logits = logits[0].clone()
            times.append(time.perf_counter())
            return torch.tensor([[300 + len(times)]])

        sampling = mock.patch("comfy.text_encoders.llama.BaseGenerate.sample_token", choose)
        with sampling, torch.inference_mode():
            self._clip.generate({name: [[(each, 1.0) for each in prompt]]}, False, tokens)
        return [end - start for start, end in itertools.pairwise(times)]

    def logits(self) -> Any:
        """Of the first token."""
        return self._logits.numpy()

    def private_bytes(self) -> int:
        """The peak above an idle ComfyUI. Watching it takes time, so this run is not timed."""
        with self._memory:
            self.write(_prompt(_PROMPT), _STEPS)
        return self._memory.rise

    def seconds(self, tokens: str) -> float:
        """For each token after the first."""
        return statistics.mean(self.write(_prompt(_PROMPT), int(tokens) + 1)[1:])


def rows(files: Files, runs: int) -> Iterator[Row]:
    peers.install_llama_cpp(files.folder)
    for storage in ("Q8_0", "Q4_K"):
        yield from against_llama_cpp(files, runs, "QWEN3_4B", storage, 1)
    yield from first_token(files, "Q4_K")  # which llama.cpp reads twice as fast as Q8_0
    for kind in ("QWEN35_9B", "GEMMA_4_12B"):
        yield from against_llama_cpp(files, runs, kind, "Q4_K", 0.8)
        yield from against_load_clip(files, kind)


def against_llama_cpp(
    files: Files, runs: int, kind: str, storage: str, goal: float
) -> Iterator[Row]:
    path, prompt = _file(files, kind, storage), _prompt(_PROMPT)
    with (
        Remote(partial(Writer, path, kind, True)) as ours,
        Remote(partial(peers.LlamaCppWriter, path, _PROMPT + runs * _STEPS)) as peer,
    ):
        memory, _ = ours.call("private_bytes"), peer.call("read", prompt)
        found, expected = (torch.from_numpy(each.call("logits")) for each in (ours, peer))
        seconds, peer_time = take_turns(runs, ours.timer(str(_STEPS)), peer.timer(str(_STEPS)))
    case, is_allowed = f"{_TITLES[kind]}, GGUF {storage}", found > torch.finfo().min
    yield _rate(f"{case}: tokens a second", seconds, "llama.cpp", peer_time, goal)
    # llama.cpp rounds what it multiplies to 8 bits. A wrong tensor gives about 1.
    distance = relative_error(found[is_allowed], expected[is_allowed])
    yield Row.below(f"{case}: distance from llama.cpp's logits", distance, 0.1)
    yield Row.below(f"{case}: private memory", memory / 1e9, 2, "GB")


def first_token(files: Files, storage: str) -> Iterator[Row]:
    path, prompt = _file(files, "QWEN3_4B", storage), _prompt(_LONG_PROMPT)
    with (
        Remote(partial(Writer, path, "QWEN3_4B", True)) as ours,
        Remote(partial(peers.LlamaCppWriter, path, _LONG_PROMPT)) as peer,
    ):
        other = prompt[:-_QUESTION] + prompt[:_QUESTION]
        [seconds] = take_turns(1, lambda: ours.call("write", prompt, 1)[0])
        [again] = take_turns(1, lambda: ours.call("write", other, 1)[0])
        [peer_time] = take_turns(1, lambda: peer.call("read", prompt))
    case = f"Qwen3-4B, GGUF {storage}: first token after {_LONG_PROMPT:,}"
    yield Row.faster(case, seconds, "llama.cpp", peer_time, 1.5)
    yield Row.faster(f"{case}, with a new ending", again, "the first run", seconds, 4)


def against_load_clip(files: Files, kind: str) -> Iterator[Row]:
    """One after the other, for lack of memory. ComfyUI's own encoder is timed for one token."""

    def seconds(is_ours: bool, tokens: int) -> float:
        with Remote(partial(Writer, _file(files, kind, "int8_convrot"), kind, is_ours)) as side:
            write = partial(side.call, "write", _prompt(_SHORT_PROMPT), 1 + tokens)
            return take_turns(1, lambda: statistics.mean(write()[1:]))[0]

    case = f"{_TITLES[kind]}, int8 file: tokens a second"
    yield _rate(case, seconds(True, _STEPS), "Load CLIP", seconds(False, 1), 10)


def _rate(case: str, ours: float, other: str, seconds: float, goal: float) -> Row:
    """From the seconds for each token."""
    ratio, against = seconds / ours, f"{other}, {1 / seconds:.3g}"
    return Row(
        case, f"{1 / ours:.3g}", against, f"{ratio:.2f}×", f"{goal:g}×", ratio >= goal, ratio
    )


def _prompt(tokens: int) -> list[int]:
    return [1000 + number * 37 % 5000 for number in range(tokens)]


def _file(files: Files, kind: str, storage: str) -> Path:
    if kind == "QWEN3_4B":
        return files.qwen(storage, QWEN3_4B)
    name = f"{kind.lower()}_{storage}.{'gguf' if storage.isupper() else 'safetensors'}"
    return files.kept(name, lambda path: in_own_process(partial(_write, path, kind, storage)))


def _write(path: Path, kind: str, storage: str) -> None:
    with start_comfyui(), comfy_standins.told(kind):
        tokens = {"tokenizer_json": comfy_standins.tokenizer_json()}
        model = comfy_standins.empty_model("stable_diffusion", 1, tokens)
        [transformer] = comfy_standins.transformers_of(model)
        if storage.isupper():
            gguf_standins.write_decoder(path, transformer, storage)
        else:
            recipes = comfy_standins.recipes_for(transformer)
            quantised_standins.write_quantised(path, recipes, storage, extras=tokens)
