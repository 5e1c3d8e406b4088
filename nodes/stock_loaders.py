"""The setting that runs ComfyUI's loaders, and those of ComfyUI-GGUF, through ours."""

import logging
import os
from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

import nodes

from .encoder_files import file_inputs

_log = logging.getLogger(__name__)

SETTING = "GlyphEncoder.StockLoaders"
VARIABLE = "GLYPH_ENCODER_STOCK_LOADERS"
TWINS = {
    "CLIPLoader": "GlyphLoadCLIP",
    "DualCLIPLoader": "GlyphDualLoadCLIP",
    "LTXAVTextEncoderLoader": "GlyphLTXTextEncoderLoader",
}
ROUTED = {**TWINS, "CLIPLoaderGGUF": "GlyphLoadCLIP", "DualCLIPLoaderGGUF": "GlyphDualLoadCLIP"}
_FORCED = {"1": True, "0": False}

# ComfyUI's hook gets no request, and with --multi-user that says whose settings apply.
_request: ContextVar[Any] = ContextVar("request")


class RoutedType(str):
    """A stock loader's `class_type`, under which a dictionary of nodes finds our loader.

    ComfyUI saves the very graph that it runs. This is the stock name in an image, in the history
    and in an error, while validation, the cache and execution all look it up, and get ours.

    >>> routed = RoutedType("CLIPLoader")
    >>> routed, {"CLIPLoader": "stock", "GlyphLoadCLIP": "ours"}[routed]
    ('CLIPLoader', 'ours')
    """

    def __hash__(self) -> int:
        return hash(ROUTED[str(self)])

    def __eq__(self, other: object) -> bool:
        """Also to the stock name, for packs that look through the graph for it."""
        return isinstance(other, str) and str(other) in (str(self), ROUTED[str(self)])

    def __ne__(self, other: object) -> bool:
        return not self == other


def install(server: Any) -> None:
    if _variable() and forced() is None:
        _log.warning("Glyph Encoder ignores %s=%s. Set it to 1 or 0.", VARIABLE, _variable())

    def on_prompt(body: dict[str, Any]) -> dict[str, Any]:
        if isinstance(body.get("prompt"), dict) and _is_on(server):
            route(body["prompt"])
        return body

    server.app.middlewares.append(_remember_request)
    server.add_on_prompt_handler(on_prompt)


def forced() -> bool | None:
    """What the variable says, if it overrules the setting."""
    return _FORCED.get(_variable())


def route(graph: Mapping[str, Any]) -> None:
    for node in graph.values():
        match node:
            case {"class_type": str(kind), "inputs": dict(inputs)} if can_route(kind, inputs):
                node["class_type"] = RoutedType(kind)
                node.pop("is_changed", None)  # A graph from an image has its files' old marks.


def can_route(kind: str, inputs: Mapping[str, Any]) -> bool:
    """Not if a later ComfyUI or another pack has given the loader something that ours lacks."""
    if kind not in ROUTED:
        return False
    others = inputs.keys() - {*file_inputs(inputs), "type", "device"}
    device = inputs.get("device", "default")
    has_more = others and others & _inputs_of(kind)
    return not has_more and (is_link(device) or device in ("default", "cpu"))


def running_as() -> str | None:
    """The stock loader in whose place one of ours is running now, if it is."""
    context, graph = get_executing_context(), get_progress_state().dynprompt
    if context is None or not graph.has_node(context.node_id):
        return None
    kind = graph.get_node(context.node_id)["class_type"]
    return str(kind) if isinstance(kind, RoutedType) else None


def is_installed(kind: str | None) -> bool:
    """A script may send ComfyUI-GGUF's loaders to a ComfyUI without that pack."""
    return kind in nodes.NODE_CLASS_MAPPINGS


def load_with(kind: str, inputs: Mapping[str, Any]) -> Any:
    """The CLIP that the stock loader itself gives."""
    loader = nodes.NODE_CLASS_MAPPINGS[kind]
    given = {name: inputs[name] for name in inputs.keys() & _inputs_of(kind)}
    return getattr(loader(), loader.FUNCTION)(**given)[0]


def _inputs_of(kind: str) -> set[str]:
    groups = nodes.NODE_CLASS_MAPPINGS[kind].INPUT_TYPES() if is_installed(kind) else {}
    return {*groups.get("required", ()), *groups.get("optional", ())}


def _variable() -> str:
    return os.environ.get(VARIABLE, "").strip()  # Windows' `set NAME=1 && ...` keeps the space


def _is_on(server: Any) -> bool:
    if (overruling := forced()) is not None:
        return overruling
    try:
        request = _request.get(SimpleNamespace(headers={}))
        return server.user_manager.settings.get_settings(request).get(SETTING) is True
    except web.HTTPUnauthorized:  # a script that names no user
        return False


@web.middleware
async def _remember_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    token = _request.set(request)
    try:
        return await handler(request)
    finally:
        _request.reset(token)
