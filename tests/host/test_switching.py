"""What the server tells the page to do with a node. tests/host/page has the page's part."""

import pytest

from glyph_encoder.devtools import official_workflows, standins
from glyph_encoder.nodes.switching import plan
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.prompt import TARGETS

OURS = {"byt5_name": "none", "rules": "standard", "precision": "balanced", "device": "auto"}


def from_stock(type_, *files):
    names = ["clip_name"] if len(files) == 1 else ["clip_name1", "clip_name2"]
    values = {**dict(zip(names, files, strict=True)), "type": type_, "device": "default"}
    found = plan("CLIPLoader" if len(files) == 1 else "DualCLIPLoader", values)
    return found["reason"] if "reason" in found else found["values"]["target"]


def to_stock(target, qwen_name="qwen.safetensors", **values):
    return plan("GlyphCLIPLoader", {**OURS, "qwen_name": qwen_name, "target": target, **values})


@pytest.mark.parametrize(
    ("type_", "files", "outcome"),
    [
        ("qwen_image", ["qwen_2.5_vl_7b_fp8_scaled"], "qwen_image"),
        ("qwen_image", ["qwen3vl_8b_int8_convrot"], "qwen_image_21"),
        ("lumina2", ["qwen_3_4b"], "z_image"),
        ("flux2", ["qwen_3_8b_fp8mixed"], "flux2_klein"),
        ("hunyuan_image", ["byt5_small_glyphxl_fp16", "qwen_2.5_vl_7b"], "hunyuan_image"),
        ("lumina2", ["gemma_2_2b_fp16"], "other_encoder"),
        ("flux3", ["qwen3.5_9b_flux3_prompt_upsampler_w4a8"], "other_encoder"),
        ("ideogram4", ["qwen3vl_8b_fp8_scaled"], "other_type"),
        ("hunyuan_image", ["qwen_3_4b"], "type_needs"),
        ("kandinsky5", ["qwen_2.5_vl_7b", "clip_l"], "other_type"),
        ("hunyuan_image", ["qwen_2.5_vl_7b", "clip_l"], "not_byt5"),
    ],
)
def test_a_file_that_is_not_there_goes_by_its_name(type_, files, outcome):
    found = from_stock(type_, *(f"{name}.safetensors" for name in files))
    assert (found["code"] if isinstance(found, dict) else found) == outcome


def test_a_file_that_is_there_goes_by_its_content(text_encoders_dir, qwen_file):
    misnamed = text_encoders_dir / "qwen_2.5_vl_7b_misnamed.safetensors"
    standins.write_qwen(misnamed, standins.narrow(families.QWEN3_4B))
    try:
        assert from_stock("lumina2", misnamed.name) == "z_image"
        assert "Qwen2.5-VL-7B is needed" in from_stock("hunyuan_image", misnamed.name)
        assert from_stock("ovis", misnamed.name)["code"] == "other_type"
        misnamed.write_bytes(misnamed.read_bytes()[:-100])
        assert "was cut off" in from_stock("lumina2", misnamed.name)
    finally:
        misnamed.unlink()
    assert from_stock("qwen_image", qwen_file.name) == "qwen_image"
    assert qwen_file.name in from_stock("hunyuan_image", qwen_file.name, qwen_file.name)
    assert from_stock(None, qwen_file.name)["code"] == "computed"


def test_every_official_loader_gets_a_target_that_leads_back_to_it_or_a_reason():
    served = set()
    for workflow in official_workflows.with_qwen().values():
        for loader in official_workflows.loaders_of(workflow):
            *files, type_ = loader["widgets_values"][: 2 + (loader["type"] == "DualCLIPLoader")]
            if isinstance(target := from_stock(type_, *files), dict):
                assert target["code"] in ("other_encoder", "other_type", "type_needs")
                continue
            back = to_stock(target, files[0], byt5_name=[*files, "none"][1])
            assert (back["type"], back["values"]["type"]) == (loader["type"], type_)
            served.add(target)
    assert served >= TARGETS.keys() - {"hunyuan_image", "hunyuan_image_refiner"}


@pytest.mark.parametrize(
    ("target", "values", "stock", "losses"),
    [
        ("z_image", {}, {"type": "lumina2"}, []),
        ("z_image", {"precision": "fast"}, {}, ["lost_inputs"]),
        ("hunyuan_image_refiner", {}, {"type": "hunyuan_image"}, ["other_rules"]),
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
