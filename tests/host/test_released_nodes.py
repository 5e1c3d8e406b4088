"""A workflow saved with a release still fits the nodes, which still open what they saved."""

import json
import lzma
import shutil

import folder_paths
import pytest

from glyph_encoder.devtools import interface
from glyph_encoder.devtools.links import ROOT
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.conditioning_files import GlyphLoadConditioning
from glyph_encoder.nodes.loader import GlyphCLIPLoader
from glyph_encoder.text_encoders.conditioning_file import load_conditioning
from nodes import CLIPTextEncode

DATA = ROOT / "tests/released/data"


def recorded_nodes():
    for path in sorted(DATA.glob("*/interface.json")):
        nodes = json.loads(path.read_bytes())["nodes"]
        # It became a list, to serve folders. ComfyUI passes a list of one as it passes a value.
        nodes["GlyphLoadConditioning"]["outputs"][0][2] = True
        # It takes a batch at once, and gives the names that ComfyUI used to collect from its calls.
        nodes["GlyphSaveConditioning"]["takes_lists"] = True
        nodes["GlyphSaveConditioning"]["outputs"][0][2] = True
        for node, schema in nodes.items():
            yield pytest.param(node, schema, id=f"{path.parent.name}-{node}")


@pytest.fixture
def load(text_encoders_dir):
    def load(name, target):
        path = text_encoders_dir / f"released_{name}.safetensors"
        path.write_bytes(lzma.decompress((DATA / f"0.3.0/{name}.safetensors.xz").read_bytes()))
        options = {"rules": "standard", "precision": "exact", "device": "cpu", "cache": False}
        return GlyphCLIPLoader.execute(path.name, "none", target, **options)[0]

    return load


def assert_encodes_to(clip, prompt, saved):
    [[[text, extras]]], [[old_text, old_extras]] = CLIPTextEncode().encode(clip, prompt), saved
    assert relative_error(text, old_text) < 1e-5
    assert extras.keys() == old_extras.keys()
    if (key := "conditioning_byt5small") in extras:
        assert relative_error(extras[key], old_extras[key]) < 1e-5


def test_a_saved_batch_loads_whole_and_in_order(load, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    shutil.copytree(DATA / "0.3.0/batch", tmp_path / "batch")
    conditionings, names = GlyphLoadConditioning.execute("batch [output]").args
    assert names == ["tea", "चाय", "apple"]
    clip = load("clip_save", "hunyuan_image")
    prompts = ['A tin that says "TEA"', "A cup of tea", "An apple"]
    for prompt, saved in zip(prompts, conditionings, strict=True):
        assert_encodes_to(clip, prompt, saved)


def test_a_clip_save_file_of_a_model_that_comfyui_builds_encodes_as_it_did(load):
    saved = load_conditioning(DATA / "0.3.0/z_image_cat.safetensors")
    assert_encodes_to(load("z_image_save", "z_image"), "A cat", saved)


@pytest.mark.parametrize(("node", "schema"), list(recorded_nodes()))
def test_a_node_keeps_its_schema_and_additions_come_last(node, schema):
    released, found = dict(schema), interface.nodes()[node]
    inputs, outputs = released.pop("inputs"), released.pop("outputs")
    assert interface.losses(released, found) == []
    assert found["outputs"][: len(outputs)] == outputs
    for old, new in zip(inputs, found["inputs"][: len(inputs)], strict=True):
        # The default of a list of files follows what is on disk.
        allowed = ["default"] if old["name"] == "byt5_name" else []
        assert interface.losses(old, new) in ([], allowed), old["name"]
    assert not any(added["required"] for added in found["inputs"][len(inputs) :])
