"""The live preview's route, on a real server."""

import asyncio
import json
import threading
import urllib.error

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from glyph_encoder.devtools.graphs import encoding, node
from glyph_encoder.nodes import preview
from glyph_encoder.nodes.routes import MAX_BYTES, add_routes
from glyph_encoder.text_encoders.prompt import MAX_CHARACTERS

ROUTE = "/api/glyph_encoder/preview"
PROMPT = 'A sign: "Open (9:30)" and “营业中”'


def refusal(server, body):
    with pytest.raises(urllib.error.HTTPError) as raised:
        server.post(ROUTE, body)
    with raised.value as response:
        return response.code, json.load(response)["error"]


@pytest.mark.parametrize(
    ("fields", "lettering"),
    [
        ({}, ["Open (9:30)", "营业中"]),
        ({"lettering": " \n"}, ["Open (9:30)", "营业中"]),
        ({"lettering": "ONE\r\nTWO"}, ["ONE", "TWO"]),
        ({"target": "qwen_image"}, []),
        ({"lettering": "ONE", "no_lettering": True}, []),
        ({"choices": "-营业中"}, ["Open (9:30)"]),
    ],
)
def test_it_answers_with_the_lettering(server, fields, lettering):
    assert server.post(ROUTE, {"text": PROMPT, **fields})["lettering"] == lettering


@pytest.mark.parametrize("byt5", [True, False])
def test_it_foretells_what_a_run_sends(server, qwen_file, byt5_file, byt5):
    target = "hunyuan_video_15"
    graph = encoding(qwen_file.name, byt5_file.name if byt5 else "none", PROMPT, target)
    graph["clip"]["inputs"]["rules"] = "vendor"
    run = server.run({**graph, "show": node("PreviewAny", source=["positive", 1])})
    answer = server.post(ROUTE, {"text": PROMPT, "target": target, "rules": "vendor", "byt5": byt5})
    assert [answer] == run.outputs["positive"]["glyph_reading"]
    assert bool(answer["byt5_tokens"]) == byt5


@pytest.mark.parametrize(
    ("inputs", "lettering"),
    [({}, "A\nB"), ({"choices": "-A\n+C"}, "B\nC"), ({"no_lettering": True}, "")],
)
def test_a_queued_graph_chooses_its_lettering(server, qwen_file, byt5_file, inputs, lettering):
    graph = encoding(qwen_file.name, byt5_file.name, 'Tiles "A" and "B", but no "C"')
    graph["positive"]["inputs"] |= inputs
    run = server.run({**graph, "show": node("PreviewAny", source=["positive", 3])})
    assert run.outputs["show"]["text"] == [lettering]
    [reading] = run.outputs["positive"]["glyph_reading"]
    assert reading["byt5_tokens"] == (21 if lettering else 0)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (["text"], 400, "JSON object"),
        ({"text": 5}, 400, "text must be a string"),
        ({"target": ["qwen_image"]}, 400, "target must be a string"),
        ({"prompt": "a"}, 400, "Unknown field 'prompt'"),
        ({"choices": "OPEN"}, 400, "has no sign"),
        ({"rules": "lax"}, 400, "Choose one of"),
        ({"text": "\ud83d"}, 400, "lone surrogate"),
        ({"text": "a" * (MAX_CHARACTERS + 1)}, 400, "100,001 characters"),
        ({"text": "a" * MAX_BYTES}, 413, "over the limit"),
    ],
)
def test_a_bad_request_is_told_why(server, body, status, cause):
    code, error = refusal(server, body)
    assert code == status
    assert cause in error


def test_a_long_batch_keeps_the_notices_of_late_lines(server):
    answer = server.post(ROUTE, {"text": "A cat\n" * 40 + "A “road\n" * 25, "batch": True})
    numbers = [reading["number"] for reading in answer["readings"]]
    assert numbers == [*range(1, 11), *range(41, 61)]
    assert (answer["count"], answer["unshown_notices"]) == (65, 5)


@pytest.mark.parametrize("route", ["files", "switch", "encodes"])
def test_the_pages_other_routes_refuse_an_empty_request(server, route):
    with pytest.raises(urllib.error.HTTPError) as raised:
        server.post(f"/glyph_encoder/{route}", {})
    with raised.value as response:
        assert (response.code, "no usable" in json.load(response)["error"]) == (400, True)


def test_other_requests_are_served_while_a_prompt_is_read(monkeypatch):
    reading, served = threading.Event(), threading.Event()
    tokenize = preview.tokenize

    def held_up(*arguments, **keywords):
        reading.set()
        assert served.wait(20), "The reader blocked the event loop."
        return tokenize(*arguments, **keywords)

    async def exchange():
        routes, application = web.RouteTableDef(), web.Application()
        add_routes(routes)
        add_routes(routes)  # as a second copy of the pack would
        application.add_routes(routes)
        async with TestClient(TestServer(application, host="127.0.0.1")) as client:
            slow = asyncio.ensure_future(
                client.post(ROUTE.removeprefix("/api"), json={"text": PROMPT})
            )
            await asyncio.to_thread(reading.wait, 20)
            other = await client.post(ROUTE.removeprefix("/api"), data=b"\xff{")
            served.set()
            return other.status, (await slow).status

    monkeypatch.setattr(preview, "tokenize", held_up)
    assert asyncio.run(exchange()) == (400, 200)
