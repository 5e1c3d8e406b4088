"""Schemas, labels, help pages and the manual stay in step."""

import ast
import json
import re

import pytest

from glyph_encoder.devtools import messages
from glyph_encoder.devtools.labels import copies, labels_of
from glyph_encoder.devtools.links import ROOT
from glyph_encoder.text_encoders.prompt import TARGETS
from glyph_encoder.text_encoders.prompt.quotes import Reason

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


def test_the_copies_are_up_to_date_and_each_node_has_its_help_pages(labels):
    files = copies(labels)
    stale = [path for path, text in files.items() if path.read_text(encoding="utf-8") != text]
    assert stale == [], "Run `python devtools/run.py labels`."
    assert set(DOCS.rglob("*.md")) == {path for path in files if path.suffix == ".md"}
    assert len(files) == 1 + 2 * len(labels)


@pytest.mark.parametrize(
    "page", ["docs/nodes.md", "web/docs/GlyphCLIPLoader.md", "web/docs/GlyphCLIPLoader/zh.md"]
)
def test_the_loaders_pages_name_every_target(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert [name for name in TARGETS if f"`{name}`" not in text] == []


def words(language):
    return json.loads((ROOT / "web" / "words" / f"{language}.json").read_bytes())


def fields(template):
    return set(re.findall(r"\{(\w+)\}", template))


def notices_in_source():
    """Each code, with the names of its values, or None where the call does not list them."""
    paths = [
        path for folder in ("nodes", "text_encoders") for path in (ROOT / folder).rglob("*.py")
    ]
    for call in (each for path in paths for each in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(call, ast.Call):
            match [call.func, *call.args]:
                case [ast.Name("Notice"), ast.Constant(code), _]:
                    names = {keyword.arg for keyword in call.keywords}
                    yield code, None if None in names else names
                case [ast.Name("partial"), ast.Name("Notice"), ast.Constant(code), _]:
                    yield code, None


def test_every_notice_and_phrase_of_the_page_has_chinese():
    english, chinese, found = words("en")["phrases"], words("zh"), list(notices_in_source())
    assert {code for code, _ in found} == chinese["notices"].keys()
    for code, names in found:
        assert names is None or fields(chinese["notices"][code]) <= names, code
    assert chinese["phrases"].keys() == english.keys()
    assert all(fields(chinese["phrases"][key]) == fields(text) for key, text in english.items())
    assert {f"left_out_{reason.name.lower()}" for reason in Reason} <= english.keys()


def test_every_error_and_reason_has_chinese():
    assert messages.differences() == ({}, []), "Run `python devtools/run.py messages`."


def test_the_manual_names_every_node_and_input(labels):
    manual = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    names = [*labels, *(name for each in labels.values() for name in each["inputs"])]
    assert [name for name in names if f"`{name}`" not in manual] == []
