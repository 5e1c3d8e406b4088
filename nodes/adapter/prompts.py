"""What our encode nodes ask of a CLIP, whichever loader made it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_management as management

from ...text_encoders.prompt.filled import FilledPrompt
from ...text_encoders.prompt.notices import Notice
from . import builtin
from .clip import GlyphCLIP
from .reporting import reports, status
from .reporting.reports import Report

_BUILT_IN = Notice("built_in", "Encoded by ComfyUI's own encoder.")
_LETTERING_UNUSED = Notice(
    "lettering_unused", "Its `lettering` was not used: that needs the CLIP of Glyph CLIP Loader."
)


class Prompt(NamedTuple):
    tokens: Any
    notices: Sequence[str] = ()


def tokenize(clip: Any, text: str, lettering: str | None, choices: str) -> Prompt:
    if isinstance(clip, GlyphCLIP) and clip.encoder.has_rules:
        return Prompt(clip.tokenize(text, lettering=lettering, choices=choices))
    is_given = lettering is not None or choices or (isinstance(text, FilledPrompt) and text.given)
    return Prompt(clip.tokenize(text), [_LETTERING_UNUSED] * bool(is_given))


def encode(clip: Any, prompts: Sequence[Prompt]) -> list[Report]:
    if isinstance(clip, GlyphCLIP):
        made = clip.encode_together([each.tokens for each in prompts])
    else:
        made, why = [], [builtin.explanation(clip) or _BUILT_IN]
        for each in prompts:
            management.throw_exception_if_processing_interrupted()
            made.append(Report(clip.encode_from_tokens_scheduled(each.tokens), None, None, why))
        status.record(made, "")
    pairs = list(zip(made, prompts, strict=True))
    reports.log([Report(one.conditioning, None, None, each.notices) for one, each in pairs])
    return [replace(one, notices=[*one.notices, *each.notices]) for one, each in pairs]
