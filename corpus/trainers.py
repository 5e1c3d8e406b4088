"""The trainers whose caches can be written, and where their tokens differ from the makers'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.prompt import TARGETS, Target, Tokens, tokenize
from ..text_encoders.prompt.expectations import QuotePatterns

_FIRST_LINE = "The trainer reads only a caption's first line, so the others were left out."


@dataclass(frozen=True)
class Cache:
    target: Target  # as the trainer's own code has it
    suffix: str  # after the image's stem
    architecture: str = ""


@dataclass(frozen=True)
class Trainer:
    name: str
    caches: Mapping[str, Cache]
    is_beside_images: bool = False
    reads_first_line: bool = False

    def cache_for(self, target: str) -> Cache:
        if target not in self.caches:
            raise GlyphEncoderError(
                f"{self.name} does not train {target}. Pass --target {' or '.join(self.caches)}."
            )
        return self.caches[target]

    def tokenize(
        self, prompt: str, target: str, rules: str, lettering: Sequence[str] | None = None
    ) -> Tokens:
        """Under `vendor` rules, the tokens that the trainer would make itself."""
        if rules != "vendor":
            return tokenize(prompt, target, rules, lettering)
        own = self.cache_for(target).target
        if self.reads_first_line and "\n" in prompt:
            tokens = tokenize(prompt.partition("\n")[0].strip(), own, rules, lettering)
            return replace(tokens, notices=[*tokens.notices, _FIRST_LINE])
        return tokenize(prompt, own, rules, lettering)


# From musubi-tuner 0.3.4. Its template has ComfyUI's lines, each but the last ending in a space.
_VIDEO = TARGETS["hunyuan_video_15"]
_MUSUBI_VIDEO = replace(
    _VIDEO,
    template=_VIDEO.template.replace(" " * 9, " \n"),
    crop=103,
    qwen_limit=1024,
    byt5_limit=128,
    quotes=QuotePatterns(passes=(('""',), ("“”",)), keeps_duplicates=True),
)
_MUSUBI = Trainer(
    "musubi",
    {
        "qwen_image": Cache(TARGETS["qwen_image"], "_qi_te.safetensors", "qwen_image"),
        "hunyuan_video_15": Cache(_MUSUBI_VIDEO, "_hv15_te.safetensors", "hunyuan_video_1_5"),
    },
)
# From sd-scripts 0.10.1.
_SD_SCRIPTS = Trainer(
    "sd-scripts",
    {"hunyuan_image": Cache(replace(TARGETS["hunyuan_image"], qwen_limit=1024), "_hi_te.npz")},
    is_beside_images=True,
    reads_first_line=True,
)

TRAINERS = {trainer.name: trainer for trainer in (_MUSUBI, _SD_SCRIPTS)}
