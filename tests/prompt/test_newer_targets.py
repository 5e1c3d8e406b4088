"""Padding, cuts and spelling. tests/host compares the same targets with ComfyUI's tokenizers."""

import hashlib
import json
from pathlib import Path

import pytest

from glyph_encoder import tokenize
from glyph_encoder.text_encoders.prompt import decode, report

RECORDED = (Path(__file__).parent / "cases" / "diffusers_tokens.jsonl").read_bytes().splitlines()
DIGESTS = {row.pop("id"): row for row in map(json.loads, RECORDED)}


@pytest.mark.parametrize("target", next(iter(DIGESTS.values())))
def test_vendor_gives_the_ids_of_diffusers(vendor_cases, target):
    for case in (case for case in vendor_cases if target in DIGESTS[case["id"]]):
        ids = tokenize(case["prompt"], target, "vendor").qwen_ids
        found = hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:8]
        assert found == DIGESTS[case["id"]][target], case["id"]


@pytest.mark.parametrize("target", ["z_image", "flux2_klein", "krea2", "longcat_image"])
def test_standard_cuts_nothing_and_says_where_the_maker_would(target):
    tokens = tokenize("fox " * 600 + "end", target)
    assert "fox end" in decode(tokens.qwen_ids)
    assert tokens.ending.padding == 0
    [notice] = tokens.notices
    assert f"has {tokens.qwen_count} Qwen tokens" in notice and "stop at 512" in notice


def test_the_report_does_not_count_padding():
    assert "Qwen tokens: 14 (maker's limit 512)" in report(tokenize("A cat", "flux2_klein"))
    assert "Qwen tokens: 2, after 0" in report(tokenize("A cat", "minimax_h3"))


def test_longcat_spells_quotes_but_not_what_lies_between_apostrophes():
    tokens = tokenize("It's a sign, isn't it: 'Go' “夜市”", "longcat_image")
    pieces = [decode([id_]) for id_ in tokens.qwen_ids[36 : 36 + tokens.qwen_count]]
    assert "|".join(pieces) == "It|'s| a| sign|,| isn|'t| it|:| |'|G|o|'| |“|夜|市|”"


@pytest.mark.parametrize("target", ["hunyuan_image", "hunyuan_video_15", "z_image", "flux3_klein"])
def test_pictures_for_a_target_that_reads_none_name_the_edit_targets(target):
    [notice] = tokenize("Make it red", target, image_count=1).notices
    assert f"target {target} " in notice
    assert notice.endswith("qwen_image, qwen_image_21, krea2, longcat_image, minimax_h3.")


@pytest.mark.parametrize("rules", ["standard", "vendor", "comfyui"])
def test_h3s_markup_is_seven_tokens_and_plain_text_to_other_targets(rules):
    text = "<d></d><|cutoff|><|lyrics_start|><|lyrics_end|><|caption_start|><|caption_end|>"
    ids = tokenize(text, "minimax_h3", rules).qwen_ids
    assert ids == list(range(151669, 151676)) and decode(ids) == text
    assert not set(ids) & set(tokenize(text, "krea2", rules).qwen_ids)
