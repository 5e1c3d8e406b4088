"""The node with which users check what cannot be tested without their card."""

import time
from typing import Any

from comfy_api.latest import io

from .. import __version__
from .inputs import CATEGORY, our_clip


class GlyphSelfCheck(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="GlyphSelfCheck",
            display_name="Glyph Self-Check",
            category=CATEGORY,
            description="Encodes one fixed prompt in each placement on this machine, and reports "
            "the time, VRAM and error of each.",
            search_aliases=["test gpu", "diagnose", "bug report", "benchmark"],
            inputs=[io.Clip.Input("clip", tooltip="The CLIP from one of Glyph Encoder's loaders.")],
            outputs=[
                io.String.Output(
                    display_name="report",
                    tooltip="Text for a bug report. It holds none of your paths or prompts.",
                )
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: object) -> int:
        """Each run checks again: the card's state is not among the inputs."""
        return time.time_ns()

    @classmethod
    def execute(cls, clip: Any) -> io.NodeOutput:
        from .adapter.self_check import check  # Here, to keep ComfyUI's start quick.

        report = check(our_clip(clip), __version__)
        return io.NodeOutput(report, ui={"text": [report]})
