"""What a diffusion model can expect of its text encoders. `targets` has a record for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..families import Family, Taps
from .rules import Rules

OWN_TEMPLATE_STARTS = ("<|im_start|>", "<|start_header_id|>")


@dataclass(frozen=True)
class QuotePatterns:
    """Quote finding as the makers do it: the shortest span between two marks on one line."""

    passes: tuple[tuple[str, ...], ...]
    """Each pass over the prompt looks for these pairs of marks."""
    keeps_duplicates: bool


# ComfyUI uses HunyuanImage's patterns for video too.
CORE_QUOTES = QuotePatterns(passes=(('""',), ("‘’",), ("“”",)), keeps_duplicates=True)


@dataclass(frozen=True)
class Padding:
    """Rows after the prompt that no row looks at, but that the diffusion model reads."""

    least: int = 0
    multiple: int = 1
    position: int | None = None
    """The position of every padded row, which makes them all equal. Without one, they count on."""


@dataclass(frozen=True)
class Target:
    """All that one diffusion model expects of its text encoders."""

    name: str
    title: str
    families: tuple[Family, ...]
    """Its encoder, or one for each size of the model."""
    loader_types: tuple[str, ...]
    """What ComfyUI's own loaders call it."""
    taps: Taps
    template: str = field(repr=False)
    crop: int
    """How many leading rows the maker drops from the filled template."""
    qwen_limit: int | None
    """How many tokens the maker keeps after the crop."""
    comfy_module: str = ""
    """What a ComfyUI has if it knows this model, where its loader's type does not show that."""
    core_template: str | None = field(default=None, repr=False)
    """ComfyUI's, if that differs."""
    core_own_templates: tuple[str, ...] = OWN_TEMPLATE_STARTS
    """The beginnings of a prompt that ComfyUI does not wrap in the template."""
    keeps_user_header: bool = False
    """Whether the crop stops before the user's turn."""
    closing: int = 0
    """How many of the template's last tokens survive a cut."""
    drops_closing: bool = False
    """Whether their rows are dropped. Then they do not count toward the limit."""
    is_tokenized_apart: bool = False
    """Whether the template is fixed, and no token spans it and the prompt."""
    spells_quotes: bool = False
    """Whether quoted text is tokenized one character at a time."""
    space_if_empty: tuple[str, ...] = ()
    """The rules under which an empty prompt becomes one space."""
    padding: Padding | None = None
    markup: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    """Tags that people are meant to type, and the ids that the maker added for them."""
    reads_pictures: bool = False
    extra: Literal["attention_mask", "minimax_token_tags"] | None = None
    """What the conditioning holds beside the rows."""
    byt5_limit: int | None = None
    """How many ByT5 tokens the maker keeps, the end token included."""
    quotes: QuotePatterns | None = None
    """The maker's quote patterns, or None for a model that has no ByT5."""
    is_video: bool = False
    """In a video, what someone says is not written anywhere."""

    @property
    def family(self) -> Family:
        return self.families[0]

    @property
    def reads_lettering(self) -> bool:
        return self.quotes is not None

    def template_for(self, rules: Rules) -> str:
        return (self.core_template or self.template) if rules.follows_core else self.template

    def quotes_for(self, rules: Rules) -> QuotePatterns | None:
        return CORE_QUOTES if self.reads_lettering and rules.follows_core else self.quotes
