"""Load CLIP (Glyph) beside Load CLIP, on types for which Glyph CLIP Loader has no target."""

from collections.abc import Iterator
from dataclasses import replace

from ..devtools import standins
from ..text_encoders.families import QWEN3_4B, QWEN3VL_4B
from .files import Files
from .in_comfyui import error_and_memory, side
from .measuring import take_turns
from .rows import Row

# ComfyUI's Ovis25_2BConfig
_OVIS = replace(standins.published(QWEN3_4B), width=2048, blocks=28, heads=16, feed_forward=6144)


def rows(files: Files, runs: int) -> Iterator[Row]:
    models = {
        "ovis": files.kept("ovis_bf16.safetensors", lambda path: standins.write_qwen(path, _OVIS)),
        "mage": files.qwen("bf16", QWEN3VL_4B),
    }
    for kind, path in models.items():
        with (
            side(files, path, None, None, kind) as core,
            side(files, path, None, "balanced", kind, is_twin=True) as ours,
        ):
            seconds, core_time = take_turns(runs, ours.timer("62"), core.timer("62"))
            found, reference = ours.call("findings"), core.call("findings")
        case = f"{kind.title()}, bf16 file"
        yield Row.faster(case, seconds, "core", core_time, 3)
        yield Row.within(f"{case}: loading", found.load_seconds, "core", reference.load_seconds, 1)
        yield from error_and_memory(case, found, reference, 0.03, gigabytes=0.5)
