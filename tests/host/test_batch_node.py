"""Glyph Text Encode (Batch) with the CLIP of a stock loader."""

import comfy.sd
import pytest
import torch
from safetensors.torch import load_file

import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.nodes.encode import GlyphTextEncodeBatch

PROMPTS = ['A sign "ONE"', "A cat"]


@pytest.fixture(scope="module")
def stock_clip(tmp_path_factory):
    size = standins.QwenSize(512, 1, 4, 4, 256)  # ComfyUI knows this Qwen by its four key heads
    path = standins.write_qwen(tmp_path_factory.mktemp("stock") / "qwen.safetensors", size)
    config = {
        "hidden_size": size.width,
        "num_hidden_layers": size.blocks,
        "num_attention_heads": size.heads,
        "intermediate_size": size.feed_forward,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer", torch.nn.Identity)
        return comfy.sd.load_text_encoder_state_dicts(
            [load_file(path)],
            clip_type=comfy.sd.CLIPType.QWEN_IMAGE,
            model_options={"qwen25_7b_model_config": config},
        )


def test_each_prompt_is_encoded_as_by_the_stock_node(stock_clip):
    found, prompts, report = GlyphTextEncodeBatch.execute([stock_clip], ["\n".join(PROMPTS)]).result
    assert (prompts, "not used" in report) == (PROMPTS, False)
    for [[text, extras]], prompt in zip(found, PROMPTS, strict=True):
        [[[wanted, wanted_extras]]] = nodes.CLIPTextEncode().encode(stock_clip, prompt)
        assert torch.equal(text, wanted)
        assert extras.keys() == wanted_extras.keys()


def test_lettering_that_it_cannot_take_is_reported(stock_clip):
    report = GlyphTextEncodeBatch.execute([stock_clip], PROMPTS, lettering=["", "TWO"])[2]
    assert ["not used" in each for each in report.split("\n\n")] == [False, True]
