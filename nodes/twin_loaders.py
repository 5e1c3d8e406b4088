"""Twins of ComfyUI's loaders of text encoders: the same inputs, and then ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

import nodes

from ..text_encoders.options import DEVICES, Options
from ..text_encoders.prompt.notices import coded
from .encoder_files import change_mark, file_names, path_of
from .inputs import LOADERS, cache_input, device_input, precision_input
from .watch import Watch

_STOCK_DEVICE = "default"  # which means `auto`
_FILE_TIP = (
    "A safetensors or GGUF file in models/text_encoders. If the encoder is split into several "
    "files, choose any one of them."
)

_loaded = Watch(change_mark)


class GlyphLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            node_id="GlyphLoadCLIP",
            display_name="Load CLIP (Glyph)",
            description="Loads a text encoder as Load CLIP does, and runs it with Glyph Encoder.",
            search_aliases=["load clip", "clip loader", "text encoder", "qwen", "gguf clip"],
            inputs=_inputs(nodes.CLIPLoader, ["clip_name"]),
        )

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, **_: object) -> object:
        """Makes ComfyUI load again when a file is replaced."""
        return _loaded.fingerprint(clip_name)

    @classmethod
    def execute(cls, clip_name: str, **choices: Any) -> io.NodeOutput:
        return _load([_watched(clip_name)], **choices)


class GlyphDualLoadCLIP(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            node_id="GlyphDualLoadCLIP",
            display_name="Load Dual CLIP (Glyph)",
            description="Loads two text encoders as DualCLIPLoader does, and runs them with "
            "Glyph Encoder.",
            search_aliases=["dual clip", "dual clip loader", "text encoder", "gguf clip"],
            inputs=_inputs(nodes.DualCLIPLoader, ["clip_name1", "clip_name2"]),
        )

    @classmethod
    def fingerprint_inputs(
        cls, clip_name1: str | None = None, clip_name2: str | None = None, **_: object
    ) -> list[object]:
        return [_loaded.fingerprint(name) for name in (clip_name1, clip_name2)]

    @classmethod
    def execute(cls, clip_name1: str, clip_name2: str, **choices: Any) -> io.NodeOutput:
        return _load([_watched(clip_name1), _watched(clip_name2)], **choices)


class GlyphLTXTextEncoderLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            node_id="GlyphLTXTextEncoderLoader",
            display_name="Load LTX Text Encoder (Glyph)",
            description="Loads LTX's text encoder as ComfyUI's loader does, and runs it with "
            "Glyph Encoder.",
            search_aliases=["ltxv audio text encoder", "ltxav", "gemma", "gguf clip"],
            inputs=[
                io.Combo.Input("text_encoder", options=file_names(), tooltip=_FILE_TIP),
                io.Combo.Input(
                    "ckpt_name",
                    options=folder_paths.get_filename_list("checkpoints"),
                    tooltip="LTX's checkpoint. Only its text projection is read.",
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, text_encoder: str | None = None, **_: object) -> object:
        return _loaded.fingerprint(text_encoder)

    @classmethod
    def execute(cls, text_encoder: str, ckpt_name: str, **choices: Any) -> io.NodeOutput:
        checkpoint = Path(folder_paths.get_full_path_or_raise("checkpoints", ckpt_name))
        return _load([_watched(text_encoder), checkpoint], "ltxv", **choices)


def _schema(inputs: list[Any], **texts: Any) -> io.Schema:
    return io.Schema(
        category=LOADERS,
        inputs=[*inputs, device_input([_STOCK_DEVICE, *DEVICES]), precision_input(), cache_input()],
        outputs=[io.Clip.Output(tooltip="For any node that takes a CLIP.")],
        has_intermediate_output=True,
        **texts,
    )


def _inputs(stock: Any, file_inputs: Sequence[str]) -> list[Any]:
    names = file_names()
    return [
        *(io.Combo.Input(name, options=names, tooltip=_FILE_TIP) for name in file_inputs),
        io.Combo.Input(
            "type",
            options=_stock_options(stock, "type"),
            tooltip="The kind of diffusion model, as in ComfyUI's loader.",
        ),
    ]


def _stock_options(stock: Any, name: str) -> list[str]:
    """A node of ComfyUI's newer kind lists a combo's options in its settings."""
    kind, *settings = stock.INPUT_TYPES()["required"][name]
    return list(settings[0]["options"] if kind == "COMBO" else kind)


def _watched(name: str) -> Path:
    _loaded.add(name)
    return path_of(name)


def _load(
    paths: Sequence[Path],
    type: str,
    device: str = _STOCK_DEVICE,
    precision: str = "balanced",
    cache: bool = True,
) -> io.NodeOutput:
    from .adapter import builtin  # Here, to keep ComfyUI's start quick.
    from .adapter.loading.loaders import load_type

    options = Options(type, "comfyui", precision, "auto" if device == _STOCK_DEVICE else device)
    clip = load_type(paths, options, cache)
    notice = builtin.explanation(clip)
    return io.NodeOutput(clip, ui={"glyph_notices": [coded(notice)] if notice else []})
