"""The list of nodes."""

from comfy_api.latest import ComfyExtension, io

from .conditioning_edit import GlyphMergeConditioning, GlyphRemoveLettering
from .conditioning_files import GlyphLoadConditioning, GlyphSaveConditioning
from .encode import GlyphInspectPrompt, GlyphTextEncode, GlyphTextEncodeBatch
from .loader import GlyphCLIPLoader


class GlyphExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            GlyphCLIPLoader,
            GlyphTextEncode,
            GlyphTextEncodeBatch,
            GlyphInspectPrompt,
            GlyphMergeConditioning,
            GlyphRemoveLettering,
            GlyphSaveConditioning,
            GlyphLoadConditioning,
        ]
