"""The templates, read against this ComfyUI's own node definitions."""

import itertools
import json
import re

import pytest
from PIL import Image

from glyph_encoder.devtools.links import ROOT

TEMPLATES = sorted((ROOT / "example_workflows").glob("*.json"))
MODEL_FOLDERS = {
    "clip_name": "text_encoders",
    "qwen_name": "text_encoders",
    "byt5_name": "text_encoders",
    "unet_name": "diffusion_models",
    "vae_name": "vae",
}
WIDGET_TYPES = {"INT": int, "FLOAT": int | float, "STRING": str, "BOOLEAN": bool}
TITLE_HEIGHT = 30
# How much taller a run's results can make a node: its panel's limit, less the room kept for it.
GROWTH = {"GlyphCLIPLoader": 180, "GlyphTextEncode": 160, "GlyphTextEncodeBatch": 160}
GROWTH["GlyphLoadCLIP"] = 60  # it shows one status, which may have notices

each_template = pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def schemas(server):
    return server.get("/object_info")


@pytest.fixture
def workflow(path):
    return json.loads(path.read_text(encoding="utf-8"))


def inputs_of(schema):
    return {
        name: (kind, options[0] if options else {})
        for group in ("required", "optional")
        for name, (kind, *options) in schema["input"].get(group, {}).items()
    }


def choices_of(kind, options):
    if isinstance(kind, list):
        return kind
    if "COMBO" in kind:
        return [each["key"] if isinstance(each, dict) else each for each in options["options"]]
    return None


def widget_values(node, schema):
    """Values are saved by position. A newer host's extra ones come last, and are left over."""
    saved, values = iter(node.get("widgets_values", [])), {}
    for name, (kind, options) in inputs_of(schema).items():
        if options.get("forceInput"):
            continue
        if choices_of(kind, options) is not None or kind in WIDGET_TYPES:
            values[name] = next(saved)
            if options.get("control_after_generate"):
                next(saved)
    return values


def server_nodes(workflow):
    return [node for node in workflow["nodes"] if node["type"] != "Note"]


def test_the_server_lists_nine_templates_with_thumbnails(server):
    listed = server.get("/workflow_templates")["glyph-encoder"]
    assert sorted(listed) == sorted(path.stem for path in TEMPLATES)
    assert len(listed) == 9
    for path in TEMPLATES:
        with Image.open(path.with_suffix(".jpg")) as thumbnail:
            assert thumbnail.format == "JPEG"


@each_template
def test_values_and_links_fit_the_nodes(workflow, schemas):
    types = {node["id"]: node["type"] for node in workflow["nodes"]}
    sources = {
        id_: schemas[types[node]]["output"][slot] for id_, node, slot, *_ in workflow["links"]
    }
    for node in server_nodes(workflow):
        schema = schemas[node["type"]]
        inputs, values = inputs_of(schema), widget_values(node, schema)
        linked = {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"]}
        assert all(inputs[name][0] in (kind, "*") for name, kind in linked.items()), linked
        assert {*schema["input"].get("required", {})} <= {*values, *linked}
        for name, value in values.items():
            kind, options = inputs[name]
            if (choices := choices_of(kind, options)) is None:
                assert isinstance(value, WIDGET_TYPES[kind]), name
                assert options.get("min", value) <= value <= options.get("max", value), name
            elif name not in MODEL_FOLDERS and "typed_name" not in linked:
                assert value in choices, name


@each_template
def test_every_model_file_has_a_download_link(workflow, schemas):
    for node in server_nodes(workflow):
        values = widget_values(node, schemas[node["type"]])
        used = {(MODEL_FOLDERS[k], v) for k, v in values.items() if k in MODEL_FOLDERS}
        models = node["properties"].get("models", [])
        offered = {(model["directory"], model["name"]) for model in models}
        assert offered == used - {("text_encoders", "none")}
        for model in models:
            assert model["url"].startswith("https://huggingface.co/Comfy-Org/")
            assert model["url"].endswith(f"/{model['directory']}/{model['name']}")


@each_template
def test_nothing_is_null_but_a_link(path):
    """The page refuses to paste a node that has, for example, a null `slot_index`."""
    assert set(re.findall(r'"(\w+)": null', path.read_text(encoding="utf-8"))) <= {"link", "links"}


@each_template
def test_no_node_covers_another_even_after_a_run(workflow):
    for a, b in itertools.combinations(workflow["nodes"], 2):
        assert any(
            first["pos"][axis] + first["size"][axis] + gap <= second["pos"][axis]
            for first, second in ((a, b), (b, a))
            for axis, gap in enumerate((0, TITLE_HEIGHT + GROWTH.get(first["type"], 0)))
        ), (a["type"], b["type"])
