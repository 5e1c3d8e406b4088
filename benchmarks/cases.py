"""What is compared with what, and the goal of each comparison."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch

from ..devtools import trained
from ..devtools.oracles import relative_error
from ..devtools.standins import PUBLISHED_QWEN, qwen_recipes
from ..text_encoders.kernels.hardware import cpu_has_bf16
from . import corpus_memory, on_gpu, peers, waits
from .files import Files
from .in_comfyui import Findings, Side
from .measuring import Remote, in_own_process, take_turns
from .rows import Row

_HELD_TO_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_BLOCKS_READ = 26
_LONG_RUNS = 2  # for jobs that take about a minute
_GB = 1e9


def fp8(files: Files, runs: int) -> Iterator[Row]:
    side = partial(_side, files, "fp8_scaled")
    with (
        side(None) as core,
        side("balanced") as balanced,
        side("exact") as exact,
        side("fast") as fast,
    ):
        sides = core, balanced, exact, fast
        core_empty, empty, core_time, *times = take_turns(
            runs, core.timer("0"), balanced.timer("0"), *(each.timer("62") for each in sides)
        )
        yield Row.faster("`balanced`, fp8 file, empty prompt", empty, "core", core_empty, 25)
        # Core rounds scaled fp8 weights to bf16, so it is no yardstick for `exact` on this file.
        aims = ("balanced", 16, 0.03), ("exact", 4, None), ("fast", 30, 0.15)
        reference = core.call("findings")
        for ours, seconds, (precision, goal, tolerance) in zip(sides[1:], times, aims, strict=True):
            found, case = ours.call("findings"), f"`{precision}`, fp8 file"
            if not found.arithmetic.startswith(precision):
                case += f", run as {found.arithmetic}"
            yield Row.faster(case, seconds, "core", core_time, goal)
            yield from _error_and_memory(case, found, reference, tolerance)


def bf16(files: Files, runs: int) -> Iterator[Row]:
    # Core's copy of the weights leaves no room for the mapped file, so it cannot take turns.
    with _side(files, "bf16", None) as core:
        [core_time], reference = take_turns(runs, core.timer("62")), core.call("findings")
    flops, case = 2 * 256 * _weights_read(), "`balanced`, bf16 file"
    with (
        _side(files, "bf16", "balanced") as ours,
        Remote(partial(peers.Transformers, files.qwen("bf16"))) as peer,
        Remote(partial(peers.BareProducts, flops)) if cpu_has_bf16() else nullcontext() as bare,
    ):
        timers = [ours.timer("256"), bare.timer()] if bare else []
        *rated, usual, peer_time = take_turns(runs, *timers, ours.timer("62"), peer.timer())
        yield Row.faster(case, usual, "core", core_time, 9)
        yield Row.faster(case, usual, "transformers", peer_time, 1.4)
        yield from _error_and_memory(case, ours.call("findings"), reference, 0.03)
    if rated:
        for tokens, seconds, goal in ((62, usual, None), (256, rated[0], 0.85)):
            rate, limit = flops * tokens / 256 / seconds, flops / rated[1]
            yield Row(
                f"{case}, {tokens} tokens: matrix rate",
                f"{rate / _GB:.0f} GFLOP/s in {seconds:.2f} s",
                f"bare products, {limit / _GB:.0f} GFLOP/s",
                f"{rate / limit:.0%}",
                *((f"{goal:.0%}", rate / limit >= goal) if goal else ("", None)),
            )
    with _side(files, "bf16", "exact") as exact:
        exact.call("seconds", "62")
        yield from _error_and_memory("`exact`, bf16 file", exact.call("findings"), reference, 1e-4)


def gguf(files: Files, runs: int) -> Iterator[Row]:
    if importlib.util.find_spec("llama_cpp") is None:
        yield Row("GGUF", "not measured: llama-cpp-python is not installed")
        return
    for storage in ("Q8_0", "Q4_K"):
        with (
            _side(files, storage, "fast") as fast,
            _side(files, storage, "balanced") as balanced,
            Remote(partial(peers.LlamaCpp, files.qwen(storage))) as peer,
        ):
            peer_time, *times = take_turns(
                runs, peer.timer(), balanced.timer("62"), fast.timer("62")
            )
        for precision, seconds in zip(("balanced", "fast"), times, strict=True):
            goal = 1 if seconds == min(times) else None
            yield Row.faster(
                f"`{precision}`, GGUF {storage}", seconds, "llama.cpp", peer_time, goal
            )


def avx2(files: Files, runs: int) -> Iterator[Row]:
    side = partial(_side, files, "fp8_scaled", variables=_HELD_TO_AVX2)
    with side(None) as core, side("balanced") as ours:
        core_time, seconds = take_turns(min(runs, _LONG_RUNS), core.timer("62"), ours.timer("62"))
    yield Row.faster("`balanced`, fp8 file, both held to AVX2", seconds, "core", core_time, 3)


def reuse(files: Files, runs: int) -> Iterator[Row]:
    with _side(files, "fp8_scaled", "fast") as ours:
        edit, fresh = take_turns(runs, ours.timer("edit"), ours.timer("256"))
    yield Row.faster("`fast`, 256 tokens, last sentence edited", edit, "fresh", fresh, 4)
    for storage in ("fp8_scaled", "bf16"):
        with _side(files, storage, "balanced") as ours:
            timers = ours.timer("batch"), ours.timer("one by one")
            batch, singly = take_turns(min(runs, _LONG_RUNS), *timers)
        case = f"`balanced`, {storage.removesuffix('_scaled')} file, 32 short prompts"
        yield Row.faster(case, batch, "one by one", singly, 1.4)


def length(files: Files, runs: int) -> Iterator[Row]:
    lengths = ("100", "300", "1000")
    with _side(files, "fp8_scaled", "balanced") as ours:
        times = take_turns(min(runs, _LONG_RUNS), *map(ours.timer, lengths))
        for tokens, seconds in zip(lengths, times, strict=True):
            rate = f"{1000 * seconds / int(tokens):.0f} ms a token"
            yield Row(f"`balanced`, fp8 file, {tokens} tokens", f"{seconds:.2f} s", result=rate)
        memory = ours.call("findings").private_bytes
        yield Row.below("Private memory up to 1,000 tokens", memory / _GB, 1.5, "GB")
        case = f"Private memory at both token limits ({ours.call('seconds', 'longest'):.0f} s)"
        yield Row.below(case, ours.call("findings").private_bytes / _GB, 4, "GB")


def waiting(files: Files, runs: int) -> Iterator[Row]:
    weights = files.qwen("fp8_scaled"), files.byt5()
    hit = in_own_process(partial(waits.hit_seconds, *weights, runs))
    yield Row.below("A cache hit", 1000 * hit, 20, "ms")
    first_hit = waits.first_hit_seconds(*weights, runs)
    yield Row.below("Loader and hit in a freshly started ComfyUI", first_hit, 1, "s")
    start = min(in_own_process(waits.start_seconds) for _ in range(runs))
    yield Row.below("Added to ComfyUI's start", start, 0.1, "s")


def collections(files: Files, runs: int) -> Iterator[Row]:
    (few, small), (many, large) = corpus_memory.measure(files.folder).items()
    yield Row(
        f"`encode`, private memory at {many:,} prompts",
        f"{large / 1e6:.0f} MB",
        f"{few:,} prompts, {small / 1e6:.0f} MB",
        f"{large / small:.2f}×",
        "≤ 1.1×",
        large <= 1.1 * small,
    )


def errors(files: Files, runs: int) -> Iterator[Row]:
    qwen, byt5 = in_own_process(trained.qwen_errors), in_own_process(trained.byt5_errors)
    yield Row.below("Trained Qwen blocks, `exact`: error", qwen["exact"], 1e-4)
    for precision, yardstick in (("balanced", "all bf16"), ("fast", "fp8 file")):
        case = f"Trained Qwen blocks, `{precision}`: error"
        yield Row.below(case, qwen[precision], qwen[yardstick], against=yardstick)
    case = "Trained ByT5 blocks: error"
    yield Row.below(case, byt5["every precision"], byt5["all bf16"], against="all bf16")


GROUPS: dict[str, Callable[[Files, int], Iterator[Row]]] = {
    "gpu": on_gpu.rows,
    **{each.__name__: each for each in (fp8, bf16, gguf, avx2, reuse, length, waiting)},
    **{each.__name__: each for each in (collections, errors)},
}


def _side(
    files: Files, storage: str, precision: str | None, variables: dict[str, str] | None = None
) -> Remote:
    build = partial(Side, files.qwen(storage), files.byt5(), precision)
    return Remote(build, {"GLYPH_ENCODER_CACHE_DIR": str(files.folder), **(variables or {})})


def _error_and_memory(
    case: str, ours: Findings, core: Findings, tolerance: float | None
) -> Iterator[Row]:
    if tolerance is not None:
        error = relative_error(torch.from_numpy(ours.text), torch.from_numpy(core.text))
        yield Row.below(f"{case}: distance from core", error, tolerance)
    against = f"core, {core.private_bytes / _GB:.1f} GB"
    yield Row.below(f"{case}: private memory", ours.private_bytes / _GB, 1.5, "GB", against)


def _weights_read() -> int:
    first_block = (each for each in qwen_recipes(PUBLISHED_QWEN) if "layers.0." in each.key)
    return _BLOCKS_READ * sum(math.prod(each.shape) for each in first_block)
