"""One fixed prompt in each placement, beside `exact` on the CPU.

People paste the report in public. So it quotes no notice, and takes paths out of an error.
"""

import contextlib
import logging
import platform
import re
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import comfy.model_management as management
import comfyui_version
import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.decoder import DecoderEngine
from ...text_encoders.engine.status import Status
from . import builtin
from .clip import GlyphCLIP
from .devices import dynamic
from .devices.gpu import can_read
from .encoder import LoadedEncoder
from .reporting.reports import Report

_log = logging.getLogger(__name__)

_PROMPT = (
    'A bakery at dawn in light rain, with a painted sign that says "FRESH BREAD" above its door.'
)
# By the type of the matmuls: several times the errors in docs/speed.md.
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.03, "int16": 0.03, "int8": 0.15}
_ON_GPU = ("gpu_streamed", "auto", "gpu")  # the last may evict other models, which `auto` minds
_GPU_FAULTS = ("gpu_failed", "in_plain_torch", "plain_step")  # the codes of notices
# From where a path begins to the end of the line, since it may hold spaces; or a file's name.
_PRIVATE = re.compile(r"\S*[/\\].*|\S+\.(?:safetensors|gguf|ckpt|pth?|bin)\b")


@dataclass
class _Trial:
    option: str
    reports: list[Report] = field(default_factory=list)  # the first, and on a GPU a second
    vram: int | None = None
    failure: str = ""  # the cause

    @property
    def statuses(self) -> list[Status]:
        return [each.status for each in self.reports if each.status]

    @property
    def lacked_vram(self) -> bool:
        """It stepped down as an encode does, which is no fault."""
        places = {each.placement.mode for each in self.statuses if each.placement}
        return bool(places - ({"gpu", "gpu_streamed"} if self.option == "auto" else {self.option}))


def check(clip: GlyphCLIP, version: str) -> str:
    gpu, precision = clip.patcher.load_device, clip.encoder.options.precision
    gpu = management.get_torch_device() if gpu == CPU else gpu
    is_readable = can_read(gpu, clip.encoder.stored.values())
    exact = _try(clip, "cpu", "exact", CPU)
    trials = [exact] if precision == "exact" else [exact, _try(clip, "cpu", precision, CPU)]
    if gpu != CPU and is_readable:
        trials += [_try(clip, option, precision, gpu) for option in _ON_GPU]

    lines = [*_setting(clip, gpu, version), ""]
    for trial in trials:
        lines += _described(trial, exact)
    if problems := list(_problems(trials, exact)):
        verdict = f"FAILED. {' '.join(problems)} Please paste this text into a bug report."
    elif gpu == CPU or not is_readable:
        why = "ComfyUI uses no GPU" if gpu == CPU else "this GPU cannot read this file's format"
        verdict = f"PASSED on the CPU. Nothing else was checked, since {why}."
    elif cramped := [trial.option for trial in trials if trial.lacked_vram]:
        verdict = (
            "PASSED. Every result agrees with exact on the CPU. The GPU has too little free VRAM "
            f"for {' and '.join(cramped)}, which stepped down as shown below."
        )
    else:
        verdict = "PASSED. Every placement agrees with exact on the CPU."
    return "\n".join([f"Verdict: {verdict}", "", *lines])


def _try(clip: GlyphCLIP, option: str, precision: str, device: torch.device) -> _Trial:
    """On a CLIP of its own, without the cache."""
    trial, encoder = _Trial(option), clip.encoder
    _leave_gpu(clip)
    try:
        options = replace(encoder.options, precision=precision, device_option=option)
        clip = builtin.copy_settings(clip, encoder.reload(options, False))
        clip.patcher.load_device = clip.encoder.loader_device = device
        trial.reports.append(_encode(clip))
        if device != CPU:  # now that making room has freed whatever it will
            with _counting_vram(clip, trial):
                trial.reports.append(_encode(clip))
        trial.failure = _private_left_out(_gpu_fault(trial), encoder)
    except Exception as error:  # a cancel is no Exception
        _log.exception("Glyph Encoder: the self-check failed with device %s.", option)
        trial.failure = _private_left_out(_cause(error), encoder)
    finally:
        _leave_gpu(clip)
    return trial


def _encode(clip: GlyphCLIP) -> Report:
    for engine in clip.encoder.engines:
        if isinstance(engine, DecoderEngine):
            engine.prefixes.clear()
    [made] = clip.encode_together([clip.tokenize(_PROMPT)])
    return made


@contextlib.contextmanager
def _counting_vram(clip: GlyphCLIP, trial: _Trial) -> Iterator[None]:
    gpu = clip.patcher.load_device
    counters: Any = getattr(torch, gpu.type, None)
    if not hasattr(counters, "max_memory_allocated"):
        yield
        return
    counters.reset_peak_memory_stats(gpu)
    others = counters.memory_allocated(gpu) - clip.patcher.loaded_size()
    yield
    paged = dynamic.vram_bytes(clip.encoder.gpu_runners)
    trial.vram = counters.max_memory_allocated(gpu) - others + paged


def _gpu_fault(trial: _Trial) -> str:
    """An encode goes on without a step that fails, or without the GPU. A check must tell."""
    reasons = (each.placement.reason for each in trial.statuses if each.placement)
    said = chain(reasons, *(each.notices for each in trial.statuses))
    return next((each for each in said if getattr(each, "code", "") in _GPU_FAULTS), "")


def _cause(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} ({Path(frame.filename).name}, line {frame.lineno}): {message}"


def _private_left_out(message: str, encoder: LoadedEncoder) -> str:
    for stamp in encoder.stamps:
        message = message.replace(stamp.path.name, "the encoder's file")
    return _PRIVATE.sub("[path]", message).rstrip(".")


def _leave_gpu(clip: GlyphCLIP) -> None:
    for runner in clip.encoder.gpu_runners:
        runner.release()
        if isinstance(runner, dynamic.PagingRunner):
            management.reset_cast_buffers()


def _setting(clip: GlyphCLIP, gpu: torch.device, version: str) -> Iterator[str]:
    yield (
        f"Glyph Encoder {version}, ComfyUI {comfyui_version.__version__}, "
        f"torch {torch.__version__}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}"
    )
    yield f"CPU: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if gpu == CPU:
        yield "GPU: none"
    else:
        total, free = management.get_total_memory(gpu), management.get_free_memory(gpu)
        name = management.get_torch_device_name(gpu)
        yield f"GPU: {name}, with {free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    for weights in clip.encoder.prefixes:
        [(storage, _)] = Counter(each.storage for each in weights.matrices.values()).most_common(1)
        yield f"Encoder: {weights.family.title}, {weights.size['blocks']} blocks, {storage}"
    others = set(clip.encoder.matrices.values()).difference(
        *(each.tensors.values() for each in clip.encoder.prefixes)
    )
    for storage, count in Counter(each.storage for each in others).most_common(1):
        model = type(clip.patcher.model).__name__.rstrip("_")
        yield f"Encoder: ComfyUI's {model}, with {count} matrices as {storage}"
    patched = len(clip.patcher.all_patches())
    yield f"Target: {clip.encoder.options.target}. Patched tensors: {patched}"


def _described(trial: _Trial, exact: _Trial) -> Iterator[str]:
    if trial.failure:
        yield f"{trial.option}: failed. ComfyUI's log has the whole error."
        return
    last = trial.statuses[-1]
    assert last.placement is not None
    place = "" if last.placement.mode == trial.option else f", as {last.placement.mode}"
    yield f"{trial.option}{place}: {last.arithmetic}"
    # The reason why the CPU's kernels are not compiled can name a folder.
    yield f"  Kernels: {last.kernels.partition(' (')[0]}"
    yield "  Time: " + ", then ".join(f"{each.seconds:.2f} s" for each in trial.statuses)
    if trial.vram is not None:
        yield f"  Peak VRAM: {trial.vram / 1e9:.2f} GB"
    if trial is not exact and not exact.failure:
        yield f"  Error from exact: {_error(trial, exact):.1e}"


def _problems(trials: Sequence[_Trial], exact: _Trial) -> Iterator[str]:
    on_gpu = []
    for trial in trials:
        if trial.failure:
            yield f"{trial.option} failed: {trial.failure}."
            continue
        arithmetic = " ".join(each.arithmetic for each in trial.statuses)
        limit = max(at for kind, at in _TOLERANCES.items() if kind in arithmetic)
        if not exact.failure and not _error(trial, exact) <= limit:
            yield f"{trial.option} is further than {limit:g} from exact."
        on_gpu += [
            r
            for r, s in zip(trial.reports, trial.statuses, strict=True)
            if s.placement and s.placement.mode != "cpu"
        ]
    # Only a copy that is not waited for could make them differ.
    if any(_distance(each, on_gpu[0]) for each in on_gpu[1:]):
        yield "The runs on the GPU did not all give the same bits."


def _error(trial: _Trial, exact: _Trial) -> float:
    return max(_distance(each, exact.reports[0]) for each in trial.reports)


def _distance(found: Report, expected: Report) -> float:
    """Relative L2, of whichever model is further off."""
    pairs = (found.conditioning[0][0], expected.conditioning[0][0]), (found.glyphs, expected.glyphs)
    return max(
        float((a - b).norm() / b.norm()) for a, b in pairs if a is not None and b is not None
    )
