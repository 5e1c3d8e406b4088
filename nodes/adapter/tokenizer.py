"""`tokenize` in the shape that ComfyUI and other packs expect, and the way back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from torch import Tensor

from ...text_encoders.engine.work import Request
from ...text_encoders.errors import PromptError
from ...text_encoders.families import GLYPH_BYT5
from ...text_encoders.options import Options
from ...text_encoders.prompt import IMAGE_TOKEN, Tokens, check_limits, decode, tokenize
from ...text_encoders.prompt.boundary import guess_boundary
from ...text_encoders.prompt.targets import get_rules, get_target

_GLYPH_KEY = GLYPH_BYT5.token_key
# A list of sections, each a list of (id or image, weight) or (id or image, weight, word).
TokenPairs = Mapping[str, Sequence[Sequence[tuple[Any, ...]]]]


class _Section(list[tuple[Any, ...]]):
    """Core's list of pairs, with the boundary, lettering and notices that ids cannot carry."""

    tokens: Tokens


class GlyphTokenizer:
    def __init__(self, options: Options) -> None:
        self.target, self.rules = get_target(options.target), get_rules(options.rules)

    def tokenize_with_weights(
        self,
        text: str,
        return_word_ids: bool = False,
        llama_template: str | None = None,
        images: Sequence[Tensor] = (),
        prevent_empty_text: bool = False,
        lettering: str | Sequence[str] | None = None,
        choices: str = "",
        **_: object,
    ) -> TokenPairs:
        tokens = tokenize(
            text,
            self.target,
            self.rules.name,
            lettering,
            llama_template=llama_template,
            image_count=len(images),
            prevent_empty_text=prevent_empty_text,
            choices=choices,
        )
        tail = (1.0, 1) if return_word_ids else (1.0,)  # unweighted text is one word to core
        pending = iter({"type": "image", "data": i, "original_type": "image"} for i in images)
        section = _Section(
            (next(pending, id_) if id_ == IMAGE_TOKEN else id_, *tail) for id_ in tokens.qwen_ids
        )
        section.tokens = tokens
        pairs: dict[str, list[list[tuple[Any, ...]]]] = {self.target.family.token_key: [section]}
        if tokens.byt5_ids is not None:
            pairs[_GLYPH_KEY] = [[(id_, *tail) for id_ in tokens.byt5_ids]]
        return pairs

    def request_of(self, pairs: TokenPairs) -> Request:
        """The pairs decide, since another pack may have built or edited them."""
        key = self.target.family.token_key
        text, glyphs = pairs.get(key, ()), pairs.get(_GLYPH_KEY, ())
        if not any(text):
            raise PromptError(f"These tokens have none for {key}. Tokenize with this CLIP.")
        (qwen_ids, images), (byt5_ids, _) = _ids_and_images(text), _ids_and_images(glyphs)
        check_limits(len(qwen_ids), len(byt5_ids))

        tokens = getattr(text[0], "tokens", None) or tokenize("", self.target, self.rules.name)
        if tokens.qwen_ids != qwen_ids:
            crop, shared = guess_boundary(qwen_ids, self.target, self.rules)
            tokens = replace(tokens, qwen_ids=qwen_ids, crop=crop, template_length=shared)
        notices = list(tokens.notices)
        if any(pair[1] != 1 for section in (*text, *glyphs) for pair in section):
            notices.append("Token weights were ignored: these encoders read every token alike.")
        return Request(replace(tokens, byt5_ids=byt5_ids or None, notices=notices), images)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return decode(token_ids, skip_special_tokens)

    def state_dict(self) -> dict[str, Tensor]:
        return {}


def _ids_and_images(
    sections: Iterable[Iterable[tuple[Any, ...]]],
) -> tuple[list[int], list[Tensor]]:
    ids, images = [], []
    for item, *_ in (pair for section in sections for pair in section):
        if isinstance(item, Integral):
            ids.append(int(item))
        elif isinstance(item, Mapping) and item.get("type") == "image":
            ids.append(IMAGE_TOKEN)
            images.append(item["data"])
        else:
            raise PromptError(
                "These tokens hold an embedding, which Qwen and ByT5 cannot use. Remove it."
            )
    return ids, images
