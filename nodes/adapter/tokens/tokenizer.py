"""Our tokenizers' ids in the shape that ComfyUI and other packs expect, and the way back."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor

from ....text_encoders.errors import PromptError
from ....text_encoders.families import GLYPH_BYT5
from ....text_encoders.options import Options
from ....text_encoders.prompt import Tokens, check_limits, decode, tokenize
from ....text_encoders.prompt.boundary import guess_boundary
from ....text_encoders.prompt.notices import Notice
from ....text_encoders.prompt.rules import get_rules
from ....text_encoders.prompt.targets import get_target

_GLYPH_KEY = GLYPH_BYT5.token_key
_WEIGHTS_IGNORED = Notice(
    "weights_ignored", "Token weights were ignored: these encoders read every token alike."
)
# Each section is a list of (id or picture or embedding, weight), perhaps with a word's number.
Sections = Sequence[Sequence[tuple[Any, ...]]]
TokenPairs = Mapping[str, Sections]


class Section(list[tuple[Any, ...]]):
    """ComfyUI's list of pairs, with the boundary, lettering and notices that ids cannot carry."""

    tokens: Tokens


def read_prompt(text: str, options: Options, given: Mapping[str, Any]) -> Tokens:
    """Our tokens for what a node has `given` to `tokenize`."""
    return tokenize(
        text,
        options.target,
        options.rules,
        given.get("lettering"),
        llama_template=given.get("llama_template"),
        image_count=picture_count(given),
        prevent_empty_text=given.get("prevent_empty_text", False),
        choices=given.get("choices", ""),
    )


def picture_count(given: Mapping[str, Any]) -> int:
    lists = (given.get(name) for name in ("images", "image", "minimax_ref_items"))
    return next((len(each) for each in lists if each is not None and len(each)), 0)


def pair_ending(return_word_ids: bool) -> tuple[float, ...]:
    return (1.0, 1) if return_word_ids else (1.0,)  # unweighted text is one word to ComfyUI


class DualTokenizer:
    def __init__(self, options: Options, key: str) -> None:
        self._options = options
        self.target, self.rules = get_target(options.target), get_rules(options.rules)
        self.clip_name = self.clip = key

    def __getattr__(self, name: str) -> Any:
        """Other packs, such as Prompt Control, look for the built-in one's plain tokenizer."""
        if name != vars(self).get("clip_name"):
            raise AttributeError(name)
        return _plain_tokenizer()

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, **given: Any
    ) -> TokenPairs:
        if self.target.reads_pictures and picture_count(given):
            raise PromptError(
                f"Images need ComfyUI's own classes for {self.target.title}, which this ComfyUI "
                "lacks or has changed. Update ComfyUI and Glyph Encoder."
            )
        tokens, ending = read_prompt(text, self._options, given), pair_ending(return_word_ids)
        section = Section((id_, *ending) for id_ in tokens.qwen_ids)
        section.tokens = tokens
        pairs: dict[str, Sections] = {self.clip_name: [section]}
        if tokens.byt5_ids is not None:
            pairs[_GLYPH_KEY] = [[(id_, *ending) for id_ in tokens.byt5_ids]]
        return pairs

    def tokens_of(self, pairs: TokenPairs) -> Tokens:
        """The pairs decide, since another pack may have built or edited them."""
        key = self.clip_name
        text, glyphs = pairs.get(key, ()), pairs.get(_GLYPH_KEY, ())
        if not any(text):
            raise PromptError(f"These tokens have none for {key}. Tokenize with this CLIP.")
        qwen_ids, byt5_ids = _ids(text), _ids(glyphs)
        check_limits(len(qwen_ids), len(byt5_ids))

        tokens = getattr(text[0], "tokens", None) or tokenize("", self.target, self.rules.name)
        if tokens.qwen_ids != qwen_ids:
            crop, shared = guess_boundary(qwen_ids, self.target, self.rules)
            tokens = replace(tokens, qwen_ids=qwen_ids, crop=crop, template_length=shared)
        notices = list(tokens.notices)
        if any(pair[1] != 1 for section in (*text, *glyphs) for pair in section):
            notices.append(_WEIGHTS_IGNORED)
        return replace(tokens, byt5_ids=byt5_ids or None, notices=notices)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return decode(token_ids, skip_special_tokens)

    def state_dict(self) -> dict[str, Tensor]:
        return {}


@functools.cache
def _plain_tokenizer() -> Any:
    """ComfyUI has one vocabulary for every Qwen."""
    from comfy.text_encoders.qwen_image import Qwen25_7BVLITokenizer

    return Qwen25_7BVLITokenizer()


def _ids(sections: Iterable[Iterable[tuple[Any, ...]]]) -> list[int]:
    items = [item for section in sections for item, *_ in section]
    if not all(isinstance(item, Integral) for item in items):
        raise PromptError(
            "These tokens hold an embedding or an image, which this target cannot use. Remove it."
        )
    return list(map(int, items))
