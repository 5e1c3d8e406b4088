"""What else can run this Qwen on a CPU."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from ..devtools.oracles import hidden_states, reference_qwen
from ..devtools.standins import PUBLISHED_QWEN, QwenSize
from ..text_encoders.architectures import HEAD_SIZE
from ..text_encoders.prompt import tokenize
from . import prompts
from .measuring import seconds_of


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
    """Tokens one at a time after a prompt, with the logits of each and without sampling."""

    def __init__(self, qwen3: Path, prompt: Sequence[int], tokens: int) -> None:
        import llama_cpp

        self._prompt, self._tokens, threads = prompt, tokens, torch.get_num_threads()
        # A stand-in's file does not say this, and Qwen3's differs from llama.cpp's guess.
        sizes = {f"qwen3.attention.{each}_length": HEAD_SIZE for each in ("key", "value")}
        self._model = llama_cpp.Llama(
            str(qwen3),
            n_threads=threads,
            n_threads_batch=threads,
            kv_overrides=sizes,
            verbose=False,
        )
        self._model.eval(prompt)

    def seconds(self) -> float:
        """For each token."""
        self._model.n_tokens, ids = len(self._prompt), self._prompt[: self._tokens]
        return seconds_of(lambda: [self._model.eval([each]) for each in ids]) / len(ids)
