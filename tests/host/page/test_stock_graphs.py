"""Graphs of stock loaders, as a script sends them, under the setting."""

import copy
import json

import gguf
import numpy as np
import pytest
from PIL import Image

from glyph_encoder.devtools.graphs import node
from glyph_encoder.devtools.server import model_folder_flags, start_server
from glyph_encoder.nodes import stock_loaders
from glyph_encoder.nodes.stock_loaders import SETTING, VARIABLE, RoutedType, route

OTHER_PACK = """
import nodes, types

class CLIPLoaderGGUF(nodes.CLIPLoader):
    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"clip_name": ("COMBO", {"options": []}), "type": (["wan"],)}}

    def load_clip(self, clip_name, type):
        patcher = types.SimpleNamespace(attachments={})
        patcher.set_attachments = patcher.attachments.__setitem__
        return (types.SimpleNamespace(patcher=patcher, read=clip_name),)

NODE_CLASS_MAPPINGS = {"CLIPLoaderGGUF": CLIPLoaderGGUF}
"""


@pytest.fixture(scope="module")
def restarted(tmp_path_factory, text_encoders_dir, anima_file, byt5_file):
    """A server that finds the setting on when it starts, with a stand-in for ComfyUI-GGUF."""
    base_dir = tmp_path_factory.mktemp("restarted")
    for name, text in {
        "user/default/comfy.settings.json": json.dumps({SETTING: True}),
        "custom_nodes/other_pack.py": OTHER_PACK,
    }.items():
        (base_dir / name).parent.mkdir(parents=True)
        (base_dir / name).write_text(text)
    with start_server(base_dir, flags=model_folder_flags(base_dir, [text_encoders_dir])) as server:
        yield server


def shown(loader):
    return {"clip": loader, "show": node("PreviewAny", source=["clip", 0])}


def test_the_image_and_the_history_name_the_stock_loader(restarted, anima_file):
    graph = {
        **shown(node("CLIPLoader", clip_name=anima_file.name, type="stable_diffusion")),
        "image": node("EmptyImage", width=8, height=8, batch_size=1, color=0),
        "save": node("SaveImage", images=["image", 0], filename_prefix="stock"),
    }
    run = restarted.run(graph)
    assert "GlyphCLIP" in run.outputs["show"]["text"][0]
    assert run.outputs.keys() == {"show", "save"}
    [saved] = run.outputs["save"]["images"]
    with Image.open(restarted.base_dir / "output" / saved["filename"]) as image:
        text = image.info["prompt"]
    assert "Glyph" not in text and anima_file.parent.name not in text
    in_image = json.loads(text)
    in_image["clip"].pop("is_changed")
    [last] = restarted.get("/history?max_items=1").values()
    assert in_image == last["prompt"][2] == graph

    restarted.post(f"/settings/{SETTING}", False)
    try:  # Load CLIP itself lists no GGUF file.
        assert "value_not_in_list" in restarted.run(graph).error
    finally:
        restarted.post(f"/settings/{SETTING}", True)


def test_a_file_that_only_we_cannot_read_goes_to_the_stock_loader(
    restarted, text_encoders_dir, anima_file
):
    def run(name):
        return restarted.run(shown(node("CLIPLoaderGGUF", clip_name=name, type="wan")))

    path = text_encoders_dir / "later.gguf"
    writer = gguf.GGUFWriter(path, "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor("token_embd.weight", np.ones((4, 32), np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    try:
        done = run(path.name)
        assert "read='later.gguf'" in done.outputs["show"]["text"][0]
        assert done.outputs["clip"]["glyph_notices"][0]["code"] == "own_loader"
        ours = restarted.run(shown(node("GlyphLoadCLIP", clip_name=path.name, type="wan")))
        assert "little-endian" in ours.error

        with anima_file.open("rb") as whole:
            path.write_bytes(whole.read(100_000))
        assert run(path.name).error.startswith("CLIPLoaderGGUF: later.gguf is an incomplete")
    finally:
        path.unlink()


@pytest.mark.parametrize(
    ("loader", "is_routed"),
    [
        (node("CLIPLoader", clip_name="a", type="wan", device="cpu"), True),
        (node("CLIPLoader", clip_name=["b", 0], type="wan", device=["b", 1]), True),
        (node("DualCLIPLoaderGGUF", clip_name1="a", clip_name2="b", type="flux"), True),
        (node("CLIPLoader", clip_name="a", type="wan", device="gpu:1"), False),
        (node("TripleCLIPLoader", clip_name1="a"), False),
        ({"class_type": "CLIPLoader"}, False),
    ],
)
def test_only_what_our_loader_has_inputs_for_is_routed(loader, is_routed):
    graph = {"clip": {**loader, "is_changed": ["old"]}, "odd": None}
    route(graph)
    kind = copy.deepcopy(graph)["clip"]["class_type"]
    assert (isinstance(kind, RoutedType), "is_changed" in graph["clip"]) == (
        is_routed,
        not is_routed,
    )
    assert kind == loader["class_type"] == json.loads(json.dumps(kind))


def test_a_loader_that_has_gained_an_input_is_left_alone(monkeypatch):
    monkeypatch.setattr(stock_loaders, "_inputs_of", lambda _: {"clip_name", "type", "dtype"})
    assert not stock_loaders.can_route("CLIPLoader", {"clip_name": "a", "dtype": "fp8"})


@pytest.mark.parametrize(("value", "forced"), [("1", True), ("0 ", False), ("", None), ("y", None)])
def test_the_variable_overrules_the_setting(monkeypatch, value, forced):
    monkeypatch.setenv(VARIABLE, value)
    assert stock_loaders.forced() is forced
    assert forced is None or stock_loaders._is_on(server=None) is forced
