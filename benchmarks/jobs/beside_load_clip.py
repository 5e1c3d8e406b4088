"""Each workflow's counts and estimated seconds, ours and Load CLIP's."""

import collections
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from unittest import mock

from ...text_encoders.families import GEMMA3
from ..measuring import in_own_process
from ..meter import Counts, Kernel, metering
from ..rows import NO_SLOWER, Row
from .estimates import GPUS, seconds
from .simulation import Crowd, Job, comfyui, jobs_of, loaded
from .workflows import Workflow

CROWDS = Crowd(8, 8), Crowd(12, 12), Crowd(24, 24), Crowd(24, 6)
# Bytes of VRAM that ComfyUI-GGUF reads and writes for each weight. The matmul's read is 4 of them.
GGUF_TRAFFIC = {"Q4_K": 21.3, "Q8_0": 13.1}
_GGUF_LAUNCHES = 19  # to unpack a matrix of Q4_K, by its source
_ON_A_FULL_CARD = 1.5
_ACTIVATIONS = 1.01  # so much more may cross the bus, which is not weights


def rows(workflow: Workflow, runs: int) -> Iterator[Row]:
    is_gguf, as_bf16 = workflow.storage in GGUF_TRAFFIC, replace(workflow, storage="bf16")
    plain = _jobs(as_bf16, False, False, CROWDS[-1:], 1) if is_gguf else []
    for is_dynamic in (True, False):
        ours, theirs = (_jobs(workflow, it, is_dynamic, CROWDS, runs) for it in (True, False))
        if is_gguf:
            theirs = [_as_comfyui_gguf(each, workflow, plain[0].nodes[0]) for each in theirs]
        case = f"{workflow.name}, dynamic VRAM {'on' if is_dynamic else 'off'}"
        yield from _counts(f"{case}, full {CROWDS[1].card} GB card", ours[1], theirs[1])
        for crowd, *pair in zip(CROWDS, ours, theirs, strict=True):
            yield from _estimates(case, workflow, crowd, pair)


def _jobs(
    workflow: Workflow, is_ours: bool, is_dynamic: bool, crowds: Sequence[Crowd], runs: int
) -> list[Job]:
    """Each side has a process of its own, which gives its memory back."""
    with mock.patch.dict(os.environ, TQDM_DISABLE="1"):  # or its progress bars would be timed
        return in_own_process(partial(jobs_of, workflow, is_ours, is_dynamic, crowds, runs))


def generation_rows() -> list[Row]:
    """A GGUF that nearly fills the card. The CPU really computes the tokens, of zeros."""
    workflow, moved = Workflow("", GEMMA3, "Q4_K", "ltxv", 0, instruction_words=4), []
    with comfyui() as folder, loaded(workflow, folder, True, True) as (card, clip):
        for number, tokens in enumerate((1, 3)):
            with metering(card) as counts:
                workflow.generate(clip, number, tokens)
            moved.append(counts.bus)
    case = "Gemma 3 12B as Q4_K generates on an 8 GB card: over the bus for each token"
    return [Row.below(case, (moved[1] - moved[0]) / 2e6, 2, "MB")]


def _counts(case: str, ours: Job, theirs: Job) -> Iterator[Row]:
    def of_node(node: Counts) -> str:
        return (
            f"disk {node.uploaded / 1e9:.1f} GB, bus {node.bus / 1e9:.1f} GB, "
            f"VRAM {node.traffic / 1e9:.0f} GB, "
            f"{node.flops(False) / 1e12:.1f} + {node.flops(True) / 1e12:.1f} TFLOP (16 + 32 bit), "
            f"{node.kernels:,} launches, CPU (timed) {node.launching_seconds:.3f} s between them "
            f"and {node.other_seconds:.3f} s while the card waits"
        )

    def described(job: Job) -> str:
        returned = f"{job.returned.bus / 1e9:.1f} GB for the diffusion model"
        return "; then ".join([*map(of_node, job.nodes), returned])

    yield Row(f"{case}: counts", described(ours), f"Load CLIP: {described(theirs)}")


def _estimates(case: str, workflow: Workflow, crowd: Crowd, pair: Sequence[Job]) -> Iterator[Row]:
    case = f"{case}, {'full' if crowd.is_full else 'roomy'} {crowd.card} GB card"
    goal = _ON_A_FULL_CARD if crowd.is_full and not workflow.instruction_words else NO_SLOWER
    names = " and a ".join(gpu.name for gpu in GPUS)
    for is_cold, least in ((False, goal), (True, NO_SLOWER)):
        ours, theirs = ([seconds(job, gpu, is_cold) for gpu in GPUS] for job in pair)
        ratios = [slow / quick for quick, slow in zip(ours, theirs, strict=True)]
        yield Row(
            f"{case}{', cold disk' * is_cold}: estimate for a {names}",
            _listed(ours, " s"),
            f"Load CLIP, {_listed(theirs, ' s')}",
            _listed(ratios, "×"),
            f"{least:g}×",
            min(ratios) >= least,
        )
    if workflow.instruction_words and crowd.is_full:
        moved, limit = (job.bus / 1e9 for job in pair)
        against = f"Load CLIP, {limit:.3g} GB, and 1% for activations"
        yield Row.below(f"{case}: moved", moved, limit * _ACTIVATIONS, "GB", against)


def _listed(values: Sequence[float], unit: str) -> str:
    return "; ".join(f"{each:.2f}{unit}" for each in values)


def _as_comfyui_gguf(job: Job, workflow: Workflow, resident_bf16: Counts) -> Job:
    """Its matmuls, with that pack's traffic and launches in place of all other kernels'."""
    architecture, [text] = workflow.family.architecture, job.nodes
    shapes = architecture.shapes(architecture.published)
    sizes = [math.prod(it) for key, it in shapes.items() if key.endswith("_proj.weight")]
    launches = resident_bf16.kernels + _GGUF_LAUNCHES * len(sizes)
    launched = collections.Counter({k: n for k, n in text.launched.items() if k.flops})
    launched[Kernel(int(sum(sizes) * (GGUF_TRAFFIC[workflow.storage] - 4)))] = 1
    launched[Kernel(0)] = launches - launched.total()
    python = text.launching_seconds * launches / text.kernels
    return job._replace(nodes=[replace(text, launched=launched, launching_seconds=python)])
