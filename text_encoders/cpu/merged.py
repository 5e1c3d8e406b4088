"""Patches that are not of low rank (DoRA, LoHa, LoKr), merged once for all tokens of a text."""

import contextlib
import mmap
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import GlyphEncoderError
from ..models.runner import Runner
from ..weights import StoredTensor

MOST_BYTES = 2_000_000_000  # of private memory. The rest is mapped from a temporary file
_BLOCK = 32  # values of Q8_0 that share a step
_ALIGNMENT = 64


def merge_all(
    weights: Iterable[StoredTensor],
    runner: Runner,
    is_exact: bool,
    folder: Path,
    after_each: Callable[[], object],
) -> dict[StoredTensor, StoredTensor]:
    """A patched copy of each matrix that the runner would otherwise merge for every matmul."""
    merged, spans, held, file = {}, {}, 0, None
    try:
        with contextlib.ExitStack() as stack:
            for weight in (each for each in weights if _needs_merging(each, runner)):
                merged[weight] = stored = _rounded(runner.patched(weight), weight, is_exact)
                if (held := held + stored.data.nbytes) > MOST_BYTES:
                    if file is None:
                        folder.mkdir(parents=True, exist_ok=True)
                        file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    start = file.seek(file.tell() + -file.tell() % _ALIGNMENT)
                    spans[weight] = slice(start, start + file.write(_bytes(stored.data)))
                    merged[weight] = replace(stored, data=stored.data.to("meta"))
                after_each()
            if file is None:
                return merged
            file.flush()
            # The file lasts as long as its mapping does.
            mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    except OSError as error:
        raise GlyphEncoderError(
            f"The merged LoRA weights cannot be stored in {folder}: {error.strerror or error}. "
            "Free some space on that disk, or use a plain LoRA."
        ) from error
    for weight, span in spans.items():
        like = merged[weight].data
        merged[weight] = replace(
            merged[weight], data=mapped[span].view(like.dtype).view(like.shape)
        )
    return merged


def _needs_merging(weight: StoredTensor, runner: Runner) -> bool:
    patch = runner.overlay.patches.get(weight) if len(weight.shape) == 2 else None
    return patch is not None and patch.low_rank(weight.shape, runner.fetch_patch) is None


def _rounded(values: Tensor, original: StoredTensor, is_exact: bool) -> StoredTensor:
    """No more coarsely than ComfyUI, which rounds a merged weight to the type of its file."""
    shape, dtype = original.shape, original.data.dtype
    if is_exact or shape[1] % _BLOCK:
        return StoredTensor(values.contiguous(), shape)
    if dtype.itemsize > 1:
        return StoredTensor(values.to(dtype).contiguous(), shape)
    blocks = values.reshape(-1, _BLOCK)
    steps = (blocks.abs().amax(1, keepdim=True) / 127).half().clamp_min_(2**-24)
    levels = (blocks / steps).round_().clamp_(-127, 127).to(torch.int8)
    data = torch.cat([steps.view(torch.uint8), levels.view(torch.uint8)], dim=1)
    return StoredTensor(data.view(shape[0], -1), shape, ggml_type="Q8_0")


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data
