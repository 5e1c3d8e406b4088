"""Us and core beside a 17 GB diffusion model, in real servers, on a card held to 24 GB.

Servers, because only ComfyUI's own start-up turns its dynamic VRAM on.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..devtools import standins, tiny_diffusion
from ..devtools.graphs import node, sampling
from ..devtools.host import import_comfyui
from ..devtools.server import model_folder_flags, start_server
from . import prompts
from .files import Files
from .measuring import Peak, in_own_process
from .rows import Row

_BUDGET_BYTES = 24 * 2**30
_PUBLISHED_DIFFUSION = {"heads": 28, "depth": 20, "depth_single_blocks": 40}


def rows(files: Files, runs: int) -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row("GPU", "not measured: this machine has no CUDA GPU")
        return
    diffusion = files.kept(
        "diffusion.safetensors",
        lambda path: in_own_process(partial(_write_published_diffusion, path)),
    )
    excess = max(0, torch.cuda.mem_get_info()[0] - _BUDGET_BYTES)
    ballast = torch.empty(excess, dtype=torch.uint8, device="cuda")
    yield from _compare(files.qwen("fp8_scaled"), files.byt5(), diffusion, runs)
    del ballast


def _compare(qwen: Path, byt5: Path, diffusion: Path, runs: int) -> Iterator[Row]:
    names = {"clip_name1": qwen.name, "clip_name2": byt5.name}
    core = measure(node("DualCLIPLoader", **names, type="hunyuan_image"), diffusion, runs)
    for device in ("auto", "gpu", "gpu_streamed"):
        options = {"target": "hunyuan_image", "device": device, "cache": False}
        loader = node("GlyphCLIPLoader", qwen_name=qwen.name, byt5_name=byt5.name, **options)
        encode, vram, edit = measure(loader, diffusion, runs)
        yield Row.faster(f"GPU, `{device}`: encode on an empty card", encode, "core", core[0])
        yield Row(
            f"GPU, `{device}`: peak VRAM", f"{vram / 1e9:.2f} GB", f"core, {core[1] / 1e9:.2f} GB"
        )
        yield Row.faster(f"GPU, `{device}`: prompt edit to first step", edit, "core", core[2])


def measure(loader: dict[str, Any], diffusion: Path, runs: int) -> tuple[float, int, float]:
    """The time of an encode, its VRAM, and the time from an edit to the end of one small step."""
    alone = {"save": node("GlyphSaveConditioning", conditioning=["text", 0], filename_prefix="a")}
    one_step = sampling(diffusion.name, "text", "text", steps=1)
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as name:
        flags = model_folder_flags(Path(name), [diffusion.parent])
        with start_server(Path(name), flags=flags) as server:

            def best_edit(rest: dict[str, Any]) -> float:
                seconds = []
                for edit in range(runs + 1):
                    prompt = f"{prompts.usual()} {len(rest)} {edit}"
                    text = node("CLIPTextEncode", clip=["clip", 0], text=prompt)
                    run = server.run({"clip": loader, "text": text, **rest}, timeout=3600)
                    if run.error:
                        raise RuntimeError(f"The graph failed. {run.error}")
                    seconds.append(run.seconds)
                return min(seconds[1:])  # the first loads the files

            with Peak(_used_vram) as vram:
                encode = best_edit(alone)
            return encode, vram.rise, best_edit(one_step)


def _used_vram() -> int:
    """By every process, as the driver counts it."""
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return total - free


def _write_published_diffusion(path: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as name:
        import_comfyui(Path(name), ["--cpu"])
        write_diffusion(path, **_PUBLISHED_DIFFUSION)


def write_diffusion(path: Path, **sizes: int) -> None:
    """A random HunyuanImage as scaled fp8, written a tensor at a time."""
    model = tiny_diffusion.empty_hunyuan_image(**sizes)
    recipes = [
        standins.Recipe(key, tuple(empty.shape), empty[0].numel() ** -0.5)
        if empty.ndim > 1
        else standins.Recipe(key, tuple(empty.shape), 0.01, mean=float(not key.endswith("bias")))
        for key, empty in model.state_dict().items()
    ]
    standins.write_safetensors(path, recipes, "fp8_scaled", seed=0)
