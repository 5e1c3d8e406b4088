"""Put a prompt into its chat template and tokenize the whole."""

import string
from typing import NamedTuple

from ..errors import PromptError
from . import like_comfyui, qwen
from .limits import check_length, check_text
from .qwen import IMAGE_PLACEHOLDER, Piece
from .targets import EDIT_CROP, EDIT_TEMPLATE, Rules, Target

_TEMPLATE_STARTS = ("<|im_start|>", "<|start_header_id|>")


class Frame(NamedTuple):
    texts: list[str]  # the template's own. The prompt goes between each two of them
    head: str = ""  # what is the same for all prompts
    crop: int | None = None  # None for a hand-written template, whose boundary is not known


def is_own_template(prompt: str, rules: Rules) -> bool:
    return rules.allows_own_template and prompt.startswith(_TEMPLATE_STARTS)


def frame_of(
    prompt: str, target: Target, rules: Rules, llama_template: str | None, image_count: int
) -> Frame:
    if is_own_template(prompt, rules):
        return Frame(["", ""])
    if llama_template is not None:
        return Frame(split_template(check_text(llama_template, "llama_template")))
    if not image_count:
        texts = split_template(target.template_for(rules))
        return Frame(texts, texts[0], target.crop)
    head, tail = split_template(EDIT_TEMPLATE)
    return Frame([head + _placeholders(prompt, rules, image_count), tail], head, EDIT_CROP)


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


def fill(frame: list[str], prompt: str, rules: Rules, image_count: int) -> list[int]:
    """The ids of the filled template, at least one."""
    check_length(len(prompt) * (len(frame) - 1), "filled llama_template")
    if rules.follows_core:
        ids = like_comfyui.encode(prompt.join(frame))
    elif rules.literal and not is_own_template(prompt, rules):
        ids = qwen.encode(_pieces_with_literal_prompt(frame, prompt, image_count))
    else:
        ids = qwen.encode(qwen.split_controls(prompt.join(frame), qwen.CONTROLS))
    return ids or [qwen.END_OF_TEXT]


def _placeholders(prompt: str, rules: Rules, image_count: int) -> str:
    """Placeholders for images that have none in the prompt, as the edit pipelines write them."""
    if rules.follows_core:
        return IMAGE_PLACEHOLDER
    missing = image_count - prompt.count(IMAGE_PLACEHOLDER)
    if image_count == 1:
        return IMAGE_PLACEHOLDER * missing
    return "".join(f"Picture {index + 1}: {IMAGE_PLACEHOLDER}" for index in range(missing))


def _pieces_with_literal_prompt(frame: list[str], prompt: str, image_count: int) -> list[Piece]:
    """Nothing in the prompt is control, except a placeholder for each image that lacks one."""
    unplaced = image_count - sum(text.count("<|image_pad|>") for text in frame)
    first, *others = prompt.split(IMAGE_PLACEHOLDER, max(unplaced, 0))
    typed: list[Piece] = [first]
    for text in others:
        typed += [*qwen.split_controls(IMAGE_PLACEHOLDER, qwen.CONTROLS), text]

    pieces = qwen.split_controls(frame[0], qwen.CONTROLS)
    for text in frame[1:]:
        pieces += [*typed, *qwen.split_controls(text, qwen.CONTROLS)]
    return pieces
