"""What is compared with what, and the goal of each comparison."""

from collections.abc import Callable, Iterator
from functools import partial

from ..devtools import trained
from ..text_encoders.cpu.compiled.availability import SWITCH
from . import (
    any_encoder,
    corpus_memory,
    edit,
    on_gpu,
    others,
    peers,
    qwen3,
    twins,
    waits,
    working_memory,
    writing,
)
from .files import Files
from .in_comfyui import error_and_memory, side
from .measuring import LONG_RUNS, Remote, in_own_process, take_turns
from .rows import NO_SLOWER, Row

_GB = 1e9


def fp8(files: Files, runs: int) -> Iterator[Row]:
    ours = partial(_side, files, "fp8_scaled")
    with (
        ours(None) as core,
        ours("balanced") as balanced,
        ours("exact") as exact,
        ours("fast") as fast,
        ours("balanced", {SWITCH: "torch"}) as plain,
    ):
        # Core rounds scaled fp8 weights to bf16, so it is no yardstick for `exact` on this file.
        sides = [(balanced, 0.03), (exact, None), (fast, 0.15), (plain, 0.03)]
        timers = (each.timer("62") for each, _ in sides)
        core_time, *times = take_turns(min(runs, LONG_RUNS), core.timer("62"), *timers)
        for (each, tolerance), seconds in zip(sides, times, strict=True):
            found = each.call("findings")
            case = f"HunyuanImage, fp8 file, {found.arithmetic}{', plain torch' * (each is plain)}"
            yield Row.faster(case, seconds, "core", core_time, NO_SLOWER)
            yield from error_and_memory(case, found, core.call("findings"), tolerance)


def bf16(files: Files, runs: int) -> Iterator[Row]:
    # Core's copy of the weights leaves no room for the mapped file, so it cannot take turns.
    with _side(files, "bf16", None) as core:
        [core_time] = take_turns(min(runs, LONG_RUNS), core.timer("62"))
        reference = core.call("findings")
    case = "HunyuanImage, bf16 file, `balanced`"
    with (
        _side(files, "bf16", "balanced") as ours,
        Remote(partial(peers.Transformers, files.qwen("bf16"))) as peer,
    ):
        seconds, peer_time = take_turns(runs, ours.timer("62"), peer.timer())
        yield Row.faster(case, seconds, "core", core_time, NO_SLOWER)
        yield Row.faster(case, seconds, "transformers", peer_time)
        yield from error_and_memory(case, ours.call("findings"), reference, 0.03)
    with _side(files, "bf16", "exact") as exact:
        exact.call("seconds", "62")
        case = "HunyuanImage, bf16 file, `exact`"
        yield from error_and_memory(case, exact.call("findings"), reference, 1e-4)


def gguf(files: Files, runs: int) -> Iterator[Row]:
    peers.install_llama_cpp(files.folder)
    for storage in ("Q8_0", "Q4_K"):
        with (
            _side(files, storage, "balanced") as balanced,
            _side(files, storage, "fast") as fast,
            Remote(partial(peers.LlamaCpp, files.qwen(storage))) as peer,
        ):
            timers = peer.timer(), balanced.timer("62"), fast.timer("62")
            peer_time, *times = take_turns(runs, *timers)
        for precision, seconds in zip(("balanced", "fast"), times, strict=True):
            case = f"HunyuanImage, GGUF {storage}, `{precision}`"
            yield Row.faster(case, seconds, "llama.cpp", peer_time)


def convrot(files: Files, runs: int) -> Iterator[Row]:
    with (
        _side(files, "fp8_scaled", "fast") as prepared,
        _side(files, "int8_convrot", "fast") as ours,
    ):
        prepared_time, seconds = take_turns(runs, prepared.timer("62"), ours.timer("62"))
    case = "`fast`, straight from an int8_convrot file"
    yield Row.within(case, seconds, "prepared weights", prepared_time, 1.1)


def batch(files: Files, runs: int) -> Iterator[Row]:
    with _side(files, "fp8_scaled", "balanced") as ours:
        timers = ours.timer("batch"), ours.timer("one by one")
        together, singly = take_turns(min(runs, LONG_RUNS), *timers)
    case = "HunyuanImage, 32 short prompts in a batch"
    yield Row.faster(case, together, "one by one", singly, NO_SLOWER)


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
    "twins": twins.rows,
    "writing": writing.rows,
    "others": others.rows,
    "any": any_encoder.rows,
    "working-memory": working_memory.rows,
    **{each.__name__: each for each in (fp8, bf16, gguf, convrot, batch, length)},
    **{each.__name__: each for each in (waiting, collections, errors)},
}


def _side(
    files: Files, storage: str, precision: str | None, variables: dict[str, str] | None = None
) -> Remote:
    return side(files, files.qwen(storage), files.byt5(), precision, variables=variables)
