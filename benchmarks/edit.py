"""What a second prompt costs when it shares its pictures, or its beginning, with the first."""

from collections.abc import Iterator

import numpy as np

from ..text_encoders.families import QWEN3VL_32B
from .files import Files
from .in_comfyui import error_and_memory, side
from .measuring import LONG_RUNS, take_turns
from .rows import NO_SLOWER, Row


def rows(files: Files, runs: int) -> Iterator[Row]:
    runs = min(runs, LONG_RUNS)
    yield from _edit_plus(files, runs)
    yield from _rewording(files, runs)


def minimax(files: Files, runs: int) -> Iterator[Row]:
    """MiniMax H3's encoder, once. Its file alone is larger than many machines' free memory."""
    with side(files, files.qwen("nvfp4_awq", QWEN3VL_32B), None, "balanced", "minimax_h3") as ours:
        first, again = ours.call("seconds", "picture"), ours.call("seconds", "instruction")
        memory = ours.call("findings").private_bytes
    case = "MiniMax H3, nvfp4 file, a picture of 1,024 tokens"
    yield Row.faster(f"{case}: a new prompt", again, "the first", first)
    yield Row.below(f"{case}: private memory", memory / 1e9, 3, "GB")


def _edit_plus(files: Files, runs: int) -> Iterator[Row]:
    qwen = files.qwen("fp8_scaled")
    with (
        side(files, qwen, None, "balanced", "qwen_image") as ours,
        side(files, qwen, None, None, "qwen_image") as core,
    ):
        ours.call("seconds", "picture")  # the edit template is computed once for a file
        timers = ours.timer("picture"), ours.timer("instruction"), core.timer("instruction")
        first, again, core_time = take_turns(runs, *timers)
        case = "Edit Plus, fp8 file"
        yield Row.faster(f"{case}: a new instruction", again, "our first encode", first, 4)
        yield Row.faster(f"{case}: a new instruction", again, "core", core_time, 10)
        yield Row.faster(
            f"{case}: the first encode of a picture", first, "core", core_time, NO_SLOWER
        )
        yield from error_and_memory(case, ours.call("findings"), core.call("findings"), 0.03)
        with side(files, qwen, None, "balanced", "qwen_image", is_twin=True) as twin:
            twin.call("seconds", "picture")
            both = (each.timer("instruction") for each in (twin, ours))
            seconds, again = take_turns(4 * runs, *both)
        case = "Edit Plus, Load CLIP (Glyph): a new instruction"
        yield Row.within(case, seconds, "Glyph CLIP Loader", again, 1.1)


def _rewording(files: Files, runs: int) -> Iterator[Row]:
    with side(files, files.qwen("fp8_scaled"), files.byt5(), "balanced") as ours:
        reworded, fresh = take_turns(runs, ours.timer("edit 280"), ours.timer("edited 280"))
        expected = ours.call("findings").text
        ours.call("seconds", "edit 280")
        differing = int(np.count_nonzero(ours.call("findings").text != expected))
    case = "`balanced`, 280 tokens, last sentence reworded"
    yield Row.faster(case, reworded, "fresh", fresh, 4)
    yield Row.below(f"{case}: values that differ from a fresh encode's", differing, 0)
