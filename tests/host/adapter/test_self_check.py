"""Glyph Self-Check."""

import re

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools.fake_streams import Stream
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.text_encoders.backends import gpu


def check(clip):
    return GlyphSelfCheck.execute(clip).result[0]


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_it_reports_each_placement_and_nothing_private(ours, card, base_dir, tmp_path):
    report = check(ours("bf16", byt5=None, precision="balanced", cache=True))
    places = re.findall(r"^(\S.*): \w+ \(\w+ products\)$", report, re.M)
    assert places == ["cpu", "cpu", "gpu_streamed", "auto, as gpu", "gpu"]
    errors = [float(each) for each in re.findall("Error from exact: (.*)", report)]
    assert len(errors) == 4 and all(1e-4 < each < 0.01 for each in errors[1:])
    assert re.findall("Peak VRAM: (.*) GB", report)[-1] == "0.01"
    assert "fake" in report and "Verdict: PASSED. Every" in report
    assert not any(private in report for private in (base_dir.name, "like_7b", "safetensors"))
    assert not list(tmp_path.rglob("*.safetensors")) and card.used == 0


def test_it_fails_on_wrong_products(ours, card, monkeypatch):
    product = gpu._product
    monkeypatch.setattr(gpu, "_product", lambda *pair: product(*pair) * 1.1)
    assert "FAILED. gpu_streamed is further than 0.001" in check(ours("bf16", byt5=None))


def test_it_fails_on_a_missing_wait_without_quoting_the_error(ours, card, monkeypatch):
    monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
    report = check(ours("bf16", byt5=None))
    assert "FAILED. gpu_streamed stopped with an error, which is in ComfyUI's log. Please" in report
    assert "like_7b" not in report


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_what_it_left_out(ours):
    report = check(ours(precision="balanced"))
    assert "Glyph-ByT5" in report and "PASSED on the CPU. Nothing else was checked" in report


def test_it_needs_our_clip():
    with pytest.raises(ge.GlyphEncoderError, match="Glyph CLIP Loader"):
        check(object())
