"""Us and core beside a 17 GB diffusion model, in real servers, on a card held to each size.

Servers, because only ComfyUI's own start-up turns its dynamic VRAM on.
"""

import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..devtools import standins, tiny_diffusion
from ..devtools.graphs import node, sampling
from ..devtools.host import import_comfyui
from ..devtools.server import Graph, Server, model_folder_flags, start_server
from . import prompts
from .files import Files
from .measuring import Peak, in_own_process
from .rows import Row

_CARDS = (24, 12, 8)  # GiB
_DIFFUSION_SIZE = 16  # GiB. It fills a smaller card
_PUBLISHED_DIFFUSION = {"heads": 28, "depth": 20, "depth_single_blocks": 40}
_MANY_STEPS = 1000


class Times(NamedTuple):
    """In seconds, each for a prompt that was just edited."""

    encode: float  # with nothing else on the card
    edit: float  # to the end of one small sampling step
    after_cancel: float  # the same
    instruction: float  # the encode of an edit, for the picture of the last one
    vram: int  # of the encode, in bytes


def rows(files: Files, runs: int) -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield Row("GPU", "not measured: this machine has no CUDA GPU")
        return
    diffusion = files.kept(
        "diffusion.safetensors",
        lambda path: in_own_process(partial(_write_published_diffusion, path)),
    )
    for size in _CARDS:
        free, total = torch.cuda.mem_get_info()
        if total < 0.95 * size * 2**30:  # a card has a little less than its name says
            yield Row(f"GPU, {size} GB", "not measured: this card is smaller")
            continue
        ballast = torch.empty(max(0, free - size * 2**30), dtype=torch.uint8, device="cuda")
        yield from _compare(files.qwen("fp8_scaled"), files.byt5(), diffusion, size, runs)
        del ballast
        torch.cuda.empty_cache()


def _compare(qwen: Path, byt5: Path, diffusion: Path, size: int, runs: int) -> Iterator[Row]:
    loader = node(
        "DualCLIPLoader", clip_name1=qwen.name, clip_name2=byt5.name, type="hunyuan_image"
    )
    editor = node("CLIPLoader", clip_name=qwen.name, type="qwen_image")
    core = measure(loader, editor, diffusion, runs)
    for device in ("auto", "gpu", "gpu_streamed"):
        ours = partial(node, "GlyphCLIPLoader", qwen_name=qwen.name, device=device, cache=False)
        loader = ours(byt5_name=byt5.name, target="hunyuan_image")
        editor = ours(byt5_name="none", target="qwen_image")
        yield from rows_of(device, size, measure(loader, editor, diffusion, runs), core)


def rows_of(device: str, size: int, ours: Times, core: Times) -> Iterator[Row]:
    """Only `auto` has goals: the others are chosen for their use of VRAM."""
    name, whole_job = f"GPU, {size} GB, `{device}`", 1.5 if size < _DIFFUSION_SIZE else 1
    for case, seconds, theirs, goal in (
        ("encode on an empty card", ours.encode, core.encode, 1),
        ("prompt edit to first step", ours.edit, core.edit, whole_job),
        ("the same after a cancelled run", ours.after_cancel, core.after_cancel, whole_job),
        ("new instruction for a picture", ours.instruction, core.instruction, 10),
    ):
        aim = goal if device == "auto" else None
        yield Row.faster(f"{name}: {case}", seconds, "core", theirs, aim)
    vram, against = (f"{each.vram / 1e9:.2f} GB" for each in (ours, core))
    yield Row(f"{name}: peak VRAM", vram, f"core, {against}")


def measure(loader: dict[str, Any], editor: dict[str, Any], diffusion: Path, runs: int) -> Times:
    """`loader` is for HunyuanImage, and `editor` for Qwen-Image-Edit."""
    alone = {"save": node("GlyphSaveConditioning", conditioning=["text", 0], filename_prefix="a")}
    one_step, endless = (
        sampling(diffusion.name, "text", "text", steps=n) for n in (1, _MANY_STEPS)
    )
    edits = itertools.count()

    def edited(rest: Graph) -> Graph:
        text = node("CLIPTextEncode", clip=["clip", 0], text=f"{prompts.usual()} {next(edits)}")
        return {"clip": loader, "text": text, **rest}

    def instructed(rest: Graph) -> Graph:
        picture = node("EmptyImage", width=1024, height=1024, batch_size=1, color=0x336699)
        inputs = {"clip": ["clip", 0], "image1": ["picture", 0]}
        prompt = f"{next(edits)}: {prompts.INSTRUCTIONS[0]}"
        text = node("TextEncodeQwenImageEditPlus", prompt=prompt, **inputs)
        return {"clip": editor, "picture": picture, "text": text, **rest}

    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-") as name:
        flags = model_folder_flags(Path(name), [diffusion.parent])
        with start_server(Path(name), flags=flags) as server:

            def best(rest: Graph, changed: Callable[[Graph], Graph] = edited) -> float:
                _seconds(server, changed(rest))  # loads the files
                return min(_seconds(server, changed(rest)) for _ in range(runs))

            def after_cancel() -> float:
                _cancel_while_sampling(server, edited(endless))
                return _seconds(server, edited(one_step))

            with Peak(_used_vram) as vram:
                encode = best(alone)
            edit, cancelled = best(one_step), min(after_cancel() for _ in range(runs))
            server.post("/free", {"unload_models": True})
            return Times(encode, edit, cancelled, best(alone, instructed), vram.rise)


def _seconds(server: Server, graph: Graph) -> float:
    """By the server's own clock, since polling for the end takes as long as a resident encode."""
    if error := server.run(graph, timeout=3600).error:
        raise RuntimeError(f"The graph failed. {error}")
    [record] = server.get("/history?max_items=1").values()
    times = {event: data["timestamp"] for event, data in record["status"]["messages"]}
    return float(times["execution_success"] - times["execution_start"]) / 1000


def _cancel_while_sampling(server: Server, graph: Graph) -> None:
    start = len(server.log)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(server.run, graph, timeout=3600)
        while not (run.done() or re.search(rf" [1-9]\d*/{_MANY_STEPS} ", server.log[start:])):
            time.sleep(0.05)  # until the sampler's progress bar shows a step
        server.post("/interrupt", {})
    if run.result().error != "interrupted":
        raise RuntimeError(f"The run ended before it was cancelled. {run.result().error}")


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
