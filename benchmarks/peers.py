"""What else can run this Qwen on a CPU, and what the CPU can do at best."""

from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from ..devtools.oracles import hidden_states, reference_qwen
from ..devtools.standins import PUBLISHED_QWEN
from ..text_encoders.prompt import tokenize
from . import prompts
from .measuring import best_seconds

# rows, inner size, columns: squares, and Qwen's largest matrix as either operand
_RATE_SHAPES = ((2048, 2048, 2048), (4096, 4096, 4096), (18944, 3584, 256), (256, 3584, 18944))


def transformers_seconds(qwen: Path, runs: int) -> float:
    """Unpadded bf16, as the vendor calls it, without ByT5."""
    model = reference_qwen(safetensors.torch.load_file(qwen), PUBLISHED_QWEN)
    ids = tokenize(prompts.usual()).qwen_ids
    return best_seconds(lambda: hidden_states(model, ids, -3), runs)


def llama_cpp_seconds(qwen: Path, runs: int) -> float:
    """At its best: the template's keys stay cached, only the last row is output, and no ByT5."""
    import llama_cpp

    tokens, threads = tokenize(prompts.usual()), torch.get_num_threads()
    model = llama_cpp.Llama(str(qwen), n_threads=threads, n_threads_batch=threads, verbose=False)
    model.eval(tokens.qwen_ids[: tokens.crop])

    def back_to_the_template() -> None:
        model.n_tokens = tokens.crop

    return best_seconds(
        lambda: model.eval(tokens.qwen_ids[tokens.crop :]), runs, back_to_the_template
    )


def bf16_flops() -> float:
    """The highest rate of torch's bf16 products on any of several shapes."""
    rates = []
    for rows, inner, columns in _RATE_SHAPES:
        left, right = torch.randn(rows, inner).bfloat16(), torch.randn(columns, inner).bfloat16()
        out = left.new_empty(rows, columns)
        seconds = best_seconds(partial(torch.mm, left, right.t(), out=out), runs=5)
        rates.append(2 * rows * inner * columns / seconds)
    return max(rates)
