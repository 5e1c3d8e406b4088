"""The loaders beside `transformers` and Load CLIP, through each runner."""

import pytest
import torch
import transformers
from comfy.text_encoders import qwen35

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import comfy_standins, standins
from glyph_encoder.devtools.comfy_standins import configured, told
from glyph_encoder.devtools.oracles import (
    hidden_states,
    reference_byt5,
    reference_qwen,
    relative_error,
)
from glyph_encoder.nodes.twin_loaders import GlyphLoadCLIP
from glyph_encoder.text_encoders.cpu import compiled, hardware
from glyph_encoder.text_encoders.families import QWEN3_4B

PROMPT = 'A poster headed “夜市” that says "Doors open (7:30)"'
PLACEHOLDER = 151655


def values_in(clip, engine=0):
    weights = clip.encoder.engines[engine].weights
    return {key: each.dequantize() for key, each in (weights.tensors | weights.unbuilt).items()}


def reference_edit(state, size, ids, picture):
    """Its own patches, tower, positions and text model."""
    text, tower = reference_qwen(state, size).config.to_dict(), size.vision
    vision = {"depth": tower.blocks, "hidden_size": tower.width, "out_hidden_size": size.width}
    vision["intermediate_size"] = tower.feed_forward
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    with torch.device("meta"):
        model = transformers.Qwen2_5_VLModel(config)
    model.visual = type(model.visual)(config.vision_config)
    own = {key.removeprefix("visual."): state[key] for key in state if key.startswith("visual.")}
    model.visual.load_state_dict(own)
    model.language_model = reference_qwen(state, size)
    processor = transformers.Qwen2VLImageProcessor(do_rescale=False, do_resize=False)
    pixels = processor(images=picture[0].permute(2, 0, 1), return_tensors="pt")
    at, count = ids.index(PLACEHOLDER), len(pixels["pixel_values"]) // 4
    ids = torch.tensor([ids[:at] + [PLACEHOLDER] * count + ids[at + 1 :]])
    kinds = (ids == PLACEHOLDER).int()
    return model.eval()(ids, **pixels, mm_token_type_ids=kinds).last_hidden_state


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_lettering_z_image_and_edit(ours, encode, narrow_file, qwen_size, reports, device, request):
    if device == "gpu":
        request.getfixturevalue("card")

    clip, tokens = ours(device=device), ge.tokenize(PROMPT)
    text, glyphs = encode(clip, PROMPT)
    state = values_in(clip)
    expected = hidden_states(reference_qwen(state, qwen_size), tokens.qwen_ids, -3)
    assert relative_error(text, expected[:, 34:]) < 1e-4
    byt5 = reference_byt5(values_in(clip, 1), standins.SMALL_BYT5)
    assert relative_error(glyphs, hidden_states(byt5, tokens.byt5_ids)) < 1e-4

    clip = ours(qwen=narrow_file("QWEN3_4B"), byt5=None, target="z_image", device=device)
    qwen3 = reference_qwen(values_in(clip), standins.narrow(QWEN3_4B))
    expected = hidden_states(qwen3, ge.tokenize(PROMPT, "z_image").qwen_ids, -2)
    assert relative_error(encode(clip, PROMPT)[0], expected) < 1e-4

    clip, picture = ours(byt5=None, target="qwen_image", device=device), torch.rand(1, 84, 140, 3)
    for instruction in ("Make it snow", "Turn the sky red"):  # the second reuses the picture
        tokens = clip.tokenize(instruction, images=[picture])
        ids = [PLACEHOLDER if isinstance(id_, dict) else id_ for id_, *_ in tokens["qwen25_7b"][0]]
        expected = reference_edit(state, qwen_size, ids, picture)
        assert relative_error(clip.encode_from_tokens(tokens), expected[:, 64:]) < 1e-4

    assert [each.status.placement.mode for each in reports] == [device] * 4
    if device == "cpu" and hardware.vector_lanes():
        assert compiled.why_not() is None
        assert {each.status.kernels for each in reports} == {"compiled"}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_h3_with_a_picture_and_qwen35(twins, text_encoders_dir, reports, device, request):
    if device == "gpu":
        request.getfixturevalue("card")

    def assert_near(clips, **options):
        found, expected = (c.encode_from_tokens(c.tokenize(PROMPT, **options)) for c in clips)
        assert relative_error(found, expected) < 1e-4

    small = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "depth": 1}
    with (
        told("QWEN35_08B"),
        configured(qwen35.Qwen35Transformer, small),
        configured(qwen35.Qwen35VisionModel, small | {"num_heads": 2}),
    ):
        [model] = comfy_standins.transformers_of(
            comfy_standins.empty_model("stable_diffusion", 1, {})
        )
        name = comfy_standins.write(
            text_encoders_dir / "main_qwen35.safetensors", model, "bf16", {}
        ).name
        [ours] = GlyphLoadCLIP.execute(
            name, type="stable_diffusion", device=device, precision="exact"
        ).result
        assert_near((ours, nodes.CLIPLoader().load_clip(name, "stable_diffusion", "cpu")[0]))

    picture = {"type": "image", "data": torch.rand(1, 64, 96, 3)}
    assert_near(twins("QWEN3VL_32B", "minimax", device=device), minimax_ref_items=[picture])

    assert [each.status.placement.mode for each in reports] == [device] * 2
    if device == "cpu" and hardware.vector_lanes():
        assert {each.status.kernels for each in reports} == {"compiled"}
