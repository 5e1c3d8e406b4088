"""Twins of Load CLIP and DualCLIPLoader: the same inputs, and then ours."""

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

import nodes

from ..text_encoders.options import DEVICES, Options
from ..text_encoders.prompt.notices import coded
from .encoder_files import change_mark, file_names, path_of
from .inputs import LOADERS, cache_input, device_input, precision_input
from .watch import Watch

_STOCK_DEVICE = "default"  # which means `auto`

_loaded = Watch(change_mark)


class GlyphLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphLoadCLIP",
            display_name="Load CLIP (Glyph)",
            category=LOADERS,
            description="Load CLIP, with Glyph Encoder computing every Qwen text encoder. Any "
            "other encoder runs on ComfyUI's own code.",
            search_aliases=["load clip", "clip loader", "text encoder", "qwen", "gguf clip"],
            inputs=_inputs(nodes.CLIPLoader, ["clip_name"]),
            outputs=[io.Clip.Output(tooltip="For any node that takes a CLIP.")],
        )

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, **_: object) -> object:
        """Makes ComfyUI load again when a file is replaced."""
        return _loaded.fingerprint(clip_name)

    @classmethod
    def execute(cls, clip_name: str, **choices: Any) -> io.NodeOutput:
        return _load([clip_name], **choices)


class GlyphDualLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphDualLoadCLIP",
            display_name="Load Dual CLIP (Glyph)",
            category=LOADERS,
            description="DualCLIPLoader, with Glyph Encoder computing every Qwen text encoder. Any "
            "other encoder runs on ComfyUI's own code.",
            search_aliases=["dual clip", "dual clip loader", "text encoder", "gguf clip"],
            inputs=_inputs(nodes.DualCLIPLoader, ["clip_name1", "clip_name2"]),
            outputs=[io.Clip.Output(tooltip="For any node that takes a CLIP.")],
        )

    @classmethod
    def fingerprint_inputs(
        cls, clip_name1: str | None = None, clip_name2: str | None = None, **_: object
    ) -> list[object]:
        return [_loaded.fingerprint(name) for name in (clip_name1, clip_name2)]

    @classmethod
    def execute(cls, clip_name1: str, clip_name2: str, **choices: Any) -> io.NodeOutput:
        return _load([clip_name1, clip_name2], **choices)


def _inputs(stock: Any, file_inputs: Sequence[str]) -> list[Any]:
    names = file_names()
    file_tip = "From models/text_encoders: safetensors or GGUF. Of shards, pick any one."
    return [
        *(io.Combo.Input(name, options=names, tooltip=file_tip) for name in file_inputs),
        io.Combo.Input(
            "type",
            options=_stock_options(stock, "type"),
            tooltip="The kind of diffusion model, as in ComfyUI's own loader.",
        ),
        device_input([_STOCK_DEVICE, *DEVICES]),
        precision_input(),
        cache_input(),
    ]


def _stock_options(stock: Any, name: str) -> list[str]:
    """A node of ComfyUI's newer kind lists a combo's options in its settings."""
    kind, *settings = stock.INPUT_TYPES()["required"][name]
    return list(settings[0]["options"] if kind == "COMBO" else kind)


def _load(
    names: Sequence[str],
    type: str,
    device: str = _STOCK_DEVICE,
    precision: str = "balanced",
    cache: bool = True,
) -> io.NodeOutput:
    from .adapter import stock  # Here, to keep ComfyUI's start quick.
    from .adapter.loading import load_twin

    for name in names:
        _loaded.add(name)
    options = Options(type, "comfyui", precision, "auto" if device == _STOCK_DEVICE else device)
    clip = load_twin([path_of(name) for name in names], options, cache)
    notice = stock.explanation(clip)
    return io.NodeOutput(clip, ui={"glyph_notices": [coded(notice)] if notice else []})
