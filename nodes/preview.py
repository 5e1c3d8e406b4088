"""The route behind the live preview, so that the page needs no quote reader of its own."""

import asyncio
import json
from typing import Any

from aiohttp import web

from ..text_encoders.errors import GlyphEncoderError
from ..text_encoders.prompt import MAX_CHARACTERS, report_data, tokenize, without_byt5
from .inputs import given_lettering

ROUTE = "/glyph_encoder/preview"
# Room for the longest prompt and lettering, at four bytes a character.
MAX_BYTES = 10 * MAX_CHARACTERS
_DEFAULTS = {
    "text": "",
    "lettering": "",
    "target": "hunyuan_image",
    "rules": "standard",
    "byt5": True,
    "no_lettering": False,
    "choices": "",
}


def add_route(routes: web.RouteTableDef) -> None:
    # With a second copy of the pack, the same route twice would stop the server from starting.
    if all(getattr(route, "path", None) != ROUTE for route in routes):
        routes.post(ROUTE)(_preview)


async def _preview(request: web.Request) -> web.Response:
    try:
        body = await request.clone(client_max_size=MAX_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        error = f"The text is over the limit of {MAX_CHARACTERS:,} characters. Shorten it."
        return web.json_response({"error": error}, status=413)
    try:
        return web.json_response(await asyncio.to_thread(_read, body))
    except GlyphEncoderError as error:
        return web.json_response({"error": str(error)}, status=400)


def _read(body: bytes) -> dict[str, Any]:
    asked = _fields(body)
    lettering = given_lettering(asked["lettering"], asked["no_lettering"])
    tokens = tokenize(
        asked["text"], asked["target"], asked["rules"], lettering, choices=asked["choices"]
    )
    return report_data(tokens if asked["byt5"] else without_byt5(tokens))


def _fields(body: bytes) -> dict[str, Any]:
    try:
        fields = {**_DEFAULTS, **json.loads(body)}
    except (ValueError, TypeError, RecursionError):
        raise GlyphEncoderError('Send a JSON object, such as {"text": "A poster"}.') from None
    for name, value in fields.items():
        if name not in _DEFAULTS:
            raise GlyphEncoderError(f"Unknown field {name[:40]!r}. Use {', '.join(_DEFAULTS)}.")
        if type(value) is not type(_DEFAULTS[name]):
            kind = "true or false" if isinstance(_DEFAULTS[name], bool) else "a string"
            raise GlyphEncoderError(f"The field {name} must be {kind}.")
    return fields
