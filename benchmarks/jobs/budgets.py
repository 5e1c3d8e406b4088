"""What the GPU runner may take of VRAM, launches and copies, at the published sizes. All counts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...devtools.fake_gpu import GPU
from ...text_encoders.gpu import matmul
from ...text_encoders.weights import StoredTensor
from ...text_encoders.weights.gguf_blocks import packed_shape
from .. import prompts
from ..counting import Counter, Setting, hollow_card
from ..meter import Counts, metering
from ..rows import Row
from .beside_load_clip import GGUF_TRAFFIC
from .simulation import comfyui

_GB = 1e9
_EACH_WEIGHT_ONCE = 6.7  # GB: the 26 blocks of the fp8 file that are read, and ByT5
_ACTIVATIONS = 10  # MB, with the template's keys and values
# Qwen2.5-VL-7B's budgets for its 26 blocks: for plain weights, and for those that need unpacking.
_KERNELS_A_BLOCK, _UNPACKING_KERNELS_A_BLOCK = 1211 / 26, 5000 / 26
_QWEN3_KERNELS = {"bf16": 900, "int8_convrot": 1471, "nvfp4": 1471}  # the built-in's, with bf16


def rows() -> list[Row]:
    """It imports ComfyUI, and so wants a process of its own."""
    with comfyui() as folder:
        return list(_rows(folder))


def _rows(folder: Path) -> Iterator[Row]:
    fp8 = Setting(folder, "fp8_scaled", has_byt5=True)
    alone = replace(fp8, has_byt5=False)
    for dynamic in (True, False):
        yield from _streaming(replace(fp8, dynamic=dynamic))
        yield from _resident(replace(alone, dynamic=dynamic))
    yield from _kernels(alone)
    yield from _qwen3(replace(alone, target="z_image"))
    yield from _minimax(replace(alone, target="minimax_h3"))
    yield from map(_gguf_traffic, GGUF_TRAFFIC)


def _gguf_traffic(storage: str) -> Row:
    """Of one of Qwen3-4B's matrices and one row, so that only the weights count."""
    shape = 9728, 2560
    with hollow_card(10**10, is_dynamic=False) as card:
        blocks = torch.empty(packed_shape(shape, storage) or (), dtype=torch.uint8, device=GPU)
        x = torch.empty(1, shape[1], dtype=torch.bfloat16, device=GPU)
        with metering(card) as counts:
            matmul.matmul(x, StoredTensor(blocks, shape, ggml_type=storage))
    case, each = f"{storage}: VRAM traffic for each weight", counts.traffic / (shape[0] * shape[1])
    return Row.below(case, each, GGUF_TRAFFIC[storage], "bytes", "ComfyUI-GGUF")


def _two_prompts(setting: Setting, device: str | None) -> tuple[Counts, Counts]:
    """The first computes the template too. The second has 62 tokens."""
    with setting.counting(device) as counter:
        return counter.encode(prompts.of_length(61)), counter.encode(prompts.usual())


def _streaming(setting: Setting) -> Iterator[Row]:
    case = f"fp8 with ByT5, dynamic VRAM {'on' if setting.dynamic else 'off'}"
    with setting.counting("gpu_streamed") as counter:
        first, warm, long = map(counter.encode, map(prompts.of_length, (61, 62, 1400)))
    crowded = replace(setting, free=5 * _GB)
    _, second = _two_prompts(crowded, "auto")
    evicted, again = _two_prompts(crowded, None)
    against = [
        f"core, {evicted.uploaded / _GB:.2f} GB",
        f"core, {again.blocking_copies}",
        f"core, {again.uploaded / _GB:.2f} GB",
    ]
    for when, counts in (("warm", warm), ("with the template", first), ("1,400 tokens", long)):
        name = f"{case}: uploaded when streaming, {when}"
        yield Row.below(name, counts.uploaded / _GB, _EACH_WEIGHT_ONCE, "GB", against[0])
    stops = max(each.blocking_copies for each in (first, warm, long))
    yield Row.below(f"{case}: copies that stop the stream", stops, 10, against=against[1])
    name = f"{case}: uploaded for a second prompt with 5 GB free"
    yield Row.below(name, second.uploaded / _GB, _EACH_WEIGHT_ONCE / 2, "GB", against[2])
    yield Row.below(f"{case}: VRAM of `gpu_streamed`, 1,400 tokens", long.vram / _GB, 1.5, "GB")
    yield Row(f"{case}: pinned memory", f"{long.pinned / _GB:.2f} GB")
    with replace(setting, storage="bf16").counting("gpu_streamed") as counter:
        vram = counter.encode(prompts.of_length(1400)).vram
    name = f"{case.replace('fp8', 'bf16')}: VRAM of `gpu_streamed`, 1,400 tokens"
    yield Row.below(name, vram / _GB, 1.5, "GB")


def _core_kernels(setting: Setting) -> str:
    return f"core with bf16, {_two_prompts(replace(setting, storage='bf16'), None)[1].kernels:,}"


def _kernel_row(case: str, setting: Setting, limit: float, against: str) -> Row:
    """For a resident encoder, with comfy-kitchen's kernels and without."""
    count, plain = (
        _two_prompts(replace(setting, kitchen=each), "gpu")[1].kernels for each in (True, False)
    )
    shown, most = f"{count:,}, or {plain:,} in plain torch", round(limit)
    return Row(case, shown, against, goal=f"≤ {most:,}", met=count <= most)


def _kernels(setting: Setting) -> Iterator[Row]:
    against = _core_kernels(setting)
    for storage in ("bf16", "fp8_scaled", "Q4_K"):
        limit = 26 * (_UNPACKING_KERNELS_A_BLOCK if storage == "Q4_K" else _KERNELS_A_BLOCK)
        stored = replace(setting, storage=storage)
        yield _kernel_row(f"{storage}: Qwen's kernels", stored, limit, against)


def _resident(setting: Setting) -> Iterator[Row]:
    with replace(setting, storage="nvfp4").counting("gpu") as counter:
        clip = _with_lora(counter)
        counter.encode(prompts.of_length(61), clip)
        uploaded = counter.encode(prompts.usual(), clip).uploaded
    case = f"nvfp4 with a LoRA, dynamic VRAM {'on' if setting.dynamic else 'off'}"
    yield Row.below(f"{case}: uploaded when resident", uploaded / 1e6, _ACTIVATIONS, "MB")


def _with_lora(counter: Counter, rank: int = 16) -> Any:
    """On every matrix."""
    import comfy.sd

    weights, lora = counter.clip.encoder.engines[0].weights, {}
    for name, stored in weights.matrices.items():
        key = f"text_encoders.{weights.family.prefix}{name}"
        lora[f"{key}.lora_up.weight"] = torch.zeros(stored.shape[0], rank, dtype=torch.bfloat16)
        lora[f"{key}.lora_down.weight"] = torch.zeros(rank, stored.shape[1], dtype=torch.bfloat16)
    _, clip = comfy.sd.load_lora_for_models(None, counter.clip, lora, 0, 1)
    assert len(clip.patcher.patches) == len(weights.matrices)
    return clip


def _qwen3(setting: Setting) -> Iterator[Row]:
    against = _core_kernels(setting)
    for storage in _QWEN3_KERNELS:
        case = f"Qwen3-4B, {storage}"
        stored = replace(setting, storage=storage)
        first, warm = _two_prompts(stored, "gpu_streamed")
        yield Row.below(f"{case}: copies that stop the stream", first.blocking_copies, 10)
        yield _kernel_row(f"{case}: kernels", stored, _QWEN3_KERNELS[storage], against)
        yield Row.below(f"{case}: VRAM of `gpu_streamed`", warm.vram / _GB, 1.5, "GB")


def _minimax(setting: Setting) -> Iterator[Row]:
    for storage, dynamic in (("int8_convrot", setting.dynamic), ("nvfp4", False)):
        with replace(setting, storage=storage, dynamic=dynamic).counting("gpu_streamed") as counter:
            counts = counter.encode(" fox" * 3000)
        case = f"MiniMax H3, {storage}, 3,000 tokens, dynamic VRAM {'on' if dynamic else 'off'}"
        yield Row.below(f"{case}: VRAM of `gpu_streamed`", counts.vram / _GB, 2, "GB")
        yield Row(f"{case}: pinned memory", f"{counts.pinned / _GB:.2f} GB")
