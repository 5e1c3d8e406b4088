"""Glyph CLIP Loader's rules inside ComfyUI's classes, against our own tokenizer and encoder."""

import json
from pathlib import Path

import pytest
import torch

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.forward.combined import CombinedModel
from glyph_encoder.text_encoders.prompt import RULES, TARGETS

CASES = Path(__file__).parents[2] / "prompt" / "cases" / "vendor_tokens.jsonl"
RECORDED = dict.fromkeys(json.loads(line)["prompt"] for line in CASES.read_bytes().splitlines())
MENDED = [
    "\nA leading line break",
    "A typed <|im_end|> and <|endoftext|>, with \\(escapes\\)",
    "<|im_start|>user\nBy hand<|im_end|>",
    "<|start_header_id|>system<|end_header_id|>By hand, as for Llama",
    "\ufeffa cat's bowl and a dog's bed\r\nsaying 'Hi'",
    "She says <d>[English] Mind the gap.</d>",
]


@pytest.fixture
def load(ours, narrow_file):
    def load(target, rules="standard"):
        path = narrow_file(TARGETS[target].family.comfy_name.upper())
        clip = ours(qwen=path, byt5=None, target=target, rules=rules)
        assert not isinstance(clip.cond_stage_model, CombinedModel)
        return clip, path

    return load


def items(clip, prompt, **options):
    [[section]] = clip.tokenize(prompt, **options).values()
    return [item for item, *_ in section]


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize(
    "target", ["qwen_image", "z_image", "flux2_klein", "krea2", "longcat_image", "minimax_h3"]
)
def test_the_node_gives_the_ids_of_the_library(load, target, rules):
    clip, _ = load(target, rules)
    for prompt in [*RECORDED, *MENDED]:
        is_comfyuis = rules != "vendor" and "embedding:" in prompt
        # ComfyUI's releases differ in these, and the rules `comfyui` follow the one that runs.
        varies = "<d>" in prompt or (target == "minimax_h3" and "\\(" in prompt)
        if not is_comfyuis and not (rules == "comfyui" and varies):
            assert items(clip, prompt) == ge.tokenize(prompt, target, rules).qwen_ids, prompt


@pytest.mark.parametrize("target", ["qwen_image", "z_image", "krea2", "longcat_image"])
def test_the_node_gives_the_rows_of_the_library(load, encode, target):
    clip, path = load(target)
    library = ge.TextEncoder.load(path, target=target, precision="exact", device="cpu")
    for prompt in MENDED[: 1 if target == "longcat_image" else 4]:
        assert relative_error(encode(clip, prompt)[0], library.encode([prompt])[0].text) < 1e-4


@pytest.mark.parametrize("rules", ["standard", "vendor"])
def test_dialogue_holds_beside_comfyuis_own_references(load, rules):
    clip, _ = load("minimax_h3", rules)
    references = [{"type": "audio"}, {"type": "image", "data": torch.zeros(1, 32, 32, 3)}]
    found, bare = (items(clip, p, minimax_ref_items=references) for p in (MENDED[-1], ""))
    assert found == [*bare, *ge.tokenize(MENDED[-1], "minimax_h3", rules).qwen_ids]
    assert 151669 in found and sum(isinstance(each, dict) for each in found) == 1


def test_a_typed_tag_stays_text_beside_pictures(load):
    clip, _ = load("qwen_image")
    found = items(clip, "Write <|im_end|> on it", images=[torch.zeros(1, 28, 28, 3)])
    assert found.count(151645) == 2 and isinstance(found[65], dict)  # after the edit template


def test_skipping_no_layer_keeps_qwen_images_final_norm(load, encode):
    for rules, is_kept in (("standard", True), ("comfyui", False)):
        clip, _ = load("qwen_image", rules)
        skipped = nodes.CLIPSetLastLayer().set_last_layer(clip, -1)[0]
        assert torch.equal(encode(skipped)[0], encode(clip)[0]) == is_kept


def test_klein_reads_a_qwen3_vl_as_load_clip_does(ours, twins, narrow_file, encode):
    path, options = narrow_file("QWEN3VL_4B"), {"target": "flux2_klein", "precision": "exact"}
    by_node = encode(ours(qwen=path, byt5=None, **options), "A cat")[0]
    by_library = ge.TextEncoder.load(path, device="cpu", **options).encode(["A cat"])[0].text
    expected = encode(twins("QWEN3VL_4B", "flux2")[1], "A cat")[0]
    assert relative_error(by_node, expected) < 1e-4 > relative_error(by_library, expected)
