"""Nodes that encode or inspect prompts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..text_encoders.errors import PromptError
from ..text_encoders.prompt import report, tokenize
from ..text_encoders.prompt.reports import page_data
from .batch import is_list_input, lettering_for, prompts_of, tokenize_each
from .inputs import (
    CATEGORY,
    choices_input,
    clip_input,
    given_lettering,
    prompt_input,
    rules_input,
    target_input,
)

if TYPE_CHECKING:
    from .adapter.reporting.reports import Report

# These reach the page, and scripts that read a run's history.
_STATUS, _READING = "glyph_status", "glyph_reading"


class GlyphTextEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphTextEncode",
            display_name="Glyph Text Encode",
            category=CATEGORY,
            description="Encodes a prompt, and reports what went to each encoder.",
            search_aliases=["clip text encode", "prompt", "lettering", "text in image", "hunyuan"],
            inputs=[
                clip_input(),
                prompt_input(),
                io.String.Input(
                    "lettering",
                    multiline=True,
                    default="",
                    optional=True,
                    advanced=True,
                    placeholder="lettering: one entry a line, instead of the quotes",
                    tooltip="Text to draw, one entry a line. It replaces the prompt's quotes. "
                    "Leave it empty to use them.",
                ),
                io.Boolean.Input(
                    "no_lettering",
                    default=False,
                    optional=True,
                    tooltip="Send nothing to ByT5, whatever is quoted. For negative prompts.",
                ),
                choices_input(),
            ],
            outputs=[
                io.Conditioning.Output(tooltip="For the sampler."),
                io.String.Output(
                    display_name="report",
                    tooltip="Lettering, token counts, notices, device, time and cache.",
                ),
                io.Boolean.Output(
                    display_name="has_lettering", tooltip="Whether ByT5 was given any lettering."
                ),
                io.String.Output(
                    display_name="lettering", tooltip="The lettering, one entry a line."
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        clip: Any,
        text: str,
        lettering: str | None = None,
        no_lettering: bool = False,
        choices: str = "",
    ) -> io.NodeOutput:
        given = given_lettering(lettering, no_lettering)
        [made] = _encode(clip, [(text, given)], choices)
        shown: dict[str, list[Any]] = {_STATUS: ["\n".join(made.status_lines())]}
        if made.tokens:
            shown[_READING] = [page_data(made.tokens)]
        has_lettering = made.glyphs is not None
        entries = "\n".join(made.tokens.lettering if made.tokens else ())
        return io.NodeOutput(made.conditioning, made.text(), has_lettering, entries, ui=shown)


class GlyphTextEncodeBatch(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphTextEncodeBatch",
            display_name="Glyph Text Encode (Batch)",
            category=CATEGORY,
            description="Encodes many prompts together. The sampler then runs once for each "
            "prompt, in order.",
            search_aliases=["prompt list", "batch prompts", "many prompts", "multiple prompts"],
            is_input_list=True,
            inputs=[
                clip_input(),
                prompt_input("One prompt a line, or a list of prompts from another node."),
                io.Boolean.Input(
                    "split_lines",
                    default=True,
                    optional=True,
                    tooltip="Read a single text as one prompt a line. The items of a list always "
                    "stay whole.",
                ),
                io.String.Input(
                    "lettering",
                    optional=True,
                    force_input=True,
                    tooltip="Each prompt's lettering, as from Glyph Prompts From Table. It "
                    "replaces the prompt's quotes, unless it is blank.",
                ),
            ],
            hidden=[io.Hidden.dynprompt, io.Hidden.unique_id],
            outputs=[
                io.Conditioning.Output(
                    is_output_list=True, tooltip="One conditioning for each prompt, in order."
                ),
                io.String.Output(
                    display_name="prompts", is_output_list=True, tooltip="The prompt of each."
                ),
                io.String.Output(
                    display_name="report", tooltip="Each prompt's lettering, counts and notices."
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        clip: list[Any],
        text: list[Any],
        split_lines: Sequence[bool] = (True,),
        lettering: Sequence[str] = ("",),
    ) -> io.NodeOutput:
        is_list = cls.hidden and is_list_input(cls.hidden.dynprompt, cls.hidden.unique_id, "text")
        prompts = prompts_of(text, split_lines[0] and not is_list)
        if not prompts:
            raise PromptError("There is no prompt to encode. Write one on each line.")
        given = [given_lettering(each, False) for each in lettering_for(prompts, lettering)]
        rows = list(zip(prompts, given, strict=True))
        conditionings, reports = [], []
        for each in clip:
            for place, made in enumerate(_encode(each, rows)):
                conditionings.append(made.conditioning)
                reports.append(f"Prompt {place + 1}: {prompts[place]}\n{made.text()}")
        return io.NodeOutput(conditionings, prompts * len(clip), "\n\n".join(reports))


def _encode(clip: Any, rows: Sequence[tuple[str, str | None]], choices: str = "") -> list["Report"]:
    """Each row is a prompt and its lettering. The CLIP may be any loader's."""
    from .adapter import prompts  # Here, to keep ComfyUI's start quick.

    def tokenized(row: tuple[str, str | None]) -> prompts.Prompt:
        return prompts.tokenize(clip, *row, choices)

    return prompts.encode(
        clip, list(tokenize_each(rows, tokenized) if len(rows) > 1 else map(tokenized, rows))
    )


class GlyphInspectPrompt(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphInspectPrompt",
            display_name="Glyph Inspect Prompt",
            category=CATEGORY,
            description="Shows the lettering, token counts and notices of a prompt. It needs no "
            "model.",
            search_aliases=["count tokens", "preview lettering", "check prompt", "quotes"],
            is_output_node=True,
            inputs=[prompt_input(), target_input(), rules_input(), choices_input()],
            outputs=[io.String.Output(display_name="report", tooltip="For Preview as Text.")],
        )

    @classmethod
    def execute(
        cls, text: str, target: str, rules: str = "standard", choices: str = ""
    ) -> io.NodeOutput:
        tokens = tokenize(text, target, rules, choices=choices)
        described = report(tokens)
        return io.NodeOutput(described, ui={"text": [described], _READING: [page_data(tokens)]})
