"""What is compared with what, and the goal of each comparison."""

import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

from ..devtools import trained
from ..devtools.standins import PUBLISHED_QWEN, qwen_recipes
from ..text_encoders.cpu.compiled.availability import SWITCH
from ..text_encoders.cpu.hardware import cpu_has_bf16, vnni
from ..text_encoders.families import QWEN3_4B
from . import corpus_memory, edit, on_gpu, peers, qwen3, threads, waits
from .files import Files
from .in_comfyui import error_and_memory, side
from .measuring import LONG_RUNS, Remote, in_own_process, take_turns
from .rows import Row

HELD_TO_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_WITH_VNNI = {**HELD_TO_AVX2, "ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"}
_BLOCKS_READ = 26
_GB = 1e9


def fp8(files: Files, runs: int) -> Iterator[Row]:
    both = partial(_both_kernels, files, "fp8_scaled")
    with (
        _side(files, "fp8_scaled", None) as core,
        both("balanced") as balanced,
        both("exact") as exact,
        both("fast") as fast,
    ):
        core_empty, empty, plain_empty, core_time, *times = take_turns(
            runs,
            *(each.timer("0") for each in (core, *balanced)),
            *(each.timer("62") for each in (core, *balanced, *exact, *fast)),
        )
        case = "`balanced`, fp8 file, empty prompt"
        yield Row.faster(case, empty, "core", core_empty, 25, plain_empty)
        # Core rounds scaled fp8 weights to bf16, so it is no yardstick for `exact` on this file.
        aims = ("balanced", 16, 0.03), ("exact", 4, None), ("fast", 42, 0.15)
        reference = core.call("findings")
        for (ours, _), seconds, plain, (precision, goal, tolerance) in zip(
            (balanced, exact, fast), times[::2], times[1::2], aims, strict=True
        ):
            found, case = ours.call("findings"), f"`{precision}`, fp8 file"
            if not found.arithmetic.startswith(precision):
                case += f", run as {found.arithmetic}"
            yield Row.faster(case, seconds, "core", core_time, goal, plain)
            yield from error_and_memory(case, found, reference, tolerance)


def bf16(files: Files, runs: int) -> Iterator[Row]:
    # Core's copy of the weights leaves no room for the mapped file, so it cannot take turns.
    with _side(files, "bf16", None) as core:
        [core_time], reference = take_turns(runs, core.timer("62")), core.call("findings")
    flops, case = 2 * 256 * _weights_read(), "`balanced`, bf16 file"
    with (
        _both_kernels(files, "bf16", "balanced") as sides,
        Remote(partial(peers.Transformers, files.qwen("bf16"))) as peer,
        Remote(partial(peers.BareProducts, flops)) if cpu_has_bf16() else nullcontext() as bare,
    ):
        timers = [sides[0].timer("256"), bare.timer(), sides[1].timer("256")] if bare else []
        *rated, usual, plain, peer_time = take_turns(
            runs, *timers, *(each.timer("62") for each in sides), peer.timer()
        )
        yield Row.faster(case, usual, "core", core_time, 9, plain)
        yield Row.faster(case, usual, "transformers", peer_time, 1.4, plain)
        yield from error_and_memory(case, sides[0].call("findings"), reference, 0.03)
    if rated:
        long, bare_time, plain_long = rated
        yield _matrix_rate(case, 62, usual, plain, flops / bare_time, 0.82)
        yield _matrix_rate(case, 256, long, plain_long, flops / bare_time, 0.85)
    with _side(files, "bf16", "exact") as exact:
        exact.call("seconds", "62")
        yield from error_and_memory("`exact`, bf16 file", exact.call("findings"), reference, 1e-4)


def gguf(files: Files, runs: int) -> Iterator[Row]:
    if importlib.util.find_spec("llama_cpp") is None:
        yield Row("GGUF", "not measured: llama-cpp-python is not installed")
        return
    for storage in ("Q8_0", "Q4_K"):
        with (
            _both_kernels(files, storage, "fast") as fast,
            _both_kernels(files, storage, "balanced") as balanced,
            Remote(partial(peers.LlamaCpp, files.qwen(storage))) as peer,
        ):
            peer_time, *times = take_turns(
                runs, peer.timer(), *(each.timer("62") for each in (*balanced, *fast))
            )
        for precision, seconds, plain in zip(
            ("balanced", "fast"), times[::2], times[1::2], strict=True
        ):
            case, goal = f"`{precision}`, GGUF {storage}", 1 if seconds == min(times[::2]) else None
            yield Row.faster(case, seconds, "llama.cpp", peer_time, goal, plain)


def avx2(files: Files, runs: int) -> Iterator[Row]:
    with (
        _side(files, "fp8_scaled", None, HELD_TO_AVX2) as core,
        _both_kernels(files, "fp8_scaled", "balanced", HELD_TO_AVX2) as sides,
        _side(files, "fp8_scaled", "fast", HELD_TO_AVX2) as fast,
        _side(files, "fp8_scaled", "fast", _WITH_VNNI) if vnni(8) else nullcontext() as with_vnni,
    ):
        timers = (each.timer("62") for each in (core, *sides, fast, with_vnni) if each)
        core_time, seconds, plain, fast_time, *rest = take_turns(min(runs, LONG_RUNS), *timers)
    case = "fp8 file, both held to AVX2"
    yield Row.faster(f"`balanced`, {case}", seconds, "core", core_time, 3, plain)
    yield Row.faster(f"`fast`, {case}", fast_time, "core", core_time, 15)
    if rest:
        yield Row.faster(f"`fast`, {case}, with 256-bit {vnni(8)}", rest[0], "core", core_time, 22)
    else:
        yield Row("`fast` with 256-bit VNNI", "not measured: this CPU has no VNNI")
    yield _against_llama_cpp_on_avx2(files, runs)


def convrot(files: Files, runs: int) -> Iterator[Row]:
    with (
        _side(files, "fp8_scaled", "fast") as prepared,
        _side(files, "int8_convrot", "fast") as ours,
    ):
        prepared_time, seconds = take_turns(runs, prepared.timer("62"), ours.timer("62"))
    case = "`fast`, straight from an int8_convrot file: time"
    against = f"prepared weights, {prepared_time:.2f} s"
    yield Row.below(case, seconds / prepared_time, 1.1, "×", against)


def serial(files: Files, runs: int) -> Iterator[Row]:
    models = {
        "HunyuanImage, fp8 file": (files.qwen("fp8_scaled"), files.byt5(), "hunyuan_image"),
        "Z-Image, int8_convrot file": (files.qwen("int8_convrot", QWEN3_4B), None, "z_image"),
    }
    for (name, model), precision in itertools.product(models.items(), ("balanced", "fast")):
        work = partial(threads.shares, *model, precision, 16, runs)
        with mock.patch.dict(os.environ, GLYPH_ENCODER_CACHE_DIR=str(files.folder)):
            share, gain = in_own_process(work)
        case = f"`{precision}`, {name}: time on one thread alone"
        yield Row.below(case, 100 * share, 5, "%", f"16 threads gain at most {gain:.1f}×")


def reuse(files: Files, runs: int) -> Iterator[Row]:
    with _side(files, "fp8_scaled", "fast") as ours:
        edited, fresh = take_turns(runs, ours.timer("edit 256"), ours.timer("edited 256"))
    yield Row.faster("`fast`, 256 tokens, last sentence edited", edited, "fresh", fresh, 4)
    for storage in ("fp8_scaled", "bf16"):
        with _side(files, storage, "balanced") as ours:
            timers = ours.timer("batch"), ours.timer("one by one")
            batch, singly = take_turns(min(runs, LONG_RUNS), *timers)
        case = f"`balanced`, {storage.removesuffix('_scaled')} file, 32 short prompts"
        yield Row.faster(case, batch, "one by one", singly, 1.4)


def attention(files: Files, runs: int) -> Iterator[Row]:
    """No goal: the kernel is kept for giving a row the same bits whatever follows it."""
    for rows, keys in ((62, 96), (128, 1034)):
        ours, plain = in_own_process(partial(peers.attention_seconds, rows, keys, 20 * runs))
        case = f"Compiled attention, {rows} rows on {keys:,} keys"
        yield Row(
            case, f"{ours * 1e3:.2f} ms", f"torch, {plain * 1e3:.2f} ms", f"{plain / ours:.2f}×"
        )


def length(files: Files, runs: int) -> Iterator[Row]:
    lengths = ("100", "300", "1000")
    with _side(files, "fp8_scaled", "balanced") as ours:
        times = take_turns(min(runs, LONG_RUNS), *map(ours.timer, lengths))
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
    yield Row.below("Loader and hit in a freshly started ComfyUI", first_hit, 1.5, "s")
    start = min(in_own_process(waits.start_seconds) for _ in range(runs))
    yield Row.below("Added to ComfyUI's start", start, 0.1, "s")
    compiling = min(in_own_process(waits.compile_seconds) for _ in range(runs))
    yield Row("Compiling the kernels, once a start", f"{compiling:.2f} s")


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
    "qwen3": qwen3.rows,
    "edit": edit.rows,
    "minimax": edit.minimax,
    **{each.__name__: each for each in (fp8, bf16, gguf, avx2, reuse, length, waiting)},
    **{each.__name__: each for each in (convrot, serial, attention, collections, errors)},
}


def _side(
    files: Files, storage: str, precision: str | None, variables: dict[str, str] | None = None
) -> Remote:
    return side(files, files.qwen(storage), files.byt5(), precision, variables=variables)


@contextmanager
def _both_kernels(
    files: Files, storage: str, precision: str, variables: dict[str, str] | None = None
) -> Iterator[tuple[Remote, Remote]]:
    """Our encoder as it comes, and held to plain torch."""
    with (
        _side(files, storage, precision, variables) as ours,
        _side(files, storage, precision, {**(variables or {}), SWITCH: "torch"}) as plain,
    ):
        yield ours, plain


def _against_llama_cpp_on_avx2(files: Files, runs: int) -> Row:
    case = "`fast`, GGUF Q8_0, both held to AVX2"
    # No variable holds llama.cpp back, so it must have been built so.
    build = {"LLAMA_CPP_LIB_PATH": str(files.avx2_llama_cpp)} if files.avx2_llama_cpp else {}
    with mock.patch.dict(os.environ, build):
        if not (importlib.util.find_spec("llama_cpp") and in_own_process(peers.llama_cpp_is_avx2)):
            return Row(case, "not measured: it needs llama-cpp-python built for AVX2 alone")
    with (
        _side(files, "Q8_0", "fast", HELD_TO_AVX2) as ours,
        Remote(partial(peers.LlamaCpp, files.qwen("Q8_0")), build) as peer,
    ):
        seconds, peer_time = take_turns(runs, ours.timer("62"), peer.timer())
    return Row.faster(case, seconds, "llama.cpp", peer_time, 1.5)


def _matrix_rate(
    case: str, tokens: int, seconds: float, plain: float, limit: float, goal: float | None
) -> Row:
    flops = 2 * tokens * _weights_read()
    share = flops / seconds / limit
    return Row(
        f"{case}, {tokens} tokens: matrix rate",
        f"{flops / seconds / _GB:.0f} GFLOP/s in {seconds:.2f} s",
        f"bare products, {limit / _GB:.0f} GFLOP/s",
        f"{share:.0%}",
        f"{goal:.0%}" if goal else "",
        share >= goal if goal else None,
        plain=f"{plain:.2f} s, {flops / plain / limit:.0%}",
    )


def _weights_read() -> int:
    first_block = (each for each in qwen_recipes(PUBLISHED_QWEN) if "layers.0." in each.key)
    return _BLOCKS_READ * sum(math.prod(each.shape) for each in first_block)
