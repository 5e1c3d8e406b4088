"""What a loader gives in a stock loader's place. tests/host/page runs the setting in a server."""

import comfy.sd
import folder_paths
import pytest
from comfy_extras.nodes_lt_audio import LTXAVTextEncoderLoader

import nodes
from glyph_encoder.nodes import stock_loaders
from glyph_encoder.nodes.twin_loaders import NO_LETTERING_RULES
from glyph_encoder.text_encoders.engine.status import Status
from glyph_encoder.text_encoders.placement import Placement


@pytest.mark.parametrize("type_", ["hunyuan_image", "qwen_image"])
def test_the_tokens_are_comfyuis_and_hunyuans_status_says_so(monkeypatch, twins, reports, type_):
    monkeypatch.setattr(stock_loaders, "running_as", lambda: "CLIPLoader")
    ours, stock = twins("QWEN25_7B", type_)
    prompt = "A sign with no ‘CLOSED’ on it, (bright:1.2)"
    assert ours.tokenize(prompt) == stock.tokenize(prompt)
    ours.encode_from_tokens_scheduled(ours.tokenize("A sign"))
    assert (NO_LETTERING_RULES in reports[-1].status_lines()) == (type_ == "hunyuan_image")


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("DualCLIPLoader", {"clip_name1": "a", "clip_name2": "b", "type": "ltxv"}),
        ("LTXAVTextEncoderLoader", {"text_encoder": "a", "ckpt_name": "b", "device": "cpu"}),
    ],
)
def test_a_stock_loader_of_either_kind_can_run_in_our_place(monkeypatch, kind, inputs):
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "LTXAVTextEncoderLoader", LTXAVTextEncoderLoader)
    monkeypatch.setattr(folder_paths, "get_full_path_or_raise", lambda _, name: name)
    monkeypatch.setattr(comfy.sd, "load_clip", lambda ckpt_paths, **_: ckpt_paths)
    assert stock_loaders.load_with(kind, {**inputs, "cache": True}) == ["a", "b"]


def test_byt5_alone_does_not_make_the_precision_exact():
    byt5 = Status(1, Placement("cpu", "as requested"), "exact (fp32)", is_exact=True)
    assert "Precision: exact (fp32)" in byt5.lines()
    both = Status.of_all([Status(hits=("Qwen",)), byt5])
    assert "Precision: fp32 for the part that was computed" in both.lines()
