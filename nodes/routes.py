"""What the page asks the server."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.prompt import MAX_CHARACTERS
from . import loader_checks, preview, stock_loaders, switching, table
from .encoder_files import fault_of

# Room for the longest prompt and lettering, at four bytes a character.
MAX_BYTES = 10 * MAX_CHARACTERS
_BASE = "/glyph_encoder/"
_TOO_LARGE = f"The text is over the limit of {MAX_CHARACTERS:,} characters. Shorten it."


def add_routes(routes: web.RouteTableDef) -> None:
    # With a second copy of the pack, the same route twice would stop the server from starting.
    if any(getattr(route, "path", "").startswith(_BASE) for route in routes):
        return
    answers = {
        "preview": preview.read,
        "table": table.preview,
        "files": _files,
        "switch": _switch,
        "encodes": _encodes,
        "loaders": _loaders,
        "setting": _setting,
    }
    for name, answer in answers.items():
        routes.post(_BASE + name)(_handler(answer))


def _files(asked: dict[str, Any]) -> object:
    loader, values = _field(asked, "loader", str), _field(asked, "values", dict)
    if loader != "GlyphCLIPLoader":
        return loader_checks.check(loader, {name: _field(values, name, str) for name in values})
    names = [_field(values, name, str) for name in ("qwen_name", "byt5_name")]
    return {"error": fault_of(names, _field(values, "target", str))}


def _switch(asked: dict[str, Any]) -> object:
    return switching.plan(_field(asked, "type", str), _field(asked, "values", dict))


def _encodes(asked: dict[str, Any]) -> object:
    from .adapter.reporting import status  # Here and below, to keep ComfyUI's start quick.

    return status.encodes_of(_field(asked, "run", str))


def _loaders(asked: dict[str, Any]) -> object:
    from .adapter.reporting import status

    return status.loaders_of(_field(asked, "run", str))


def _setting(_: dict[str, Any]) -> object:
    return {"forced": stock_loaders.forced(), "loaders": list(stock_loaders.ROUTED)}


def _field(asked: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(asked.get(name), kind):
        raise GlyphEncoderError(f"The request has no usable {name}. Reload the page.")
    return asked[name]


def _handler(
    answer: Callable[[dict[str, Any]], object],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            body = await request.clone(client_max_size=MAX_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            return web.json_response({"error": _TOO_LARGE}, status=413)
        try:
            return web.json_response(await asyncio.to_thread(lambda: answer(_object_of(body))))
        except GlyphEncoderError as error:
            return web.json_response({"error": str(error)}, status=400)

    return handle


def _object_of(body: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(body)}
    except (ValueError, TypeError, RecursionError):
        raise GlyphEncoderError('Send a JSON object, such as {"text": "A poster"}.') from None
