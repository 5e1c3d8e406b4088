"""Runs a workflow's jobs in a real ComfyUI on the hollow simulated card."""

import contextlib
import importlib
import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...devtools.fake_driver import finish_node
from ...devtools.fake_gpu import GPU, FakeGpu
from ...devtools.host import import_comfyui
from ...text_encoders.buffers import CPU
from ...text_encoders.options import Options
from ..counting import hollow_card
from ..meter import Counts, metering
from .workflows import Workflow

GIB = 1 << 30
_LAYER = 4096, 8192  # of the diffusion model: 64 MiB as bf16


class Crowd(NamedTuple):
    """A card and the diffusion model on it, in GiB."""

    card: int
    diffusion: int

    @property
    def is_full(self) -> bool:
        return self.diffusion >= self.card


class Job(NamedTuple):
    nodes: list[Counts]  # of the text side: Generate Text if there is one, and then the encode
    returned: Counts  # what the diffusion model's next step moves beyond any other step

    @property
    def bus(self) -> int:
        return sum(each.bus for each in (*self.nodes, self.returned))


@contextlib.contextmanager
def comfyui() -> Iterator[Path]:
    """Once a process. Yields a folder for files."""
    with tempfile.TemporaryDirectory(prefix="glyph-benchmark-", ignore_cleanup_errors=True) as name:
        os.environ["GLYPH_ENCODER_CACHE_DIR"] = str(Path(name, "cache"))
        import_comfyui(Path(name), ["--cpu"])
        importlib.import_module("comfy.sd")
        logging.disable(logging.WARNING)
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        torch.set_num_threads(1)  # so that the thread's time is all of the CPU's
        yield Path(name)


def jobs_of(
    workflow: Workflow, is_ours: bool, is_dynamic: bool, crowds: Sequence[Crowd], runs: int
) -> list[Job]:
    """For each crowd, after a first job that loads. Each node has the CPU time of its best run."""
    numbers = itertools.count()
    nodes = [*[workflow.generate] * bool(workflow.instruction_words), workflow.encode]
    with comfyui() as folder, loaded(workflow, folder, is_ours, is_dynamic) as (card, clip):

        def run(node: Callable[[Any, int], None]) -> Counts:
            with metering(card) as counts:
                node(clip, next(numbers))
                finish_node()
            return counts

        jobs = []
        for crowd in crowds:
            with Diffusion.on(card, crowd) as diffusion:
                _, *later = [
                    Job([*map(run, nodes)], diffusion.returning()) for _ in range(1 + runs)
                ]
            each_node = zip(*(job.nodes for job in later), strict=True)
            jobs.append(Job([*map(_with_least_time, each_node)], later[0].returned))
        return jobs


def _with_least_time(runs: Sequence[Counts]) -> Counts:
    launching = min(each.launching_seconds for each in runs)
    other = min(each.other_seconds for each in runs)
    return replace(runs[0], launching_seconds=launching, other_seconds=other)


@contextlib.contextmanager
def loaded(
    workflow: Workflow, folder: Path, is_ours: bool, is_dynamic: bool
) -> Iterator[tuple[FakeGpu, Any]]:
    """With default settings. ComfyUI reads no GGUF, so nvfp4, of the same size, stands for it."""
    import comfy.sd

    from ...nodes.adapter.loading.loaders import load_type

    is_gguf = workflow.storage.isupper()
    own = Path(tempfile.mkdtemp(dir=folder))
    paths = workflow.write_files(own, "nvfp4" if is_gguf and not is_ours else None)
    with hollow_card(8 * GIB, is_dynamic) as card:
        if is_ours:
            yield (
                card,
                load_type(paths, Options(workflow.type, "comfyui", "balanced", "auto"), True),
            )
        else:  # ComfyUI-GGUF's patcher is never dynamic
            kind = comfy.sd.CLIPType[workflow.type.upper()]
            yield card, comfy.sd.load_clip([*map(str, paths)], None, kind, disable_dynamic=is_gguf)


class Diffusion:
    """Plain layers, which ComfyUI loads, evicts and streams as it does any model's."""

    def __init__(self, card: FakeGpu, size: int) -> None:
        import comfy.model_patcher
        import comfy.ops

        layers = []
        for _ in range(size // (2 * _LAYER[0] * _LAYER[1])):
            layers.append(layer := comfy.ops.manual_cast.Linear(1, 1, bias=False))
            layer.weight = torch.nn.Parameter(torch.empty(_LAYER, dtype=torch.bfloat16), False)
        self._card, self._model = card, torch.nn.ModuleList(layers)
        self._patcher = comfy.model_patcher.CoreModelPatcher(self._model, GPU, CPU)

    @classmethod
    @contextlib.contextmanager
    def on(cls, card: FakeGpu, crowd: Crowd) -> Iterator["Diffusion"]:
        import comfy.model_management

        card.size = crowd.card * GIB
        diffusion = cls(card, crowd.diffusion * GIB)
        diffusion.step()
        yield diffusion
        comfy.model_management.unload_all_models()

    def step(self) -> Counts:
        import comfy.model_management

        with metering(self._card) as counts:
            comfy.model_management.load_models_gpu([self._patcher])
            x = torch.empty(1, _LAYER[1], dtype=torch.bfloat16, device=GPU)
            for layer in self._model:
                layer(x)
            finish_node()
        return counts

    def returning(self) -> Counts:
        """What the next step moves, less what the one after it does."""
        first, second = self.step(), self.step()
        more = max(0, first.uploaded - second.uploaded)
        return Counts(uploaded=more, downloaded=first.downloaded)
