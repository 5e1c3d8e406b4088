"""Glyph CLIP Loader's `rules` on top of ComfyUI's own tokenizers.

ComfyUI's tokens stand. Only where the rules read a prompt in another way than ComfyUI is known to
do are its last tokens, from the first difference on, exchanged for ours.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....text_encoders.options import Options
from ....text_encoders.prompt import IMAGE_TOKEN, Tokens, like_comfyui, notices
from ....text_encoders.prompt.boundary import shared_length
from ....text_encoders.prompt.rules import get_rules
from ....text_encoders.prompt.text import clean
from .tokenizer import Section, pair_ending, picture_count, read_prompt

_OURS_ALONE = {"lettering", "choices"}
_KNOWN = {"llama_template", "prevent_empty_text", "images", "keep_vision"}


def tokenize(
    by_comfyui: Callable[..., Any],
    text: str,
    word_ids: bool,
    options: Options,
    given: Mapping[str, Any],
) -> Any:
    tokens, rules = read_prompt(text, options, given), get_rules(options.rules)
    passed = {name: value for name, value in given.items() if name not in _OURS_ALONE}
    if "skip_template" in given:  # Generate Text, for which the rules are not meant
        return by_comfyui(text, word_ids, **passed)
    if not tokens.target.reads_pictures:
        passed = {name: value for name, value in passed.items() if name not in ("image", "images")}
    text, ids = clean(text) if rules.literal else text, tokens.qwen_ids
    # Without what ComfyUI garbles, or reads in one way or another by its version.
    unsure = [
        *"'" * tokens.target.spells_quotes,
        *(() if rules.follows_core else tokens.target.markup),
        *"\\" * (tokens.target.is_tokenized_apart and not rules.follows_core),  # as in "\("
    ]
    plain = re.sub("|".join(map(re.escape, unsure)), "", text)
    expected = read_prompt(plain, replace(options, rules="comfyui"), passed).qwen_ids
    pairs = by_comfyui(plain, word_ids, **passed)
    key = next(iter(pairs))
    items, same = pairs[key][0], shared_length(expected, ids)
    kept = len(items) - len(expected) + same
    if rules.truncates and passed.keys() <= _KNOWN and not picture_count(passed):
        kept = same = 0
    elif kept < 0 or _ids(items[kept:]) != expected[same:]:  # as when it has loaded an embedding
        pairs = by_comfyui(text, word_ids, **passed)
        items = pairs[key][0]
        kept, same = len(items), len(ids)
    pictures = (item for item, *_ in items[kept:] if isinstance(item, dict))
    ours = (next(pictures, id_) if id_ == IMAGE_TOKEN else id_ for id_ in ids[same:])
    section = Section([*items[:kept], *((item, *pair_ending(word_ids)) for item in ours)])
    section.tokens = _with_true_notices(tokens, section, passed)
    pairs[key][0] = section
    return pairs


def tokens_of(pairs: Any) -> Tokens | None:
    """What `tokenize` made of the prompt, unless another pack has built these pairs."""
    sections = next(iter(pairs.values()), None) if isinstance(pairs, Mapping) else None
    return getattr(sections[0], "tokens", None) if sections else None


def template_end(model: Any, pairs: Any) -> int | None:
    """Where the template ends, if ComfyUI's model would guess wrongly and can be told."""
    tokens = tokens_of(pairs)
    if (
        tokens is None
        or tokens.crop == like_comfyui.crop(tokens.qwen_ids, tokens.target)
        or tokens.qwen_ids != [_id(item) for item, *_ in next(iter(pairs.values()))[0]]
        or "template_end" not in inspect.signature(type(model).encode_token_weights).parameters
    ):
        return None
    return tokens.crop


def _with_true_notices(tokens: Tokens, section: Section, passed: Mapping[str, Any]) -> Tokens:
    found, items = tokens.notices, [item for item, *_ in section]
    if (_ids(section) != tokens.qwen_ids and not picture_count(passed)) or None in _ids(section):
        found = [each for each in found if getattr(each, "code", None) != "embedding"]
    if "minimax_ref_items" not in passed:
        placed = sum(isinstance(item, dict) for item in items)
        found = [*found, *notices.about_images(picture_count(passed), placed)]
    return replace(tokens, notices=found)


def _ids(pairs: Sequence[tuple[Any, ...]]) -> list[int | None]:
    return [_id(item) for item, *_ in pairs]


def _id(item: object) -> int | None:
    """None for an embedding."""
    return item if isinstance(item, int) else IMAGE_TOKEN if isinstance(item, dict) else None
