"""The trainers whose caches can be written, and where their tokens differ from the makers'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.prompt import TARGETS, Target, Tokens, tokenize
from ..text_encoders.prompt.expectations import QuotePatterns

_FIRST_LINE = "The trainer reads only a caption's first line, so the others were left out."


@dataclass(frozen=True)
class Cache:
    target: Target  # as the trainer's own code has it
    suffix: str  # after the image's stem
    architecture: str = ""
    key: str = "varlen_vl_embed"  # of the text's tensor, before its dtype
    stacks_taps: bool = False  # as [L, taps, width], and not end to end
    follows_latents: bool = False  # one file for each latent, which is a clip of a video
    by_width: Mapping[int, "Cache"] = field(default_factory=dict)  # for a larger encoder's rows


@dataclass(frozen=True)
class Trainer:
    name: str
    caches: Mapping[str, Cache]
    is_beside_images: bool = False
    reads_first_line: bool = False

    def cache_for(self, target: str) -> Cache:
        if target not in self.caches:
            raise GlyphEncoderError(
                f"There is no export of {target} for {self.name}. Pass --target "
                f"{' or '.join(self.caches)}."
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
_KLEIN_9B = Cache(TARGETS["flux2_klein"], "_f2k9b_te.safetensors", "flux_2_klein_9b", "ctx_vec")
_MUSUBI = Trainer(
    "musubi",
    {
        "qwen_image": Cache(TARGETS["qwen_image"], "_qi_te.safetensors", "qwen_image"),
        "hunyuan_video_15": Cache(_MUSUBI_VIDEO, "_hv15_te.safetensors", "hunyuan_video_1_5"),
        "z_image": Cache(TARGETS["z_image"], "_zi_te.safetensors", "z_image", "varlen_llm_embed"),
        "flux2_klein": replace(
            _KLEIN_9B,
            suffix="_f2k4b_te.safetensors",
            architecture="flux_2_klein_4b",
            by_width={3 * 4096: _KLEIN_9B},
        ),
        "krea2": Cache(
            TARGETS["krea2"],
            "_kr2_te.safetensors",
            "krea2",
            "varlen_krea2_vl_embed",
            stacks_taps=True,
        ),
        # From its source after 0.3.4, for the task t2va.
        "minimax_h3": Cache(
            TARGETS["minimax_h3"],
            "_mmh3_te.safetensors",
            "minimax_h3",
            "varlen_mmh3_hidden_states",
            follows_latents=True,
        ),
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
