"""What is compared with what, and the goal of each comparison."""

import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from ..devtools import trained
from ..devtools.oracles import relative_error
from ..devtools.standins import PUBLISHED_QWEN, qwen_recipes
from ..text_encoders.kernels.hardware import cpu_has_bf16
from ..text_encoders.prompt import MAX_QWEN_TOKENS, get_target
from . import corpus_memory, in_comfyui, on_gpu, peers, waits
from .files import Files
from .in_comfyui import Side
from .measuring import in_own_process
from .rows import Row

_HELD_TO_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_BLOCKS_READ = 26
_GB = 1e9


def fp8(files: Files, runs: int) -> Iterator[Row]:
    side = partial(_side, files, runs, "fp8_scaled")
    core = side(None, "0", "62")
    balanced = side("balanced", "0", "62")
    case = "`balanced`, fp8 file"
    yield Row.faster(case, balanced.seconds["62"], "core", core.seconds["62"], 16)
    yield Row.faster(f"{case}, empty prompt", balanced.seconds["0"], "core", core.seconds["0"], 25)
    yield from _error_and_memory(case, balanced, core, 0.03)
    for precision, goal, tolerance in (("exact", 4, 1e-4), ("fast", 30, 0.15)):
        ours, case = side(precision, "62"), f"`{precision}`, fp8 file"
        if not ours.arithmetic.startswith(precision):
            case += f", run as {ours.arithmetic}"
        yield Row.faster(case, ours.seconds["62"], "core", core.seconds["62"], goal)
        # Core rounds scaled fp8 weights to bf16, so it is no yardstick for `exact` on this file.
        yield from _error_and_memory(case, ours, core, None if precision == "exact" else tolerance)


def bf16(files: Files, runs: int) -> Iterator[Row]:
    side = partial(_side, files, runs, "bf16")
    core = side(None, "62")
    peer = in_own_process(partial(peers.transformers_seconds, files.qwen("bf16"), runs))
    ours, case = side("balanced", "256", "62"), "`balanced`, bf16 file"
    yield Row.faster(case, ours.seconds["62"], "core", core.seconds["62"], 9)
    yield Row.faster(case, ours.seconds["62"], "transformers", peer, 1.4)
    yield from _error_and_memory(case, ours, core, 0.03)
    if cpu_has_bf16():
        limit = in_own_process(peers.bf16_flops)
        for tokens, goal in ((62, None), (256, 0.85)):
            seconds = ours.seconds[str(tokens)]
            rate = 2 * tokens * _weights_read() / seconds
            yield Row(
                f"{case}, {tokens} tokens: matrix rate",
                f"{rate / _GB:.0f} GFLOP/s in {seconds:.2f} s",
                f"the machine's best, {limit / _GB:.0f} GFLOP/s",
                f"{rate / limit:.0%}",
                *((f"{goal:.0%}", rate / limit >= goal) if goal else ("", None)),
            )
    exact = _side(files, 1, "bf16", "exact", "62")
    yield from _error_and_memory("`exact`, bf16 file", exact, core, 1e-4)


def gguf(files: Files, runs: int) -> Iterator[Row]:
    for storage in ("Q8_0", "Q4_K"):
        ours = {each: _side(files, runs, storage, each, "62") for each in ("balanced", "fast")}
        if importlib.util.find_spec("llama_cpp") is None:
            times = ", ".join(f"{each} {side.seconds['62']:.2f} s" for each, side in ours.items())
            yield Row(f"GGUF {storage}", times, "not measured: llama-cpp-python is not installed")
            continue
        peer = in_own_process(partial(peers.llama_cpp_seconds, files.qwen(storage), runs))
        faster = min(ours, key=lambda each: ours[each].seconds["62"])
        for each, side in ours.items():
            goal = 1 if each == faster else None
            yield Row.faster(
                f"`{each}`, GGUF {storage}", side.seconds["62"], "llama.cpp", peer, goal
            )


def avx2(files: Files, runs: int) -> Iterator[Row]:
    core, ours = (
        _side(files, runs, "fp8_scaled", precision, "62", variables=_HELD_TO_AVX2).seconds["62"]
        for precision in (None, "balanced")
    )
    yield Row.faster("`balanced`, fp8 file, both held to AVX2", ours, "core", core, 3)


def reuse(files: Files, runs: int) -> Iterator[Row]:
    times = _side(files, runs, "fp8_scaled", "fast", "256", "edit").seconds
    case = "`fast`, 256 tokens, last sentence edited"
    yield Row.faster(case, times["edit"], "fresh", times["256"], 4)
    for storage in ("fp8_scaled", "bf16"):
        times = _side(files, min(runs, 2), storage, "balanced", "batch", "one by one").seconds
        case = f"`balanced`, {storage.removesuffix('_scaled')} file, 32 short prompts in one call"
        yield Row.faster(case, times["batch"], "one by one", times["one by one"], 1.4)


def length(files: Files, runs: int) -> Iterator[Row]:
    side = _side(files, min(runs, 2), "fp8_scaled", "balanced", "100", "300", "1000")
    for tokens, seconds in side.seconds.items():
        rate = f"{1000 * seconds / int(tokens):.1f} ms a token"
        yield Row(f"`balanced`, fp8 file, {tokens} tokens", f"{seconds:.2f} s", result=rate)
    yield Row.below("Private memory, up to 1,000 tokens", side.private_bytes / _GB, 1.5, "GB")
    longest = MAX_QWEN_TOKENS - get_target("hunyuan_image").crop
    side = _side(files, 1, "fp8_scaled", "balanced", "longest")
    case = f"Private memory at both limits ({longest:,} tokens, {side.seconds['longest']:.0f} s)"
    yield Row.below(case, side.private_bytes / _GB, 4, "GB")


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
    files: Files,
    runs: int,
    storage: str,
    precision: str | None,
    *jobs: str,
    variables: dict[str, str] | None = None,
) -> Side:
    work = partial(in_comfyui.measure, files.qwen(storage), files.byt5(), precision, jobs, runs)
    return in_own_process(work, {"GLYPH_ENCODER_CACHE_DIR": str(files.folder), **(variables or {})})


def _error_and_memory(case: str, ours: Side, core: Side, tolerance: float | None) -> Iterator[Row]:
    if tolerance is not None:
        error = relative_error(torch.from_numpy(ours.text), torch.from_numpy(core.text))
        yield Row.below(f"{case}: distance from core", error, tolerance)
    against = f"core, {core.private_bytes / _GB:.1f} GB"
    yield Row.below(f"{case}: private memory", ours.private_bytes / _GB, 1.5, "GB", against)


def _weights_read() -> int:
    first_block = (each for each in qwen_recipes(PUBLISHED_QWEN) if "layers.0." in each.key)
    return _BLOCKS_READ * sum(math.prod(each.shape) for each in first_block)
