"""ComfyUI's own loader on the pack: folder names, old hosts, and what its start pays for."""

import asyncio
import logging
import sys

import comfyui_version
import folder_paths
import pytest

import nodes
from glyph_encoder.devtools.links import link_pack


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads the pack from a folder of the given name, and returns its nodes."""
    for table in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "EXTENSION_WEB_DIRS"):
        monkeypatch.setattr(nodes, table, {})

    def load(name):
        assert asyncio.run(nodes.load_custom_node(str(link_pack(tmp_path / "custom_nodes", name))))
        return nodes.NODE_CLASS_MAPPINGS

    return load


@pytest.mark.parametrize(
    "name", ["ComfyUI-Glyph-Encoder-main", "glyph-encoder-0.1.0", "Glyph Encoder (1)", "字形"]
)
def test_the_pack_loads_and_encodes_from_any_usual_folder(load, qwen_file, byt5_file, name):
    found = load(name)
    clip = found["GlyphCLIPLoader"].execute(qwen_file.name, byt5_file.name, "hunyuan_image")[0]
    assert "1. SALE" in found["GlyphTextEncode"].execute(clip, 'A sign: "SALE"')[1]
    assert list(nodes.EXTENSION_WEB_DIRS) == [name]


@pytest.mark.parametrize("version", ["0.3.64", "0.29.2"])
def test_a_host_that_is_too_old_gets_one_clear_line(load, monkeypatch, caplog, version):
    monkeypatch.setattr(comfyui_version, "__version__", version)
    with caplog.at_level(logging.WARNING):
        assert load("glyph-encoder") == {}
    assert caplog.messages == [
        f"Glyph Encoder needs ComfyUI 0.30.0 or later, and this is {version}. "
        "Update ComfyUI to get its nodes."
    ]
    assert nodes.EXTENSION_WEB_DIRS == {}


def test_the_encoders_are_not_imported_at_start(load):
    package = load("glyph-encoder")["GlyphCLIPLoader"].__module__.removesuffix(".nodes.loader")
    imported = {name.removeprefix(package) for name in sys.modules if name.startswith(package)}
    assert ".nodes.loader" in imported
    assert not imported & {".nodes.adapter", ".text_encoders.weights", ".text_encoders.models"}


def test_the_loader_starts_on_the_official_files(load, tmp_path, monkeypatch):
    wanted = ["qwen_2.5_vl_7b_fp8_scaled.safetensors", "byt5_small_glyphxl_fp16.safetensors"]
    others = ["Qwen2.5-VL-7B-mmproj.gguf", "byt5_base.safetensors", "qwen_2.5_vl_3b.safetensors"]
    for name in wanted + others:
        (tmp_path / name).touch()
    folder = ([str(tmp_path)], {".safetensors"})
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "text_encoders", folder)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    inputs = load("glyph-encoder")["GlyphCLIPLoader"].INPUT_TYPES()["required"]
    assert [inputs[name][1]["default"] for name in ("qwen_name", "byt5_name")] == wanted
