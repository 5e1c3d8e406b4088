"""What the pack adds to ComfyUI: its nodes, the page's routes and the setting."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from . import stock_loaders
from .conditioning_edit import GlyphMergeConditioning, GlyphRemoveLettering
from .conditioning_files import GlyphLoadConditioning, GlyphSaveConditioning
from .encode import GlyphInspectPrompt, GlyphTextEncode, GlyphTextEncodeBatch
from .loader import GlyphCLIPLoader
from .routes import add_routes
from .self_check import GlyphSelfCheck
from .table import GlyphPromptsFromTable
from .twin_loaders import GlyphDualLoadCLIP, GlyphLoadCLIP, GlyphLTXTextEncoderLoader


class GlyphExtension(ComfyExtension):
    async def on_load(self) -> None:
        # Scripts that load nodes to run them directly have no server.
        if running := getattr(PromptServer, "instance", None):
            add_routes(running.routes)
            stock_loaders.install(running)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            GlyphLoadCLIP,
            GlyphDualLoadCLIP,
            GlyphLTXTextEncoderLoader,
            GlyphCLIPLoader,
            GlyphTextEncode,
            GlyphTextEncodeBatch,
            GlyphInspectPrompt,
            GlyphMergeConditioning,
            GlyphRemoveLettering,
            GlyphSaveConditioning,
            GlyphLoadConditioning,
            GlyphPromptsFromTable,
            GlyphSelfCheck,
        ]
