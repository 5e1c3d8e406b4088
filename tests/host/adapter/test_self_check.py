"""Glyph Self-Check."""

import re

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools.fake_streams import Stream
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.text_encoders.gpu import matmul
from glyph_encoder.text_encoders.gpu.runner import GpuRunner


def check(clip):
    return GlyphSelfCheck.execute(clip).result[0]


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_it_reports_each_placement_and_nothing_private(ours, card, base_dir, tmp_path):
    report = check(ours("bf16", byt5=None, precision="balanced", cache=True))
    places = re.findall(r"^(\S.*): \w+ \(\w+\)$", report, re.M)
    assert places == ["cpu", "cpu", "gpu_streamed", "auto, as gpu", "gpu"]
    errors = [float(each) for each in re.findall("Error from exact: (.*)", report)]
    assert len(errors) == 4 and all(1e-4 < each < 0.01 for each in errors[1:])
    assert re.findall("Peak VRAM: (.*) GB", report)[-1] == "0.01"
    assert card.chip.name in report and report.startswith("Verdict: PASSED. Every placement")
    assert not any(private in report for private in (base_dir.name, "like_7b", "safetensors"))
    assert not list(tmp_path.rglob("*.safetensors")) and card.used == 0


def test_it_fails_on_a_result_that_is_wrong_in_spite_of_right_steps(ours, card, monkeypatch):
    linear = GpuRunner.linear
    monkeypatch.setattr(GpuRunner, "linear", lambda *given: linear(*given) * 1.1)
    assert "FAILED. gpu_streamed is further than 0.001" in check(ours("bf16", byt5=None))


@pytest.mark.gpu_fails
@pytest.mark.skipif(torch.cuda.is_available(), reason="it changes the card itself")
def test_it_fails_on_a_missing_wait_and_names_no_file(ours, card, monkeypatch):
    monkeypatch.setattr(Stream, "wait_stream", lambda *_: None)
    report = check(ours("bf16", byt5=None))
    assert report.startswith(
        'Verdict: FAILED. gpu_streamed failed: Plain torch does the step "copy'
    )
    assert "like_7b" not in report


@pytest.mark.gpu_fails
@pytest.mark.parametrize(
    "private",
    [r"C:\Users\Ann Secret\a.dll", "'/home/ann/my secret/x'", "~/secret", "secret.safetensors"],
)
def test_a_failure_gives_its_cause_without_a_path(ours, card, monkeypatch, private):
    def fail(*_):
        raise RuntimeError(f"no kernel image is available in {private}\nsecret advice")

    monkeypatch.setattr(matmul, "matmul", fail)
    report = check(ours("bf16", byt5=None))
    assert "no kernel image is available in [path]." in report.splitlines()[0]
    assert "secret" not in report.lower()


@pytest.mark.parametrize("size", [1_500_000, 6_000_000])
def test_a_small_card_is_no_failure(ours, card, size):
    card.size = size
    verdict = check(ours("bf16", byt5=None)).splitlines()[0]
    assert verdict.startswith("Verdict: PASSED") and re.search("too little.*gpu, which", verdict)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_what_it_left_out(ours):
    report = check(ours(precision="balanced"))
    assert "Glyph-ByT5" in report and "PASSED on the CPU. Nothing else was checked" in report


def test_it_needs_our_clip():
    with pytest.raises(ge.GlyphEncoderError, match=r"Load CLIP \(Glyph\)"):
        check(object())
