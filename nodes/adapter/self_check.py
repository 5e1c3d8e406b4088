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
from pathlib import Path

import comfy.model_management as management
import comfyui_version
import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.engine.engine import Engine
from ...text_encoders.engine.lineup import Lineup
from ...text_encoders.engine.result import Encoding
from ...text_encoders.weights import Residence
from . import dynamic
from .clip import GlyphCLIP
from .host import ComfyHost

_log = logging.getLogger(__name__)

_PROMPT = (
    'A bakery at dawn in light rain, with a painted sign that says "FRESH BREAD" above its door.'
)
# By the type of the products: several times the errors in docs/speed.md.
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.03, "int16": 0.03, "int8": 0.15}
_ON_GPU = ("gpu_streamed", "auto", "gpu")  # the last may evict other models, which `auto` minds
# From where a path begins to the end of the line, since it may hold spaces; or a file's name.
_PRIVATE = re.compile(r"\S*[/\\].*|\S+\.(?:safetensors|gguf|ckpt|pth?|bin)\b")


@dataclass
class _Trial:
    option: str
    encodings: list[Encoding] = field(default_factory=list)  # the first, and on a GPU a second
    vram: int | None = None
    failure: str = ""  # the cause

    @property
    def lacked_vram(self) -> bool:
        """It stepped down as an encode does, which is no fault."""
        places = {each.placement.mode for each in self.encodings if each.placement}
        return bool(places - ({"gpu", "gpu_streamed"} if self.option == "auto" else {self.option}))


def check(clip: GlyphCLIP, version: str) -> str:
    lineup, gpu = clip.cond_stage_model.engine.lineup, clip.patcher.load_device
    gpu = management.get_torch_device() if gpu == CPU else gpu
    is_readable = all(management.supports_cast(gpu, each) for each in clip.cond_stage_model.dtypes)
    precision = lineup.options.precision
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
            "PASSED. Every result agrees with exact on the CPU. The card has too little free VRAM "
            f"for {' and '.join(cramped)}, which stepped down as shown below."
        )
    else:
        verdict = "PASSED. Every placement agrees with exact on the CPU."
    return "\n".join([f"Verdict: {verdict}", "", *lines])


class _MeasuringHost(ComfyHost):
    vram_used: int | None = None

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Counts from here, since making room for the weights may have freed other models."""
        torch_side = getattr(torch, self.gpu.type, None) if self.gpu else None
        counters = torch_side if hasattr(torch_side, "max_memory_allocated") else None
        if counters:
            counters.reset_peak_memory_stats(self.gpu)
            others = counters.memory_allocated(self.gpu) - self._patcher.loaded_size()
        with super().computing():
            yield
        if counters:
            self.vram_used = counters.max_memory_allocated(self.gpu) - others


def _try(clip: GlyphCLIP, option: str, precision: str, device: torch.device) -> _Trial:
    model, trial = clip.cond_stage_model, _Trial(option)
    loaded = model.engine.lineup
    options = replace(loaded.options, precision=precision)
    lineup = Lineup(loaded.text.weights, loaded.glyphs.weights if loaded.glyphs else None, options)
    engine = Engine(lineup, None, model.engine.prepared_folder)
    patcher = clip.patcher.clone()
    patcher.load_device = device
    request = model.tokenizer.request_of(clip.tokenize(_PROMPT))
    host = _MeasuringHost(patcher, option)
    _leave_gpu(host, lineup.residences)
    try:
        for _ in range(1 if device == CPU else 2):
            engine.beginnings.forget()
            trial.encodings += engine.encode([request], host)
            if host.vram_used is not None:
                paged = dynamic.vram_bytes(lineup.residences)
                trial.vram = max(trial.vram or 0, host.vram_used + paged)
    except Exception as error:  # a cancel is no Exception
        _log.exception("Glyph Encoder: the self-check failed with device %s.", option)
        trial.failure = _cause(error, [model.weights.name for model in lineup.models])
    finally:
        _leave_gpu(host, lineup.residences)
    return trial


def _cause(error: Exception, file_names: Sequence[str]) -> str:
    message = str(error).strip().partition("\n")[0]
    for name in file_names:
        message = message.replace(name, "the encoder's file")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}, line {frame.lineno}"
    return f"{type(error).__name__} ({where}): {_PRIVATE.sub('[path]', message).rstrip('.')}"


def _leave_gpu(host: ComfyHost, residences: Sequence[Residence]) -> None:
    if host.gpu is not None:
        host.release(residences)
        if dynamic.is_on(host.gpu):
            management.reset_cast_buffers()


def _setting(clip: GlyphCLIP, gpu: torch.device, version: str) -> Iterator[str]:
    lineup = clip.cond_stage_model.engine.lineup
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
    for weights in (model.weights for model in lineup.models):
        [(storage, _)] = Counter(each.storage for each in weights.matrices.values()).most_common(1)
        yield f"Encoder: {weights.family.title}, {weights.size['blocks']} blocks, {storage}"
    yield f"Target: {lineup.options.target}. Patched tensors: {len(clip.patcher.all_patches())}"


def _described(trial: _Trial, exact: _Trial) -> Iterator[str]:
    if trial.failure:
        yield f"{trial.option}: stopped. ComfyUI's log has the whole error."
        return
    last = trial.encodings[-1]
    assert last.placement is not None
    place = "" if last.placement.mode == trial.option else f", as {last.placement.mode}"
    yield f"{trial.option}{place}: {last.arithmetic}"
    # The reason why the CPU's kernels are not compiled can name a folder.
    yield f"  Kernels: {last.kernels.partition(' (')[0]}"
    yield "  Time: " + ", then ".join(f"{each.seconds:.2f} s" for each in trial.encodings)
    if trial.vram is not None:
        yield f"  Peak VRAM: {trial.vram / 1e9:.2f} GB"
    if trial is not exact and not exact.failure:
        yield f"  Error from exact: {_error(trial, exact):.1e}"


def _problems(trials: Sequence[_Trial], exact: _Trial) -> Iterator[str]:
    on_gpu = []
    for trial in trials:
        if trial.failure:
            yield f"{trial.option} stopped with {trial.failure}."
            continue
        arithmetic = " ".join(each.arithmetic for each in trial.encodings)
        limit = max(at for kind, at in _TOLERANCES.items() if kind in arithmetic)
        if not exact.failure and not _error(trial, exact) <= limit:
            yield f"{trial.option} is further than {limit:g} from exact."
        on_gpu += [e for e in trial.encodings if e.placement and e.placement.mode != "cpu"]
    # Only a copy that is not waited for could make them differ.
    if any(_distance(each, on_gpu[0]) for each in on_gpu[1:]):
        yield "The runs on the GPU did not all give the same bits."


def _error(trial: _Trial, exact: _Trial) -> float:
    return max(_distance(each, exact.encodings[0]) for each in trial.encodings)


def _distance(found: Encoding, expected: Encoding) -> float:
    """Relative L2, of whichever model is further off."""
    pairs = (found.text, expected.text), (found.glyphs, expected.glyphs)
    return max(
        float((a - b).norm() / b.norm()) for a, b in pairs if a is not None and b is not None
    )
