"""Which target a file fits, at the published shapes."""

import dataclasses

import gguf
import pytest
import torch

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.in_memory import weights_from_state_dict
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.prompt import TARGETS
from glyph_encoder.text_encoders.weights import (
    describe,
    open_encoders,
    open_tower,
    targets_of,
)

FITS = {
    families.QWEN3_4B: ["z_image", "flux2_klein"],
    families.QWEN3_8B: ["flux2_klein"],
    families.QWEN3VL_4B: ["flux3_klein", "krea2"],
    families.QWEN3VL_8B: ["qwen_image_21"],
    families.QWEN3VL_32B: ["minimax_h3"],
}


def hollow(family, **changes):
    recipes = standins.qwen_recipes(dataclasses.replace(standins.published(family), **changes))
    return {recipe.key: torch.empty(recipe.shape, device="meta") for recipe in recipes}


def refusal(state, target):
    with pytest.raises(GlyphEncoderError) as caught:
        weights_from_state_dict(state, "chosen", target)
    return str(caught.value)


@pytest.mark.parametrize("family", FITS, ids=lambda family: family.name)
def test_a_file_loads_for_its_targets_and_names_them_to_the_others(family):
    state = hollow(family)
    for target in FITS[family]:
        [weights] = weights_from_state_dict(state, "chosen", target)
        assert (weights.family, weights.notices) == (family, [])
    # A file without a tower could be either kind.
    others = {"hunyuan_image", "z_image", "minimax_h3"} - {*FITS[family]}
    for target in others:
        message = refusal(state, target)
        assert all(name in message for name in (family.title, *FITS[family]))
        assert message.endswith(TARGETS[target].family.link)


def test_the_published_numbers_of_weights():
    """Those of the model cards. Qwen3-8B's includes its output head."""
    counts = {families.QWEN3_4B: 4_022_468_096, families.QWEN3_8B: 8_190_735_360}
    counts |= {families.QWEN3VL_4B: 4_437_815_808, families.QWEN3VL_8B: 8_767_123_696}
    for family, count in counts.items():
        state = hollow(family, lm_head=family.title.endswith("8B"))
        assert sum(map(torch.numel, state.values())) == count


def test_without_a_tower_the_target_decides_between_qwen3_and_qwen3_vl():
    state = hollow(families.QWEN3VL_4B, vision=None)
    bases = {"z_image": 1e6, "krea2": 5e6}
    for target, base in bases.items():
        assert weights_from_state_dict(state, "chosen", target)[0].family.rope.base == base


def test_klein_takes_qwen3_vl_with_a_notice_and_offers_both_of_its_sizes():
    [weights] = weights_from_state_dict(hollow(families.QWEN3VL_8B), "chosen", "flux2_klein")
    assert ["trained with a Qwen3" in notice for notice in weights.notices] == [True]
    message = refusal(hollow(families.QWEN25_VL), "flux2_klein")
    assert "qwen_3_4b.safetensors or https" in message and "fp8mixed.safetensors" in message
    assert "qwen3vl" not in message


@pytest.mark.parametrize(
    ("changes", "extra", "name"),
    [
        ({}, "model.layers.0.linear_attn.A_log", "is Qwen3.5"),
        ({"width": 1024}, "", "is Qwen3-0.6B"),
        ({"vocabulary": 217204}, "", "is ACE-Step's Qwen3"),
        ({}, "model.layers.0.mlp.experts.0.up_proj.weight", "mixture of experts"),
    ],
)
def test_relatives_are_named(changes, extra, name):
    state = hollow(families.QWEN3_4B, **changes) | {extra or "unused": torch.ones(1)}
    assert name in refusal(state, "z_image")


def test_a_gguf_header_tells_the_kind(tmp_path):
    size = dataclasses.replace(standins.narrow(families.QWEN3VL_4B), blocks=1, vocabulary=32)
    path = standins.write_qwen(tmp_path / "vl.gguf", size, "F16")
    assert targets_of(path) == [
        "qwen_image_21",
        "flux2_klein",
        "flux3_klein",
        "krea2",
        "minimax_h3",
    ]
    assert "Targets: qwen_image_21, " in describe(path)
    assert targets_of(tmp_path / "gone") == []


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("qwen_2.5_vl_7b_fp8_scaled", "qwen_image"),
        ("qwen_2.5_vl_7b_fp8_scaled", "hunyuan_image"),
        ("qwen_3_4b_fp8_mixed", "flux2_klein"),
        ("qwen3vl_32b_minimax_h3_int8_convrot", "minimax_h3"),
    ],
)
def test_a_cut_off_file_links_to_the_same_file(kit, tmp_path, name, target):
    path = tmp_path / f"{name} (1).safetensors"
    path.write_bytes(kit.qwen_file.read_bytes()[:-100])
    with pytest.raises(GlyphEncoderError, match="incomplete download") as caught:
        open_encoders([path], target)
    links = [word for word in str(caught.value).split() if "https:" in word and "qwen" in word]
    assert [link.rpartition("/")[2] for link in links] == [f"{name}.safetensors"]


def test_a_qwen3_vl_gguf_finds_its_projector(kit, tmp_path):
    """Named as by llama.cpp's converter, which numbers DeepStack by the tower's blocks."""
    size = dataclasses.replace(standins.narrow(families.QWEN3VL_8B), blocks=1, vocabulary=32)
    tower = {key: each for key, each in standins.qwen_state(size).items() if "visual." in key}
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 27), {}
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for key, values in tower.items():
        match key.split("."):
            case [_, "merger", layer, end]:
                tensors[f"{merger[layer]}.{end}"] = values
            case [_, "deepstack_merger_list", number, layer, end]:
                block = (8, 16, 24)[int(number)]
                tensors[f"v.deepstack.{block}.{layer.removeprefix('linear_')}.{end}"] = values
            case [_, "patch_embed", _, "weight"]:
                tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = values.unbind(2)
            case _:
                tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = values
    projector = kit.write_gguf(tmp_path / "mmproj.gguf", tensors, "clip")
    qwen, _ = open_encoders(
        [standins.write_qwen(tmp_path / "a.gguf", size, "F16")], "qwen_image_21"
    )
    kit.assert_values(open_tower(qwen).tensors, tower)
    assert "projector (mmproj) for a Qwen3-VL of width 64" in describe(projector)
