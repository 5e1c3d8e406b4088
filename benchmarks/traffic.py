"""The budgets of the GPU path, at the published sizes. They are counts, and need no card."""

import importlib.util
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..devtools.host import import_comfyui
from . import others, prompts
from .counting import Counter, Counts, Setting
from .files import Files
from .measuring import in_own_process
from .rows import Row

_GB = 1e9
_EACH_WEIGHT_ONCE = 6.7  # GB: the 26 blocks of the fp8 file that are read, and ByT5
_ACTIVATIONS = 10  # MB, with the template's keys and values
# Qwen2.5-VL-7B's budgets for its 26 blocks: for plain weights, and for those that need unpacking.
_KERNELS_A_BLOCK, _UNPACKING_KERNELS_A_BLOCK = 1211 / 26, 5000 / 26
# 35 blocks of Qwen3-4B are read, with 101 M weights each. The budget leaves 3% over, as above.
_QWEN3_WEIGHTS = 35 * 101e6 * 1.03
_QWEN3_KERNELS = {"bf16": 900, "int8_convrot": 1471, "nvfp4": 1471}  # the built-in's, with bf16
_BYTES_A_WEIGHT = {"bf16": 2, "int8_convrot": 1, "nvfp4": 9 / 16}


def rows(files: Files, runs: int) -> Iterator[Row]:
    yield from in_own_process(_all_rows)


def _all_rows() -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-", ignore_cleanup_errors=True) as name:
        import_comfyui(Path(name), ["--cpu"])
        importlib.import_module("comfy.sd")
        logging.disable(logging.WARNING)
        has_dynamic = importlib.util.find_spec("comfy.model_prefetch") is not None
        fp8 = Setting(Path(name), "fp8_scaled", has_byt5=True, dynamic=has_dynamic)
        settings = dict.fromkeys([fp8, replace(fp8, dynamic=False)])
        alone = replace(fp8, has_byt5=False)
        return [
            *(row for each in settings for row in _streaming(each)),
            *_kernels(alone),
            *(row for each in settings for row in _resident(replace(each, has_byt5=False))),
            *_qwen3(replace(alone, target="z_image")),
            *_minimax(replace(alone, target="minimax_h3")),
            *(row for each in settings for row in others.traffic_rows(Path(name), each.dynamic)),
        ]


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
    against = ["", "", ""]
    if setting.dynamic:  # the simulated card cannot hold ComfyUI's scaled tensors, so plain fp8
        evicted, again = _two_prompts(replace(crowded, storage="fp8"), None)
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
    if not setting.dynamic:  # it would copy every weight into memory
        return ""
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
    for storage, weight_bytes in _BYTES_A_WEIGHT.items():
        case = f"Qwen3-4B, {storage}"
        stored = replace(setting, storage=storage)
        first, warm = _two_prompts(stored, "gpu_streamed")
        once = _QWEN3_WEIGHTS * weight_bytes / _GB
        uploaded = max(first.uploaded, warm.uploaded) / _GB
        yield Row.below(f"{case}: uploaded when streaming", uploaded, once, "GB")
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
