"""Put a prompt into its chat template and tokenize the whole."""

import string
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import PromptError
from ..families import QWEN25_VL
from . import like_comfyui, qwen, spelling
from .expectations import OWN_TEMPLATE_STARTS, Target
from .limits import check_length, check_text
from .qwen import IMAGE_PLACEHOLDER, Piece
from .rules import Rules


class Frame(NamedTuple):
    texts: list[str]  # the template's own. The prompt goes between each two of them
    head: str = ""  # what is the same for all prompts. Of a hand-written template it is not known
    crop: int | None = None


def is_own_template(prompt: str, target: Target, rules: Rules) -> bool:
    has_none = target.template == "{}"
    starts = target.core_own_templates if rules.follows_core or has_none else OWN_TEMPLATE_STARTS
    return rules.allows_own_template and prompt.startswith(starts)


def frame_of(prompt: str, target: Target, rules: Rules, llama_template: str | None) -> Frame:
    if is_own_template(prompt, target, rules):
        return Frame(["", ""])
    if llama_template is not None and not target.is_tokenized_apart:
        return Frame(split_template(check_text(llama_template, "llama_template")))
    texts = split_template(target.template_for(rules))
    return Frame(texts, texts[0], target.crop)


def split_template(template: str) -> list[str]:
    """Cut a template at its `{}`, reading braces as `str.format` does."""
    advice = "Write {} where the prompt goes, and double every other brace."
    try:
        fields = list(string.Formatter().parse(template))
    except ValueError:
        raise PromptError(f"The llama_template has an unpaired brace. {advice}") from None
    frame = [""]
    for text, name, format_spec, conversion in fields:
        frame[-1] += text
        if name not in (None, "", "0") or format_spec or conversion:
            raise PromptError(f"The llama_template has a field other than {{}}. {advice}")
        if name is not None:
            frame.append("")
    return frame


def fill(
    frame: list[str], prompt: str, target: Target, rules: Rules, image_count: int
) -> list[int]:
    """The ids of the filled template."""
    check_length(len(prompt) * (len(frame) - 1), "filled llama_template")
    is_literal = rules.literal and not is_own_template(prompt, target, rules)
    typed = _literal_pieces(frame, prompt, image_count) if is_literal else [prompt]
    if target.is_tokenized_apart:
        head, tail = (encode_apart([text], target, rules) for text in frame)
        return [*head, *_prompt_alone(typed, is_literal, target, rules), *tail]
    if rules.follows_core:
        return like_comfyui.encode(prompt.join(frame))
    controls = _controls(target, rules)
    if not is_literal:
        return qwen.encode(qwen.split_controls(prompt.join(frame), controls))
    pieces = qwen.split_controls(frame[0], controls)
    for text in frame[1:]:
        pieces += [*typed, *qwen.split_controls(text, controls)]
    return qwen.encode(pieces)


def encode_apart(texts: Sequence[str], target: Target, rules: Rules) -> list[int]:
    """Control tokens in the texts count, and no token spans two of them."""
    return _each_alone(texts, _controls(target, rules))


def _each_alone(texts: Sequence[str], controls: dict[str, int]) -> list[int]:
    known = {text: qwen.encode(qwen.split_controls(text, controls)) for text in set(texts)}
    return [id_ for text in texts for id_ in known[text]]


def _controls(target: Target, rules: Rules) -> dict[str, int]:
    """ComfyUI has one vocabulary for all, which is Qwen3's."""
    is_older = target.family == QWEN25_VL and not rules.follows_core
    return qwen.CONTROLS if is_older else qwen.CORE_CONTROLS


def _prompt_alone(
    typed: Sequence[Piece], is_literal: bool, target: Target, rules: Rules
) -> list[int]:
    ids = []
    for piece in typed:
        if isinstance(piece, int):
            ids.append(piece)
        else:
            parts = spelling.parts_of(piece) if target.spells_quotes else [piece]
            controls = {} if is_literal else _controls(target, rules)
            ids += _each_alone(parts, {**controls, **target.markup})
    return ids


def _literal_pieces(frame: list[str], prompt: str, image_count: int) -> list[Piece]:
    """Nothing in the prompt is control, except a placeholder for each image that lacks one."""
    unplaced = image_count - sum(text.count("<|image_pad|>") for text in frame)
    first, *others = prompt.split(IMAGE_PLACEHOLDER, max(unplaced, 0))
    typed: list[Piece] = [first]
    for text in others:
        typed += [*qwen.split_controls(IMAGE_PLACEHOLDER, qwen.CONTROLS), text]
    return typed
