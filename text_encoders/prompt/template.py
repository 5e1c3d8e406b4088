"""Put a prompt into its chat template and tokenize the whole."""

import re
import string

from ..errors import PromptError
from . import qwen
from .limits import check_length, check_text
from .qwen import IMAGE_PLACEHOLDER, Piece
from .targets import EDIT_TEMPLATE, Rules, Target
from .text import unescape_like_core

_TEMPLATE_STARTS = ("<|im_start|>", "<|start_header_id|>")
_BEFORE_EMBEDDING = re.compile(r"(?<=\s)(?=embedding:)")


def is_own_template(prompt: str, rules: Rules) -> bool:
    return rules.allows_own_template and prompt.startswith(_TEMPLATE_STARTS)


def frame_of(
    prompt: str, target: Target, rules: Rules, llama_template: str | None, image_count: int
) -> list[str]:
    """The template's own texts. The prompt goes between each two of them."""
    if is_own_template(prompt, rules):
        return ["", ""]
    if llama_template is not None:
        return split_template(check_text(llama_template, "llama_template"))
    if not image_count:
        return split_template(target.template_for(rules))
    before, after = split_template(EDIT_TEMPLATE)
    return [before + _placeholders(prompt, rules, image_count), after]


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
        ids = _encode_like_core(prompt.join(frame))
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


def _encode_like_core(text: str) -> list[int]:
    """ComfyUI starts afresh at each `embedding:`, though it loads none for this encoder."""
    return [
        token
        for part in _BEFORE_EMBEDDING.split(unescape_like_core(text))
        for token in qwen.encode(qwen.split_controls(part, qwen.CORE_CONTROLS))
    ]
