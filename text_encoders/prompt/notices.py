"""Sentences that tell the user where a prompt may not do what they expect."""

import re
from collections.abc import Sequence

from . import byt5, qwen
from .targets import Rules, Target
from .text import count_of

OWN_TEMPLATE = (
    "The prompt begins like a chat template, so it is used as one, in place of the model's own."
)
PROMPT_LEFT_OUT = "The llama_template has no {}, so Qwen does not see the prompt."
NO_BYT5 = (
    "The prompt has lettering, but no ByT5 model is loaded, so only Qwen reads the quoted text. "
    "Load byt5_small_glyphxl_fp16.safetensors to have it spelled out."
)
JSON_QUOTES = (
    "The prompt looks like JSON, so its keys and values are all read as lettering. "
    "Give the lettering separately, or use the standard rules."
)

# What other encoders and nodes obey, and what to say of it.
_SYNTAX = {
    # The look-ahead passes over clock times and aspect ratios.
    r"\((?![^():\n]{0,199}\d:\d+\))[^():\n]{1,200}:\s?-?(?:\d+(?:\.\d*)?|\.\d+)\s?\)": (
        "Weights such as {} are read as plain text by these encoders. Use words for emphasis."
    ),
    r"\bembedding:[^\s\"”]{0,40}": "{} is read as plain text: these encoders load no embeddings.",
    r"\{[^{}|\"\n]{0,200}\|[^{}\"\n]{0,200}\}": (
        "Choices such as {} are read as plain text. Choose one, or use a dynamic prompts node."
    ),
    r"(?<![A-Za-z\d_])__[^\W_][\w/*.-]{0,80}__": (
        "Wildcards such as {} are read as plain text. Fill them in with a wildcard node."
    ),
    r"<(?:lora|lyco):[^<>\n]{1,200}>": "{} is read as plain text. Use a LoRA loader node.",
    r"(?<![A-Z] )\bBREAK\b(?! [A-Z]{2})": (
        "{} is read as plain text. These encoders take a long prompt whole, so remove it."
    ),
    r"(?<![^\s,])//[^\n\"”]{0,20}|/\*(?=.{0,1000}?\*/)[^\n\"”]{0,20}": (
        "Comments such as {} are read as part of the prompt. Remove them."
    ),
}
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\")
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_EXCERPT_LENGTH = 20


def about_syntax(prompt: str, lettering: Sequence[str]) -> list[str]:
    """Syntax that other text encoders obey. Inside lettering it is meant literally."""
    drawn = "\n".join(lettering)
    found = []
    for pattern, notice in _SYNTAX.items():
        examples = re.findall(pattern, prompt, re.DOTALL)
        if example := next((text for text in examples if text.strip() not in drawn), None):
            found.append(notice.format(example.strip()))
    if any("\\n" in entry and not _WINDOWS_PATH.search(entry) for entry in lettering):
        found.append("A typed \\n in lettering is drawn as it stands. Press Enter for a new line.")
    return found


def about_tags(prompt: str, glyph_text: str | None, rules: Rules) -> list[str]:
    """Typed tags that act as control tokens, and style tokens that do not."""
    in_lettering = qwen.TAG.findall(glyph_text or "")
    found = []
    if not rules.literal:
        typed = [tag for tag in qwen.TAG.findall(prompt) if tag in qwen.CONTROLS]
        typed += [tag for tag in in_lettering if tag in byt5.CORE_CONTROLS]
        if typed:
            found.append(f"{typed[0]} is a control token, not text, under the {rules.name} rules.")
    styles = [tag for tag in in_lettering if tag in byt5.STYLE_CONTROLS]
    if styles and (rules.literal or rules.follows_core):
        found.append(
            f"{styles[0]} is spelled out as lettering. "
            "Only the vendor rules read it as a colour or font token."
        )
    return found


def about_quotes(prompt: str, unpaired: Sequence[int], rules: Rules) -> list[str]:
    found = [JSON_QUOTES] if not rules.literal and _JSON_START.match(prompt) else []
    if unpaired:
        at = unpaired[0]
        excerpt = " ".join(prompt[max(at - _EXCERPT_LENGTH, 0) : at + _EXCERPT_LENGTH].split())
        more = f" The prompt has {len(unpaired):,} such marks." if len(unpaired) > 1 else ""
        found.append(
            f"The unpaired quotation mark {prompt[at]} at character {at + 1:,} "
            f"(near: {excerpt}) starts no lettering. Add its partner or remove it.{more}"
        )
    return found


def about_ignored_lettering(target: Target) -> str:
    return f"{target.title} has no ByT5 input, so the lettering is ignored. Put it in the prompt."


def about_images(image_count: int, placeholders: int) -> list[str]:
    if placeholders >= image_count:
        return []
    return [
        f"The template has {count_of(placeholders, 'placeholder')} for "
        f"{count_of(image_count, 'image')}, so Qwen does not see the rest. "
        f"Write {qwen.IMAGE_PLACEHOLDER} once for each image."
    ]


def about_length(name: str, encoder: str, count: int, limit: int, rules: Rules) -> str:
    fact = f"The {name} has {count:,} {encoder} tokens"
    if rules.truncates:
        return f"{fact} and was cut to {limit:,}, as the maker's code does."
    return f"{fact}, and the maker's code would stop at {limit:,}. Nothing was cut."
