"""Reads a prompt for the live preview, so that the page needs no quote reader of its own."""

from typing import Any

from ..text_encoders.errors import GlyphEncoderError, PromptError
from ..text_encoders.prompt import Tokens, tokenize, without_byt5
from ..text_encoders.prompt.reports import Readings, page_data
from .batch import prompts_of
from .inputs import given_lettering

MAX_BATCH = 1_000  # prompts that are read while someone types
_DEFAULTS = {
    "text": "",
    "lettering": "",
    "target": "hunyuan_image",
    "rules": "standard",
    "byt5": True,
    "no_lettering": False,
    "choices": "",
    "batch": False,
    "split_lines": True,
}


def read(request: dict[str, Any]) -> dict[str, Any]:
    asked = _fields(request)
    lettering = given_lettering(asked["lettering"], asked["no_lettering"])

    def tokens_of(text: str) -> Tokens:
        tokens = tokenize(
            text, asked["target"], asked["rules"], lettering, choices=asked["choices"]
        )
        return tokens if asked["byt5"] else without_byt5(tokens)

    if not asked["batch"]:
        return page_data(tokens_of(asked["text"]))
    readings = Readings()
    prompts = prompts_of([asked["text"]], asked["split_lines"])
    for number, prompt in enumerate(prompts[:MAX_BATCH], 1):
        try:
            readings.add(tokens_of(prompt))
        except PromptError as error:
            raise PromptError(f"Prompt {number}: {error}") from None
    return {**readings.data(), "count": len(prompts)}


def _fields(request: dict[str, Any]) -> dict[str, Any]:
    fields = {**_DEFAULTS, **request}
    for name, value in fields.items():
        if name not in _DEFAULTS:
            raise GlyphEncoderError(f"Unknown field {name[:40]!r}. Use {', '.join(_DEFAULTS)}.")
        if type(value) is not type(_DEFAULTS[name]):
            kind = "true or false" if isinstance(_DEFAULTS[name], bool) else "a string"
            raise GlyphEncoderError(f"The field {name} must be {kind}.")
    return fields
