"""Schemas, labels, help pages and the manual stay in step."""

import json
import re

import pytest

from glyph_encoder.devtools.links import ROOT

DOCS = ROOT / "web" / "docs"


@pytest.fixture(scope="module")
def labels(server):
    """Our schemas as ComfyUI serves them, in the form of a locale."""
    ours = {
        name: schema
        for name, schema in server.get("/object_info").items()
        if schema["python_module"].startswith("custom_nodes.")
    }
    assert ours
    assert [name for name, schema in ours.items() if not schema["search_aliases"]] == []
    return {name: labels_of(schema) for name, schema in ours.items()}


def labels_of(schema):
    inputs = {**schema["input"].get("required", {}), **schema["input"].get("optional", {})}
    outputs = zip(schema["output_name"], schema["output_tooltips"], strict=True)
    return {
        "display_name": schema["display_name"],
        "description": schema["description"],
        "inputs": {
            name: {"name": name, "tooltip": options["tooltip"]}
            for name, (_, options) in inputs.items()
        },
        "outputs": {
            str(i): {"name": name, "tooltip": tip} for i, (name, tip) in enumerate(outputs)
        },
    }


def locale(language):
    return json.loads((ROOT / "locales" / language / "nodeDefs.json").read_text(encoding="utf-8"))


def texts(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {at: text for key in tree for at, text in texts(tree[key], (*path, key)).items()}


def test_the_english_labels_are_the_schemas(labels):
    assert locale("en") == labels
    assert all(texts(labels).values())


def test_every_label_is_translated(labels):
    chinese = texts(locale("zh"))
    assert chinese.keys() == texts(labels).keys()
    assert {text for text in chinese.values() if not re.search("[一-鿿]", text)} == {"CLIP"}


@pytest.mark.parametrize("language", ["en", "zh"])
def test_labels_are_served_and_hold_none_of_the_pages_message_syntax(server, language):
    assert server.get("/i18n")[language]["nodeDefs"] == locale(language)
    assert [text for text in texts(locale(language)).values() if re.search("[@|{}]", text)] == []


@pytest.mark.parametrize(("language", "pattern"), [("en", "{}.md"), ("zh", "{}/zh.md")])
def test_each_node_has_a_help_page_with_its_labels(labels, language, pattern):
    assert set(DOCS.glob(pattern.format("*"))) == {DOCS / pattern.format(name) for name in labels}
    for name, translated in locale(language).items():
        page = (DOCS / pattern.format(name)).read_text(encoding="utf-8")
        wanted = [*texts(translated).values(), *(f"`{key}`" for key in translated["inputs"])]
        assert [text for text in wanted if text not in page] == [], name


def test_the_manual_names_every_node_and_input(labels):
    manual = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    names = [*labels, *(name for each in labels.values() for name in each["inputs"])]
    assert [name for name in names if f"`{name}`" not in manual] == []
