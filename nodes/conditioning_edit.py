"""Edits that look after the lettering, which the stock conditioning nodes drop or leave behind."""

from typing import Any

import torch
from comfy_api.latest import io

from ..text_encoders.conditioning_file import GLYPHS_KEY, Conditioning
from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.options import check_option
from .inputs import CATEGORY

MODES = ("concatenate", "average")
# Set by ConditioningSetTimestepRange, and by scheduled CLIP hooks.
_STEP_RANGES = (("start_percent", "end_percent"), ("clip_start_percent", "clip_end_percent"))
_TAGS = "minimax_token_tags"  # one for each row: 1 for text, 0 for a picture
_SLOTS = "image_slots"  # the rows at which Qwen-Image 2.1 puts its pictures


class GlyphMergeConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphMergeConditioning",
            display_name="Merge Conditioning (Glyph)",
            category=CATEGORY,
            description="Concatenates or averages two conditionings and keeps the lettering of "
            "both. ComfyUI's nodes drop the second one's.",
            search_aliases=["concat conditioning", "average conditioning", "blend prompts", "byt5"],
            inputs=[
                io.Conditioning.Input(
                    "conditioning_a",
                    tooltip="Comes first. Where both set an area, a mask or the like, this wins.",
                ),
                io.Conditioning.Input("conditioning_b", tooltip="Comes second."),
                io.Combo.Input(
                    "mode",
                    options=list(MODES),
                    default=MODES[0],
                    tooltip="concatenate puts one prompt after the other; average blends them.",
                ),
                io.Float.Input(
                    "blend",
                    default=0.5,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip="For average: 0 is A alone, 1 is B alone. Anywhere between, the "
                    "lettering of both is kept in full.",
                ),
            ],
            outputs=[io.Conditioning.Output(tooltip="Both prompts, with their lettering.")],
        )

    @classmethod
    def execute(
        cls,
        conditioning_a: Conditioning,
        conditioning_b: Conditioning,
        mode: str = MODES[0],
        blend: float = 0.5,
    ) -> io.NodeOutput:
        check_option("mode", mode, MODES)
        if mode == "average" and blend in (0, 1):
            return io.NodeOutput(conditioning_b if blend else conditioning_a)
        merged = [
            _merge(a, b, blend if mode == "average" else None)
            for a in conditioning_a
            for b in conditioning_b
        ]
        merged = [entry for entry in merged if _applies_at_some_step(entry[1])]
        if not merged:
            raise GlyphEncoderError(
                "The two conditionings never apply at the same step, so there is nothing to "
                "merge. Use Conditioning (Combine) to run one after the other."
            )
        return io.NodeOutput(merged)


class GlyphRemoveLettering(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphRemoveLettering",
            display_name="Remove Lettering (Glyph)",
            category=CATEGORY,
            description="Drops ByT5's output from a conditioning. Use it with "
            "ConditioningZeroOut, which leaves the lettering in a negative.",
            search_aliases=["remove byt5", "strip glyphs", "zero out", "negative without text"],
            inputs=[
                io.Conditioning.Input("conditioning", tooltip="With or without lettering."),
            ],
            outputs=[io.Conditioning.Output(tooltip="The same, without ByT5's output.")],
        )

    @classmethod
    def execute(cls, conditioning: Conditioning) -> io.NodeOutput:
        # The key goes altogether: to the diffusion model, zeros are not the same as no lettering.
        return io.NodeOutput(
            [
                [text, {key: value for key, value in options.items() if key != GLYPHS_KEY}]
                for text, options in conditioning
            ]
        )


def _merge(entry_a: list[Any], entry_b: list[Any], blend: float | None) -> list[Any]:
    """Merge two [text, options] entries; without `blend`, by concatenating."""
    (text_a, a), (text_b, b) = entry_a, entry_b
    text_a, text_b = _matched(text_a, text_b)
    options = {**b, **a}

    glyphs = [side[GLYPHS_KEY] for side in (a, b) if side.get(GLYPHS_KEY) is not None]
    if len(glyphs) == 2:
        glyphs = _matched(*glyphs)
        if blend is not None and torch.equal(*glyphs):
            glyphs.pop()
    if glyphs:
        # Never blended: a row stands for one byte, and a mix of two bytes spells neither.
        options[GLYPHS_KEY] = torch.cat(glyphs, dim=1)

    pooled = [side["pooled_output"] for side in (a, b) if side.get("pooled_output") is not None]
    if len(pooled) == 2 and blend is not None:
        pooled_a, pooled_b = _matched(*pooled)
        options["pooled_output"] = _join(pooled_a, pooled_b, blend)
    elif pooled:
        options["pooled_output"] = pooled[0]

    if "attention_mask" in options:
        mask = _join(_mask(text_a, a), _mask(text_b, b), blend)
        options["attention_mask"] = (mask > 0).long()

    b_starts = text_a.shape[1] if blend is None else 0
    if _TAGS in options:
        tags = options[_TAGS].new_ones(max(text_a.shape[1], b_starts + text_b.shape[1]))
        for side, row in ((b, b_starts), (a, 0)):
            if _TAGS in side:
                tags[row : row + side[_TAGS].numel()] = side[_TAGS].flatten()
        options[_TAGS] = tags
    if _SLOTS in b and _SLOTS not in a:
        options[_SLOTS] = [b_starts + slot for slot in b[_SLOTS]]

    for start, end in _STEP_RANGES:
        if start in a and start in b:
            options[start] = max(a[start], b[start])
        if end in a and end in b:
            options[end] = min(a[end], b[end])
    return [_join(text_a, text_b, blend), options]


def _matched(a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    """Both tensors at one batch size, on one device."""
    batch = max(len(a), len(b))
    if a.shape[-1] != b.shape[-1] or not {len(a), len(b)} <= {1, batch}:
        raise GlyphEncoderError(
            f"Cannot merge conditionings of shapes {list(a.shape)} and {list(b.shape)}. "
            "Encode both for the same model and batch size."
        )
    return [side.to(a.device).expand(batch, *side.shape[1:]) for side in (a, b)]


def _join(a: torch.Tensor, b: torch.Tensor, blend: float | None) -> torch.Tensor:
    if blend is None:
        return torch.cat([a, b], dim=1)
    # The shorter one counts as zeros, as in ConditioningAverage, but the longer is never cut.
    mixed = a.new_zeros((len(a), max(a.shape[1], b.shape[1]), *a.shape[2:]))
    mixed[:, : a.shape[1]] += a * (1 - blend)
    mixed[:, : b.shape[1]] += b * blend
    return mixed


def _mask(text: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    ones = text.new_ones(text.shape[:2])
    mask = options.get("attention_mask")
    return ones if mask is None else ones * mask.to(ones)


def _applies_at_some_step(options: dict[str, Any]) -> bool:
    return all(options.get(start, 0.0) < options.get(end, 1.0) for start, end in _STEP_RANGES)
