"""Z-Image and FLUX.2 klein, on Qwen3-4B."""

from collections.abc import Iterator
from functools import partial

from ..devtools import standins
from ..devtools.locations import comfyui_dir
from ..text_encoders.families import QWEN3_4B
from . import peers
from .files import Files
from .in_comfyui import error_and_memory, side
from .measuring import LONG_RUNS, Remote, take_turns
from .rows import NO_SLOWER, Row


def rows(files: Files, runs: int) -> Iterator[Row]:
    bf16, quantised = files.qwen("bf16", QWEN3_4B), ("int8_convrot", "nvfp4")
    size = standins.published(QWEN3_4B)

    def z_image(storage: str, precision: str | None) -> Remote:
        return side(files, files.qwen(storage, QWEN3_4B), None, precision, "z_image")

    with z_image("bf16", "balanced") as ours:
        with (
            z_image("bf16", None) as core,
            Remote(partial(peers.Transformers, bf16, size, "z_image")) as peer,
        ):
            timers = ours.timer("62"), core.timer("62"), peer.timer()
            seconds, core_time, peer_time = take_turns(runs, *timers)
            case = "Z-Image, bf16 file"
            yield Row.faster(case, seconds, "core", core_time, NO_SLOWER)
            yield Row.faster(case, seconds, "transformers", peer_time)
            yield from error_and_memory(case, ours.call("findings"), core.call("findings"), 0.03)
        with side(files, bf16, None, "balanced", "z_image", is_twin=True) as twin:
            seconds, plain = take_turns(2 * runs, twin.timer("62"), ours.timer("62"))
        yield Row.within("Z-Image, Load CLIP (Glyph)", seconds, "Glyph CLIP Loader", plain, 1.1)
        for storage in quantised:
            with z_image(storage, "balanced") as other:
                seconds, plain = take_turns(runs, other.timer("62"), ours.timer("62"))
            yield Row.within(f"Z-Image, {storage} file", seconds, "bf16 file", plain, 1.3)

    yield from w4a8_rows(files, runs)
    klein = partial(side, files, bf16, None, target="flux2_klein")
    with klein("balanced") as ours, klein("fast") as fast, klein(None) as core:
        timers = ours.timer("62"), fast.timer("62"), core.timer("62")
        seconds, fast_time, core_time = take_turns(min(runs, LONG_RUNS), *timers)
        case = "FLUX.2 klein, bf16 file"
        yield Row.faster(case, seconds, "core", core_time, NO_SLOWER)
        yield from error_and_memory(case, ours.call("findings"), core.call("findings"), 0.03)
        yield Row.faster(f"{case}, `fast`", fast_time, "core", core_time, NO_SLOWER)


def w4a8_rows(files: Files, runs: int) -> Iterator[Row]:
    storage, case = "asym_w4a8_int8", "Z-Image, W4A8 file"
    if storage not in (comfyui_dir() / "comfy" / "quant_ops.py").read_text(encoding="utf-8"):
        yield Row(case, "not measured", "set COMFYUI_DIR to ComfyUI 0.33.0 or later")
        return
    z_image = partial(side, files, files.qwen(storage, QWEN3_4B), None, target="z_image")
    with z_image("balanced") as ours, z_image(None) as core:
        seconds, core_time = take_turns(min(runs, LONG_RUNS), ours.timer("62"), core.timer("62"))
        yield Row.faster(case, seconds, "core", core_time, 8)
        yield from error_and_memory(case, ours.call("findings"), core.call("findings"), 0.03)
