"""The loader node. The encoders are imported on first use, to keep ComfyUI's start quick."""

from comfy_api.latest import io

from ..text_encoders.families import GLYPH_BYT5
from ..text_encoders.options import DEVICES, Options
from ..text_encoders.prompt import TARGETS
from .encoder_files import NO_FILE, change_mark, file_names, likeliest, path_of
from .inputs import LOADERS, cache_input, device_input, precision_input, rules_input, target_input
from .watch import Watch

_loaded = Watch(change_mark)


class GlyphCLIPLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = file_names()
        return io.Schema(
            node_id="GlyphCLIPLoader",
            display_name="Glyph CLIP Loader",
            category=LOADERS,
            description="Loads a Qwen text encoder, and Glyph-ByT5 for lettering. Use it for "
            "HunyuanImage 2.1 and HunyuanVideo 1.5. It also works for other models that use Qwen.",
            search_aliases=[
                *("load clip", "dual clip", "text encoder", "qwen", "qwen3", "byt5", "gguf clip"),
                *(target.title.lower() for target in TARGETS.values()),
            ],
            inputs=[
                io.Combo.Input(
                    "qwen_name",
                    options=names,
                    default=_likeliest_qwen(names),
                    tooltip="The target's Qwen encoder: a safetensors or GGUF file in "
                    "models/text_encoders. If it is split into several files, choose any one.",
                ),
                io.Combo.Input(
                    "byt5_name",
                    options=[NO_FILE, *names],
                    default=likeliest(names, GLYPH_BYT5) or NO_FILE,
                    tooltip="Glyph-ByT5, which reads the lettering for HunyuanImage 2.1 and "
                    "HunyuanVideo 1.5. The other targets need none.",
                ),
                target_input(),
                rules_input(),
                precision_input(),
                device_input(DEVICES),
                cache_input(),
            ],
            outputs=[io.Clip.Output(tooltip="For any node that takes a CLIP.")],
        )

    @classmethod
    def fingerprint_inputs(
        cls, qwen_name: str | None = None, byt5_name: str | None = None, **_: object
    ) -> list[object]:
        """Makes ComfyUI load again when a file is replaced."""
        return [_loaded.fingerprint(name) for name in (qwen_name, byt5_name)]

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
        from .adapter.loading.loaders import load_target

        for name in (qwen_name, byt5_name):
            _loaded.add(name)
        paths = [path_of(name) for name in (qwen_name, byt5_name) if name != NO_FILE]
        return io.NodeOutput(load_target(paths, Options(target, rules, precision, device), cache))


def _likeliest_qwen(names: list[str]) -> str | None:
    """For the first target that has one. Names only suggest: content decides what a file is."""
    found = (likeliest(names, family) for target in TARGETS.values() for family in target.families)
    return next(filter(None, found), None)
