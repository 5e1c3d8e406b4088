"""Twins of ComfyUI's loaders of text encoders: the same inputs, and then ours."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import folder_paths
from comfy_api.latest import io

import nodes

from ..text_encoders.errors import UnsupportedFormat, WeightFileError
from ..text_encoders.options import DEVICES, Options
from ..text_encoders.prompt.notices import Notice, coded
from . import stock_loaders
from .encoder_files import CHECKPOINTS, FOLDER, change_mark, file_names, folder_of, path_of
from .inputs import LOADERS, cache_input, device_input, precision_input
from .watch import Watch

LTX_TYPE = "ltxv"
LETTERED_TYPES = ("hunyuan_image", "hunyuan_video_15")  # each is also the name of its target
NO_LETTERING_RULES = Notice(
    "no_lettering_rules",
    "ComfyUI reads the quotes in this prompt. Glyph Encoder's lettering rules need Glyph CLIP "
    "Loader: right-click the loader and choose Switch to Glyph Encoder.",
)
OWN_LOADER = Notice(
    "own_loader", "Glyph Encoder does not support these choices, so this loader runs without it."
)
_STOCK_DEVICE = "default"  # which means `auto`
_FILE_TIP = (
    "A safetensors or GGUF file in models/text_encoders. If the encoder is split into several "
    "files, choose any one of them."
)

_loaded = {
    each: Watch(functools.partial(change_mark, folder=each)) for each in (FOLDER, CHECKPOINTS)
}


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
        return _fingerprints(clip_name=clip_name)

    @classmethod
    def execute(cls, clip_name: str, **choices: Any) -> io.NodeOutput:
        return _load({"clip_name": clip_name}, choices)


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
        return _fingerprints(clip_name1=clip_name1, clip_name2=clip_name2)

    @classmethod
    def execute(cls, clip_name1: str, clip_name2: str, **choices: Any) -> io.NodeOutput:
        return _load({"clip_name1": clip_name1, "clip_name2": clip_name2}, choices)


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
                    options=folder_paths.get_filename_list(CHECKPOINTS),
                    tooltip="LTX's checkpoint. Only its text projection is read.",
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(
        cls, text_encoder: str | None = None, ckpt_name: str | None = None, **_: object
    ) -> object:
        return _fingerprints(text_encoder=text_encoder, ckpt_name=ckpt_name)

    @classmethod
    def execute(cls, text_encoder: str, ckpt_name: str, **choices: Any) -> io.NodeOutput:
        return _load({"text_encoder": text_encoder, "ckpt_name": ckpt_name}, choices)


def is_unsupported(error: WeightFileError) -> bool:
    """Whether another loader may run these files rightly, though we cannot."""
    from .adapter.encoder import NotUnderstood  # Here and below, to keep ComfyUI's start quick.

    return isinstance(error.__context__, UnsupportedFormat | NotUnderstood)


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


def _fingerprints(**files: str | None) -> list[object]:
    marks = [_loaded[folder_of(input_)].fingerprint(name) for input_, name in files.items()]
    return [*marks, stock_loaders.running_as()]  # which may give another CLIP for the same files


def _load(files: Mapping[str, str], choices: Mapping[str, Any]) -> io.NodeOutput:
    from .adapter import builtin
    from .adapter.clip import GlyphCLIP

    stock = stock_loaders.running_as()
    try:
        clip = _clip_of(files, **choices)
    except WeightFileError as refusal:
        if not (stock and stock_loaders.is_installed(stock) and is_unsupported(refusal)):
            raise
        clip = stock_loaders.load_with(stock, {**files, **choices})
        builtin.explain(clip, OWN_LOADER)
    if stock and isinstance(clip, GlyphCLIP) and choices.get("type") in LETTERED_TYPES:
        clip.encoder.notices.append(NO_LETTERING_RULES)
    # With nothing to tell, a run's history has the outputs that a script expects of its graph.
    notice = builtin.explanation(clip)
    return io.NodeOutput(clip, ui={"glyph_notices": [coded(notice)]} if notice else None)


def _clip_of(
    files: Mapping[str, str],
    type: str = LTX_TYPE,
    device: str = _STOCK_DEVICE,
    precision: str = "balanced",
    cache: bool = True,
) -> Any:
    from .adapter.loading.loaders import load_type

    for input_, name in files.items():
        _loaded[folder_of(input_)].add(name)
    paths = [path_of(name, folder_of(input_)) for input_, name in files.items()]
    options = Options(type, "comfyui", precision, "auto" if device == _STOCK_DEVICE else device)
    return load_type(paths, options, cache)
