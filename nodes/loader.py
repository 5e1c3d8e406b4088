"""The loader node. The encoders are imported on first use, to keep ComfyUI's start quick."""

import re
from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ..text_encoders.errors import WeightFileError
from ..text_encoders.options import DEVICES, PRECISIONS, Options
from .inputs import rules_input, target_input

_FOLDER = "text_encoders"
_NO_FILE = "none"
# Names only suggest a default, best first. What a file is gets decided by its content.
_LIKELY_QWEN = (r"qwen_2\.5_vl_7b_fp8_scaled", r"qwen.?2.?5.?vl.?7b", r"qwen.?2.?5.?vl")
_LIKELY_BYT5 = (r"byt5.*glyph|glyph.*byt5", r"byt5")


class GlyphCLIPLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = _file_names()
        return io.Schema(
            node_id="GlyphCLIPLoader",
            display_name="Glyph CLIP Loader",
            category="loaders/glyph encoder",
            description="Loads Qwen2.5-VL-7B and Glyph-ByT5 as a CLIP, for HunyuanImage 2.1, "
            "HunyuanVideo 1.5 and Qwen-Image.",
            search_aliases=["load clip", "dual clip", "text encoder", "qwen", "byt5", "gguf clip"],
            inputs=[
                io.Combo.Input(
                    "qwen_name",
                    options=names,
                    default=_likeliest(names, _LIKELY_QWEN),
                    tooltip="Qwen2.5-VL-7B, from models/text_encoders: safetensors or GGUF. "
                    "For a sharded model, pick any one shard.",
                ),
                io.Combo.Input(
                    "byt5_name",
                    options=[_NO_FILE, *names],
                    default=_likeliest(names, _LIKELY_BYT5) or _NO_FILE,
                    tooltip="Glyph-ByT5, which reads the lettering. The refiner and Qwen-Image "
                    "need none.",
                ),
                target_input(),
                rules_input(),
                io.Combo.Input(
                    "precision",
                    options=list(PRECISIONS),
                    optional=True,
                    advanced=True,
                    tooltip="balanced: 16-bit products where they are fast. exact: fp32. fast: "
                    "int8 on CPUs with AVX-512 VNNI; it writes 6.5 GB to the cache folder once.",
                ),
                io.Combo.Input(
                    "device",
                    options=list(DEVICES),
                    optional=True,
                    advanced=True,
                    tooltip="auto never evicts another model: it stays on the GPU if it fits, "
                    "else streams a layer at a time, else uses the CPU. gpu makes room for itself.",
                ),
                io.Boolean.Input(
                    "cache",
                    default=True,
                    optional=True,
                    advanced=True,
                    tooltip="Keep results on disk, so that a repeated prompt is read back.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="For Glyph Text Encode or any stock CLIP node.")],
        )

    @classmethod
    def fingerprint_inputs(
        cls, qwen_name: str | None = None, byt5_name: str | None = None, **_: object
    ) -> list[str | None]:
        """Makes ComfyUI load again when a file is replaced. A linked name arrives as None."""
        from ..text_encoders.weights import change_mark

        paths = [
            name and folder_paths.get_full_path(_FOLDER, name) for name in (qwen_name, byt5_name)
        ]
        return [path and change_mark(path) for path in paths]

    @classmethod
    def execute(
        cls,
        qwen_name: str,
        byt5_name: str,
        target: str,
        rules: str = "standard",
        precision: str = "balanced",
        device: str = "auto",
        cache: bool = True,
    ) -> io.NodeOutput:
        from .adapter.loading import load_clip

        paths = [_path_of(name) for name in (qwen_name, byt5_name) if name != _NO_FILE]
        return io.NodeOutput(load_clip(paths, Options(target, rules, precision, device), cache))


def _file_names() -> list[str]:
    """ComfyUI's own list, which leaves out GGUF files, and those."""
    names = set(folder_paths.get_filename_list(_FOLDER))
    for folder in folder_paths.get_folder_paths(_FOLDER):
        files, _ = folder_paths.recursive_search(folder, excluded_dir_names=[".git"])
        names.update(name for name in files if name.lower().endswith(".gguf"))
    return sorted(names)


def _likeliest(names: list[str], patterns: tuple[str, ...]) -> str | None:
    candidates = [name for name in names if "mmproj" not in name.lower()]
    found = (name for pattern in patterns for name in candidates if re.search(pattern, name, re.I))
    return next(found, None)


def _path_of(name: str) -> Path:
    path = folder_paths.get_full_path(_FOLDER, name)
    if path is None:
        raise WeightFileError(
            f"{name} is not in models/{_FOLDER}. Put it there and refresh ComfyUI's page, or "
            "choose another file."
        )
    return Path(path)
