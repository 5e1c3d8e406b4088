"""What else can run this Qwen on a CPU, and what the CPU can do at best."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from ..devtools.oracles import hidden_states, reference_qwen
from ..devtools.standins import PUBLISHED_QWEN, QwenSize
from ..text_encoders.architectures import HEAD_SIZE
from ..text_encoders.cpu import compiled
from ..text_encoders.prompt import tokenize
from . import prompts
from .measuring import seconds_of, take_turns

# rows, inner size, columns: squares, and Qwen's largest matrix as either operand
_RATE_SHAPES = ((2048, 2048, 2048), (4096, 4096, 4096), (18944, 3584, 256), (256, 3584, 18944))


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


def llama_cpp_is_avx2() -> bool:
    """Whether it was built with AVX2 and nothing newer, as `-DGGML_NATIVE=OFF` does."""
    import llama_cpp

    features = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    return "AVX2" in features and not any(re.search("512|VNNI|AMX", each) for each in features)


class BareProducts:
    """Nothing but bf16 products, of the shape that this CPU is best at."""

    def __init__(self, flops: float) -> None:
        self._flops = flops
        products = {_product(*shape): 2 * math.prod(shape) for shape in _RATE_SHAPES}
        self._product = min(
            products, key=lambda each: min(seconds_of(each) for _ in range(5)) / products[each]
        )
        self._flops_each = products[self._product]

    def seconds(self) -> float:
        """For that many operations, so that it runs about as long as what it is compared with."""
        count = math.ceil(self._flops / self._flops_each)
        total = sum(seconds_of(self._product) for _ in range(count))
        return total * self._flops / (count * self._flops_each)


def attention_seconds(rows: int, keys: int, runs: int) -> list[float]:
    """The compiled kernel's and torch's, for one block, with the heads grouped as Qwen has them."""
    size = PUBLISHED_QWEN
    grouped = rows * size.heads // size.kv_heads
    queries, seen = (torch.randn(1, size.kv_heads, count, HEAD_SIZE) for count in (grouped, keys))
    inputs = queries, seen, seen.clone(), torch.zeros(1, 1, grouped, keys)
    kernels = compiled.attend, torch.nn.functional.scaled_dot_product_attention
    return take_turns(runs, *(partial(seconds_of, partial(each, *inputs)) for each in kernels))


def _product(rows: int, inner: int, columns: int) -> Callable[[], object]:
    left, right = torch.randn(rows, inner).bfloat16(), torch.randn(columns, inner).bfloat16()
    return partial(torch.mm, left, right.t(), out=left.new_empty(rows, columns))
