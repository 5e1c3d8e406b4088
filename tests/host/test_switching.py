"""What the server tells the page to do with a node. tests/host/page has the page's part."""

import pytest
import safetensors.torch
import torch

from glyph_encoder.devtools import standins
from glyph_encoder.nodes.encoder_files import file_inputs, published_names
from glyph_encoder.nodes.stock_loaders import TWINS
from glyph_encoder.nodes.switching import plan
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.prompt import TARGETS

SINGLE, DUAL, QWEN3 = "GlyphLoadCLIP", "GlyphDualLoadCLIP", "qwen_3_4b.safetensors"
OURS = {"byt5_name": "none", "rules": "standard", "precision": "balanced", "device": "auto"}


def from_stock(type_, *files):
    names = ["clip_name"] if len(files) == 1 else ["clip_name1", "clip_name2"]
    values = {**dict(zip(names, files, strict=True)), "type": type_, "device": "default"}
    return plan("CLIPLoader" if len(files) == 1 else "DualCLIPLoader", values)


def outcome(found):
    return [found["type"], *(loss["code"] for loss in found["losses"])]


def to_stock(target, qwen_name="qwen.safetensors", **values):
    return plan("GlyphCLIPLoader", {**OURS, "qwen_name": qwen_name, "target": target, **values})


@pytest.mark.parametrize(
    ("type_", "files", "expected"),
    [
        ("qwen_image", ["qwen_2.5_vl_7b_fp8_scaled"], [SINGLE]),
        ("ideogram4", ["qwen3vl_8b_fp8_scaled"], [SINGLE]),
        ("flux2", ["klein\\qwen_3_8b_fp8mixed"], [SINGLE]),
        ("wan", ["umt5_xxl_fp8_e4m3fn_scaled"], [SINGLE]),
        ("hidream", ["t5xxl_fp16", "llama_3.1_8b_instruct_fp8_scaled"], [DUAL]),
        ("kandinsky5", ["qwen_2.5_vl_7b", "clip_l"], [DUAL]),
        ("hunyuan_image", ["byt5_small_glyphxl_fp16", "qwen_2.5_vl_7b"], ["GlyphCLIPLoader"]),
        ("hunyuan_image", ["qwen_2.5_vl_7b"], ["GlyphCLIPLoader"]),
        ("hunyuan_image", ["qwen_2.5_vl_7b", "renamed"], [DUAL]),
        ("qwen_image", ["qwen3.5_9b_qwen_image_2.1_pe_i2i"], [SINGLE]),
        ("sdxl", ["qwen\\clip_l", "clip_g"], [DUAL]),
        ("ace", ["qwen_0.6b_ace15", "qwen_4b_ace15"], [DUAL]),
    ],
)
def test_a_file_that_is_not_there_goes_by_its_name(type_, files, expected):
    assert outcome(from_stock(type_, *(f"{name}.safetensors" for name in files))) == expected


def test_a_file_that_is_there_goes_by_its_content(text_encoders_dir, qwen_file, byt5_file):
    misnamed = text_encoders_dir / "qwen_2.5_vl_7b_misnamed.safetensors"
    try:
        safetensors.torch.save_file({"other.weight": torch.zeros(2)}, misnamed)
        assert outcome(from_stock("qwen_image", misnamed.name)) == [SINGLE]
        standins.write_qwen(misnamed, standins.narrow(families.QWEN3_4B))
        assert outcome(from_stock("lumina2", misnamed.name)) == [SINGLE]
        assert outcome(from_stock("ace", misnamed.name, qwen_file.name)) == [DUAL]
        assert outcome(from_stock("hidream", misnamed.name, byt5_file.name)) == [DUAL]
        assert "Qwen2.5-VL-7B is needed" in from_stock("hunyuan_image", misnamed.name)["reason"]
        misnamed.write_bytes(misnamed.read_bytes()[:-100])
        assert "was cut off" in from_stock("lumina2", misnamed.name)["reason"]
    finally:
        misnamed.unlink()
    assert qwen_file.name in from_stock("hunyuan_image", qwen_file.name, qwen_file.name)["reason"]


@pytest.mark.parametrize(("type_", "file"), [(None, QWEN3), ("hunyuan_image", None), ("wan", 60)])
def test_a_twin_takes_over_an_input_that_another_node_computes(type_, file):
    found = from_stock(type_, file)
    assert (outcome(found), found["values"]) == ([SINGLE], {})
    assert found["carried"] == {name: name for name in ("clip_name", "type", "device")}


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_switches_back_to_a_loader_that_switches_again(target):
    name = published_names(TARGETS[target].families[0])[0]
    back = to_stock(target, name)
    files = [back["values"].get(each, name) for each in file_inputs(back["carried"])]
    again = from_stock(back["values"]["type"], *files)
    assert outcome(again) == ["GlyphCLIPLoader" if "hunyuan" in target else TWINS[back["type"]]]


@pytest.mark.parametrize(
    ("values", "stock", "losses"),
    [
        ({}, {}, []),
        ({"clip_name": None, "device": "cpu"}, {}, []),
        ({"clip_name": 60}, {}, []),
        ({"device": "auto"}, {"device": "default"}, []),
        ({"cache": False}, {}, ["lost_inputs"]),
        ({"device": "gpu", "precision": "fast"}, {"device": "default"}, ["lost_inputs"]),
        ({"clip_name": "Qwen3-4B-Q8_0.gguf"}, {"clip_name": QWEN3}, ["other_file"]),
        ({"clip_name": "model-00001-of-00002.safetensors"}, {}, ["unreadable_file"]),
    ],
)
def test_a_twin_switches_back_under_the_same_names(values, stock, losses):
    usual = {"clip_name": QWEN3, "type": "lumina2", "device": "default", "precision": "balanced"}
    found = plan(SINGLE, {**usual, "cache": True, **values})
    assert (outcome(found), found["values"]) == (["CLIPLoader", *losses], stock)
    assert found["carried"] == {name: name for name in ("clip_name", "type", "device")}


@pytest.mark.parametrize(
    ("target", "values", "stock", "losses"),
    [
        ("z_image", {}, {"type": "lumina2"}, []),
        ("z_image", {"precision": "fast"}, {}, ["lost_inputs"]),
        ("hunyuan_image_refiner", {}, {"type": "hunyuan_image"}, ["other_rules", "no_own_type"]),
        ("hunyuan_image_refiner", {"rules": "comfyui"}, {}, ["no_own_type"]),
        (
            "flux2_klein",
            {"qwen_name": "Qwen3-8B-Q4_K_M.gguf"},
            {"clip_name": "qwen_3_8b_fp8mixed.safetensors"},
            ["other_file"],
        ),
        (
            "hunyuan_video_15",
            {"rules": "comfyui"},
            {"clip_name2": "byt5_small_glyphxl_fp16.safetensors"},
            ["other_file"],
        ),
    ],
)
def test_the_reverse_says_what_it_cannot_carry(target, values, stock, losses):
    found = to_stock(target, **values)
    assert found["values"].items() >= stock.items()
    assert [loss["code"] for loss in found["losses"]] == losses


def test_a_node_with_no_stock_counterpart_is_left():
    assert plan("GlyphLoadConditioning", {})["reason"]["code"] == "needs_pack"
