"""A queue in one pass, and hits of the cache."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from ...devtools.eviction import evict
from ...devtools.graphs import node
from ...devtools.local_queue import local_queue
from ...devtools.resizing import resized
from ...devtools.server import Graph
from ...text_encoders.cache.results import finish_writing
from ...text_encoders.families import QWEN3_4B
from ...text_encoders.options import Options
from .. import others
from ..files import Files
from ..measuring import in_own_process, seconds_of
from ..rows import Row
from . import simulation
from .workflows import WORKFLOWS, Z_IMAGE, Workflow

_FULL_CARD = simulation.Crowd(card=8, diffusion=12)
_MOST_TRIPS = 2
_HIT_GAIN = 50
_TEXT_TOKENS = 32


def rows(files: Files, runs: int) -> Iterator[Row]:
    h3 = next(each for each in WORKFLOWS if each.type == "minimax")
    for workflow, count in ((Z_IMAGE, 32), (h3, 16)):
        yield from in_own_process(partial(_bus_rows, workflow, count))
    z_image = files.qwen("bf16", QWEN3_4B)
    yield in_own_process(partial(_disk_row, z_image))
    yield in_own_process(partial(_ltx_hit_row, others.ltx_files(files), runs))
    yield in_own_process(partial(_text_hit_row, z_image, runs))


def _graph(workflow: Workflow, number: int) -> Graph:
    """The lengths differ, since a hollow file has the same embedding for every token."""
    prompt, clip = f"{number:02}" + " a" * (workflow.words - number), ["clip", 0]
    graph = {"clip": node("Given", name="clip"), "kept": node("Keep", value=["encode", 0])}
    if not workflow.images:
        return graph | {"encode": node("CLIPTextEncode", clip=clip, text=prompt)}
    [(height, width)] = workflow.images
    inputs = {"vae": ["vae", 0], "first_frame": ["image", 0], "width": width, "height": height}
    return graph | {
        "vae": node("Given", name="vae"),
        "image": node("Given", name="image"),
        "encode": node("MiniMaxH3ImageToVideo", clip=clip, prompt=prompt, length=5, **inputs),
    }


def _bus_rows(workflow: Workflow, count: int) -> list[Row]:
    with simulation.comfyui() as folder:
        return [_bus_row(workflow, count, folder, each) for each in (True, False)]


def _bus_row(workflow: Workflow, count: int, folder: Path, is_dynamic: bool) -> Row:
    """What the text side uploads, in units of a job that runs alone."""
    with (
        local_queue() as queue,
        simulation.loaded(workflow, folder, True, is_dynamic) as (card, clip),
        simulation.Diffusion.on(card, _FULL_CARD) as diffusion,
    ):
        queue.given |= {"clip": clip, "image": torch.rand(1, 64, 64, 3)}

        def uploads_of(numbers: range) -> list[int]:
            queue.put(*(_graph(workflow, each) for each in numbers))
            uploads = []
            for _ in numbers:
                card.uploaded = 0
                assert (error := queue.run_next().error) is None, error
                uploads.append(card.uploaded)
                diffusion.step()
            return uploads

        uploads_of(range(count + 1, count + 2))  # which reads the image
        [alone], queued = uploads_of(range(count, count + 1)), uploads_of(range(count))
    trips, mode = sum(each > 0 for each in queued), "on" if is_dynamic else "off"
    case = f"{workflow.name}, {count} queued prompts on a full card, dynamic VRAM {mode}"
    ours = f"{trips}, with {sum(queued) / 1e9:.1f} GB uploaded"
    against = f"each job alone, {count} and {count * alone / 1e9:.0f} GB"
    is_met = trips <= _MOST_TRIPS and sum(queued) < (_MOST_TRIPS + 0.5) * alone  # and activations
    return Row(f"{case}: trips of the weights", ours, against, "", f"≤ {_MOST_TRIPS}", is_met)


@contextlib.contextmanager
def _on_cpu(paths: list[Path], kind: str) -> Iterator[Any]:
    with simulation.comfyui(), torch.inference_mode():
        from ...nodes.adapter.loading.loaders import load_type

        torch.set_num_threads(psutil.cpu_count(logical=False) or 1)
        with resized({"num_hidden_layers": others.GEMMA_BLOCKS} if kind == "ltxv" else {}, {}):
            clip = load_type(paths, Options(kind, "comfyui", "balanced", "cpu"), True)
        clip.encode("This one compiles the kernels.")
        yield clip
        finish_writing()


def _disk_row(path: Path, count: int = 8) -> Row:
    case = f"Z-Image, {count} queued prompts on the CPU, evicted after each: reads of the file"
    if sys.platform != "linux":
        return Row(case, "not measured: only Linux lets a program evict a file")
    process, read = psutil.Process(), 0
    with _on_cpu([path], "lumina2") as clip, local_queue() as queue:
        queue.given["clip"] = clip
        queue.put(*(_graph(Z_IMAGE, each) for each in range(count)))
        for _ in range(count):
            if not evict(path):
                return Row(case, "not measured: the file stays in RAM")
            before = process.io_counters().read_bytes
            assert (error := queue.run_next().error) is None, error
            read += process.io_counters().read_bytes - before
    return Row.below(case, read / path.stat().st_size, _MOST_TRIPS)


def _ltx_hit_row(paths: list[Path], runs: int) -> Row:
    """With all 48 blocks the miss would take longer, and the hit would not."""
    with _on_cpu(paths, "ltxv") as clip:
        case = f"An LTX hit of 300 tokens, with {others.GEMMA_BLOCKS} of 48 blocks"
        return _hit_row(case, runs, lambda number: clip.encode(f"{number:03}" + " a" * 148))


def _text_hit_row(path: Path, runs: int) -> Row:
    with _on_cpu([path], "lumina2") as clip:

        def generate(seed: int) -> str:
            tokens = clip.tokenize("Describe a fox in the snow.", skip_template=False)
            return str(clip.decode(clip.generate(tokens, True, _TEXT_TOKENS, seed=seed)))

        return _hit_row(f"A repeated text of {_TEXT_TOKENS} tokens, Qwen3-4B", runs, generate)


def _hit_row(case: str, runs: int, work: Callable[[int], object]) -> Row:
    misses = [seconds_of(partial(work, number)) for number in range(runs)]
    finish_writing()
    hit, miss = min(seconds_of(partial(work, number)) for number in range(runs)), min(misses)
    return replace(Row.faster(case, hit, "the miss", miss, _HIT_GAIN), ours=f"{hit * 1000:.0f} ms")
