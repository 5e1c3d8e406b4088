"""`tokenize` in the shape that ComfyUI and other packs expect, and the way back."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...text_encoders.engine.work import Request
from ...text_encoders.errors import PromptError
from ...text_encoders.families import GLYPH_BYT5, Family
from ...text_encoders.options import Options
from ...text_encoders.prompt import IMAGE_TOKEN, Tokens, check_limits, decode, tokenize
from ...text_encoders.prompt.boundary import guess_boundary
from ...text_encoders.prompt.notices import Notice
from ...text_encoders.prompt.pictures import Reference
from ...text_encoders.prompt.rules import get_rules
from ...text_encoders.prompt.targets import get_target

_GLYPH_KEY = GLYPH_BYT5.token_key
_KEEP_VISION = "keep_vision"  # an option of Qwen-Image 2.1's node, which travels in the tokens
_IS_VIDEO = "minimax_video_block"
_WEIGHTS_IGNORED = Notice(
    "weights_ignored", "Token weights were ignored: these encoders read every token alike."
)
# Each section is a list of (id or image, weight) or (id or image, weight, word).
Sections = Sequence[Sequence[tuple[Any, ...]]]
TokenPairs = Mapping[str, Sections]
_Image = dict[str, Any]


class _Section(list[tuple[Any, ...]]):
    """Core's list of pairs, with the boundary, lettering and notices that ids cannot carry."""

    tokens: Tokens
    call: tuple[str, dict[str, Any]]  # what was tokenized, and with which options


class GlyphTokenizer:
    def __init__(self, options: Options, family: Family) -> None:
        self.target, self.rules = get_target(options.target), get_rules(options.rules)
        self.clip_name = self.clip = family.token_key

    def __getattr__(self, name: str) -> Any:
        """Other packs, such as Prompt Control, look for the built-in one's plain tokenizer."""
        if name != vars(self).get("clip_name"):
            raise AttributeError(name)
        return _plain_tokenizer()

    def tokenize_with_weights(
        self, text: str, return_word_ids: bool = False, **options: Any
    ) -> TokenPairs:
        references, images = self._pictures(options)
        tokens = tokenize(
            text,
            self.target,
            self.rules.name,
            options.get("lettering"),
            llama_template=options.get("llama_template"),
            image_count=0 if references else len(images),
            prevent_empty_text=options.get("prevent_empty_text", False),
            choices=options.get("choices", ""),
            references=references,
        )
        tail = (1.0, 1) if return_word_ids else (1.0,)  # unweighted text is one word to core
        pending = iter(images if self.target.pictures else ())
        section = _Section(
            (next(pending, id_) if id_ == IMAGE_TOKEN else id_, *tail) for id_ in tokens.qwen_ids
        )
        section.tokens, section.call = tokens, (text, options)
        pairs: dict[str, Any] = {self.clip_name: [section]}
        if tokens.byt5_ids is not None:
            pairs[_GLYPH_KEY] = [[(id_, *tail) for id_ in tokens.byt5_ids]]
        if self.target.extra == "image_slots":
            pairs[_KEEP_VISION] = options.get(_KEEP_VISION, False)
        return pairs

    def _pictures(self, options: Mapping[str, Any]) -> tuple[list[Reference], list[_Image]]:
        if self.target.extra == "minimax_token_tags" and options.get("minimax_ref_items"):
            return _references(options["minimax_ref_items"])
        images = options.get("images")
        images = () if images is None else images
        # Qwen3-VL's tokenizer also takes a batch.
        is_qwen3 = self.target.family.tower and self.target.family.tower.deepstack
        if is_qwen3 and not len(images) and options.get("image") is not None:
            images = options["image"].split(1)
        return [], [_image(each) for each in images]

    def request_of(self, pairs: TokenPairs) -> Request:
        """The pairs decide, since another pack may have built or edited them."""
        key = self.clip_name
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
            notices.append(_WEIGHTS_IGNORED)
        tokens = replace(tokens, byt5_ids=byt5_ids or None, notices=notices)
        return Request(
            tokens, images if self.target.pictures else (), bool(pairs.get(_KEEP_VISION))
        )

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return decode(token_ids, skip_special_tokens)

    def state_dict(self) -> dict[str, Tensor]:
        return {}


@functools.cache
def _plain_tokenizer() -> Any:
    """ComfyUI has one vocabulary for every Qwen."""
    from comfy.text_encoders.qwen_image import Qwen25_7BVLITokenizer

    return Qwen25_7BVLITokenizer()


def _image(pixels: Tensor) -> _Image:
    return {"type": "image", "data": pixels, "original_type": "image"}


def _references(items: Iterable[Mapping[str, Any]]) -> tuple[list[Reference], list[_Image]]:
    """Those of MiniMax H3's node. Qwen sees a video two frames at a time, and hears nothing."""
    references, images = [], []
    for item in items:
        if item["type"] == "audio":
            references.append(Reference("Audio"))
        elif item["type"] == "image":
            references.append(Reference("Picture"))
            images.append(_image(item["data"]))
        else:
            frames, count = item["data"], len(item["data"])
            times = item.get("timestamps") or [number / 2 for number in range(count)]
            twos = [(first, min(first + 1, count - 1)) for first in range(0, count, 2)]
            references.append(Reference("Video", [(times[a] + times[b]) / 2 for a, b in twos]))
            images += [_image(frames[torch.tensor(two)]) | {_IS_VIDEO: True} for two in twos]
    return references, images


def _ids_and_images(
    sections: Iterable[Iterable[tuple[Any, ...]]],
) -> tuple[list[int], list[Tensor]]:
    ids, images = [], []
    for item, *_ in (pair for section in sections for pair in section):
        if isinstance(item, Integral):
            ids.append(int(item))
        elif isinstance(item, Mapping) and item.get("type") == "image":
            ids.append(IMAGE_TOKEN)
            images.append(item["data"][: 2 if item.get(_IS_VIDEO) else 1])
        else:
            raise PromptError(
                "These tokens hold an embedding, which Qwen and ByT5 cannot use. Remove it."
            )
    return ids, images
