"""What else can run these models on a CPU."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ..devtools.oracles import hidden_states, reference_qwen
from ..devtools.standins import PUBLISHED_QWEN, QwenSize
from ..text_encoders.prompt import tokenize
from . import prompts
from .measuring import seconds_of

_LLAMA_CPP = "llama-cpp-python==0.3.38"


class Transformers:
    """Unpadded bf16, as the vendor calls it, without ByT5."""

    def __init__(
        self, qwen: Path, size: QwenSize = PUBLISHED_QWEN, target: str = "hunyuan_image"
    ) -> None:
        self._model = reference_qwen(safetensors.torch.load_file(qwen), size)
        self._ids = tokenize(prompts.usual(target), target).qwen_ids

    def seconds(self) -> float:
        return seconds_of(lambda: hidden_states(self._model, self._ids, -3))


class LlamaCpp:
    """At its best: the template's keys stay cached, only the last row is output, and no ByT5."""

    def __init__(self, qwen: Path) -> None:
        import llama_cpp

        self._tokens, threads = tokenize(prompts.usual()), torch.get_num_threads()
        self._model = llama_cpp.Llama(
            str(qwen), n_threads=threads, n_threads_batch=threads, verbose=False
        )
        self._model.eval(self._tokens.qwen_ids[: self._tokens.crop])

    def seconds(self) -> float:
        self._model.n_tokens = self._tokens.crop
        return seconds_of(lambda: self._model.eval(self._tokens.qwen_ids[self._tokens.crop :]))


class LlamaCppWriter:
    """With its program's defaults, and with the logits of each token but without sampling."""

    def __init__(self, path: Path, rows: int) -> None:
        import llama_cpp

        threads = torch.get_num_threads()
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
        self._model = llama_cpp.Llama(str(path), n_ctx=rows, verbose=False, **options)
        self._model.eval([0])  # reads the file

    def read(self, prompt: Sequence[int]) -> float:
        """The seconds until the first token's logits."""
        self._model.reset()
        return seconds_of(lambda: self._model.eval(prompt))

    def logits(self) -> Any:
        import llama_cpp

        found = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
        return np.ctypeslib.as_array(found, (self._model.n_vocab(),)).copy()

    def seconds(self, tokens: str) -> float:
        """For each of so many more tokens."""
        ids = range(300, 300 + int(tokens))
        return seconds_of(lambda: [self._model.eval([each]) for each in ids]) / len(ids)


def install_llama_cpp(folder: Path) -> None:
    """Beside the stand-ins, unless it is there. pip compiles it for this CPU, in some minutes.

    conda-forge's build would flatter us: it uses no AVX2.
    """
    sys.path.append(str(target := folder / "llama-cpp-python"))  # which a `Remote` inherits
    if importlib.util.find_spec("llama_cpp") is None:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(target)]
        subprocess.run([*install, "--no-deps", _LLAMA_CPP, "diskcache"], check=True)
        importlib.invalidate_caches()
