"""Sentences that tell the user where a prompt may not do what they expect."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from . import byt5, qwen
from .expectations import Target
from .rules import Rules
from .text import count_of


class Notice(str):
    """English text that keeps its code and values, from which the page words it in Chinese.

    A value is a string, a number or another notice. The Chinese is in web/words/zh.json.

    >>> Notice("too_long", "It has {count:,} tokens.", count=1200)
    'It has 1,200 tokens.'
    """

    code: str
    template: str
    values: dict[str, Any]

    def __new__(cls, code: str, template: str, /, **values: Any) -> "Notice":
        notice = super().__new__(cls, template.format(**values))
        notice.code, notice.template, notice.values = code, template, values
        return notice

    def __getnewargs_ex__(self) -> tuple[tuple[str, str], dict[str, Any]]:
        return (self.code, self.template), self.values


def coded(text: Any) -> Any:
    """A notice as JSON values, with its code. Plain text and numbers stay as they are."""
    if not isinstance(text, Notice):
        return text
    values = {name: coded(value) for name, value in text.values.items()}
    return {"text": str(text), "code": text.code, "values": values}


OWN_TEMPLATE = Notice(
    "own_template",
    "The prompt begins like a chat template, so it is used as one, in place of the model's own.",
)
PROMPT_LEFT_OUT = Notice(
    "prompt_left_out", "The llama_template has no {{}}, so Qwen does not see the prompt."
)
NO_BYT5 = Notice(
    "no_byt5",
    "The prompt has lettering, but no ByT5 model is loaded, so only Qwen reads the quoted text. "
    "Load byt5_small_glyphxl_fp16.safetensors to have it spelled out.",
)
JSON_QUOTES = Notice(
    "json_quotes",
    "The prompt looks like JSON, so its keys and values are all read as lettering. "
    "Give the lettering separately, or use the standard rules.",
)
_TYPED_NEWLINE = Notice(
    "typed_newline", "A typed \\n in lettering is drawn as it stands. Press Enter for a new line."
)

# What other encoders and nodes obey, and what to say of it.
_SYNTAX = {
    # The look-ahead passes over clock times and aspect ratios.
    r"\((?![^():\n]{0,199}\d:\d+\))[^():\n]{1,200}:\s?-?(?:\d+(?:\.\d*)?|\.\d+)\s?\)": partial(
        Notice,
        "weights",
        "Weights such as {example} are read as plain text by these encoders. "
        "Use words for emphasis.",
    ),
    r"\bembedding:[^\s\"”]{0,40}": partial(
        Notice, "embedding", "{example} is read as plain text: these encoders load no embeddings."
    ),
    r"\{[^{}|\"\n]{0,200}\|[^{}\"\n]{0,200}\}": partial(
        Notice,
        "choices",
        "Choices such as {example} are read as plain text. "
        "Choose one, or use a dynamic prompts node.",
    ),
    r"(?<![A-Za-z\d_])__[^\W_][\w/*.-]{0,80}__": partial(
        Notice,
        "wildcards",
        "Wildcards such as {example} are read as plain text. Fill them in with a wildcard node.",
    ),
    r"<(?:lora|lyco):[^<>\n]{1,200}>": partial(
        Notice, "lora", "{example} is read as plain text. Use a LoRA loader node."
    ),
    r"(?<![A-Z] )\bBREAK\b(?! [A-Z]{2})": partial(
        Notice,
        "break",
        "{example} is read as plain text. These encoders take a long prompt whole, so remove it.",
    ),
    r"(?<![^\s,])//[^\n\"”]{0,20}|/\*(?=.{0,1000}?\*/)[^\n\"”]{0,20}": partial(
        Notice,
        "comments",
        "Comments such as {example} are read as part of the prompt. Remove them.",
    ),
}
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\")
_JSON_START = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_EXCERPT_LENGTH = 20


def about_syntax(prompt: str, lettering: Sequence[str]) -> list[str]:
    """Syntax that other text encoders obey. Inside lettering it is meant literally."""
    drawn = "\n".join(lettering)
    found: list[str] = []
    for pattern, notice in _SYNTAX.items():
        examples = re.findall(pattern, prompt, re.DOTALL)
        if example := next((text for text in examples if text.strip() not in drawn), None):
            found.append(notice(example=example.strip()))
    if any("\\n" in entry and not _WINDOWS_PATH.search(entry) for entry in lettering):
        found.append(_TYPED_NEWLINE)
    return found


def about_tags(prompt: str, glyph_text: str | None, rules: Rules) -> list[str]:
    """Typed tags that act as control tokens, and style tokens that do not."""
    in_lettering = qwen.TAG.findall(glyph_text or "")
    found: list[str] = []
    if not rules.literal:
        typed = [tag for tag in qwen.TAG.findall(prompt) if tag in qwen.CONTROLS]
        typed += [tag for tag in in_lettering if tag in byt5.CORE_CONTROLS]
        if typed:
            text = "{tag} is a control token, not text, under the {rules} rules."
            found.append(Notice("control_token", text, tag=typed[0], rules=rules.name))
    styles = [tag for tag in in_lettering if tag in byt5.STYLE_CONTROLS]
    if styles and (rules.literal or rules.follows_core):
        text = (
            "{tag} is spelled out as lettering. "
            "Only the vendor rules read it as a colour or font token."
        )
        found.append(Notice("style_token", text, tag=styles[0]))
    return found


def about_quotes(prompt: str, unpaired: Sequence[int], rules: Rules) -> list[str]:
    found: list[str] = [JSON_QUOTES] if not rules.literal and _JSON_START.match(prompt) else []
    if unpaired:
        at = unpaired[0]
        excerpt = " ".join(prompt[max(at - _EXCERPT_LENGTH, 0) : at + _EXCERPT_LENGTH].split())
        more = Notice("more_unpaired", " The prompt has {count:,} such marks.", count=len(unpaired))
        notice = Notice(
            "unpaired",
            "The unpaired quotation mark {mark} at character {position:,} "
            "(near: {excerpt}) starts no lettering. Add its partner or remove it.{more}",
            mark=prompt[at],
            position=at + 1,
            excerpt=excerpt,
            more=more if len(unpaired) > 1 else "",
        )
        found.append(notice)
    return found


def about_ignored_lettering(target: Target) -> str:
    text = "{target} has no ByT5 input, so the lettering is ignored. Put it in the prompt."
    return Notice("lettering_ignored", text, target=target.title)


def about_images(image_count: int, placeholders: int) -> list[str]:
    if placeholders >= image_count:
        return []
    notice = Notice(
        "images_left_out",
        f"The template has {count_of(placeholders, 'placeholder')} for "
        f"{count_of(image_count, 'image')}, so Qwen does not see the rest. "
        "Write {placeholder} once for each image.",
        placeholders=placeholders,
        images=image_count,
        placeholder=qwen.IMAGE_PLACEHOLDER,
    )
    return [notice]


def about_length(name: str, encoder: str, count: int, limit: int, is_cut: bool) -> str:
    fact = f"The {name} has {{count:,}} {{encoder}} tokens"
    values = {"encoder": encoder, "count": count, "limit": limit}
    if is_cut:
        return Notice(
            "cut", fact + " and was cut to {limit:,}, as the maker's code does.", **values
        )
    ending = ", and the maker's code would stop at {limit:,}. Nothing was cut."
    return Notice("not_cut", fact + ending, **values)
