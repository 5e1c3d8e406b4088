"""The targets beyond Hunyuan and Qwen-Image, through stock nodes, against the built-in encoder."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from comfy_extras.nodes_model_merging import CLIPSave
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import tiny_diffusion
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.forward import vision
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.text_encoders.prompt import TARGETS

CASES = Path(__file__).parents[2] / "prompt" / "cases" / "vendor_tokens.jsonl"
PROMPT = "A shop sign that says \"OPEN\", and it's 'raining' on “夜市”"
WIDTH = 64


@pytest.fixture
def glyph(ours, narrow_file):
    def glyph(target, byt5=None, **options):
        return ours(qwen=narrow_file(kind_of(target)), byt5=byt5, target=target, **options)

    return glyph


@pytest.fixture
def built_in(narrow_file, narrow_host, monkeypatch):
    def built_in(target):
        kind, type = kind_of(target), TARGETS[target].loader_types[0]
        narrow_host(kind)
        return nodes.CLIPLoader().load_clip(narrow_file(kind).name, type, "cpu")[0]

    return built_in


def kind_of(target):
    return TARGETS[target].family.comfy_name.upper()


def conditioning(clip, prompt=PROMPT, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(prompt, **options))


def picture(height, width, frames=1):
    return torch.rand(frames, height, width, 3, generator=torch.Generator().manual_seed(height))


@pytest.mark.parametrize(
    "target", ["z_image", "flux2_klein", "longcat_image", "krea2", "minimax_h3"]
)
def test_tokens_names_and_conditioning_equal_the_built_in_encoders(
    glyph, built_in, assert_same, target
):
    stock, clip = built_in(target), glyph(target)
    key = stock.tokenizer.clip_name

    def pairs(of, prompt):  # ComfyUI's padding for LongCat has a third item
        return {name: [pair[:2] for pair in rows] for name, [rows] in of.tokenize(prompt).items()}

    for prompt in (PROMPT, ""):
        assert pairs(clip, prompt) == pairs(stock, prompt)
        assert_same(conditioning(clip, prompt), conditioning(stock, prompt))
    names, stock_names = ({*dict(c.cond_stage_model.named_parameters())} for c in (clip, stock))
    assert names == stock_names and type(clip.tokenizer) is type(stock.tokenizer)
    assert clip.tokenizer.clip_name == key

    for prompt in {json.loads(line)["prompt"] for line in CASES.read_bytes().splitlines()}:
        is_garbled = target == "longcat_image" and "cat's bowl and a dog's" in prompt
        varies = target == "minimax_h3" and "\\(" in prompt  # it is unescaped from ComfyUI 0.33 on
        if (
            "embedding:" not in prompt and not is_garbled and not varies
        ):  # see tests/prompt/cases/README.md
            expected = [id_ for id_, _ in pairs(stock, prompt)[key]]
            assert ge.tokenize(prompt, target, "comfyui").qwen_ids == expected, prompt


@pytest.mark.parametrize(
    ("target", "node", "sizes"),
    [
        ("krea2", TextEncodeQwenImageEditPlus, [(64, 96), (120, 50)]),
        ("krea2", TextEncodeQwenImageEdit, [(60, 90)]),
        ("longcat_image", TextEncodeQwenImageEdit, [(60, 90)]),
    ],
)
def test_the_edit_nodes_equal_the_built_in_encoder(
    glyph, built_in, assert_same, monkeypatch, target, node, sizes
):
    # The nodes would scale each picture to hundreds of tokens.
    monkeypatch.setattr("comfy.utils.common_upscale", lambda samples, *_: samples)
    images = [picture(*size) for size in sizes]
    clips = glyph(target), built_in(target)
    assert_same(*(node.execute(clip, PROMPT, None, *images).result[0] for clip in clips))


def test_h3s_pictures_videos_and_sounds_equal_the_built_in_encoder(glyph, built_in, assert_same):
    from comfy_extras.nodes_minimax_h3 import MiniMaxH3ImageToVideo

    class Vae:
        encode = staticmethod(lambda pixels: pixels[:, :1, :1])

    clips = glyph("minimax_h3"), built_in("minimax_h3")
    frames = {"first_frame": picture(64, 96), "last_frame": picture(32, 32)}
    assert_same(
        *(MiniMaxH3ImageToVideo.execute(c, Vae, PROMPT, 96, 64, 5, **frames)[0] for c in clips)
    )
    items = [
        {"type": "image", "data": picture(64, 96)},
        {"type": "audio"},
        {"type": "video", "data": picture(70, 64, frames=3), "timestamps": [0.0, 0.5, 1.0]},
        {"type": "video", "data": picture(32, 64, frames=2)},
        {"type": "audio"},
    ]
    for prompt in (PROMPT, ""):
        assert_same(*(conditioning(clip, prompt, minimax_ref_items=items) for clip in clips))


def test_a_model_that_this_comfyui_lacks_gets_text_and_says_what_pictures_need(glyph, monkeypatch):
    monkeypatch.setitem(
        TARGETS, "krea2", dataclasses.replace(TARGETS["krea2"], comfy_module="none")
    )
    clip = glyph("krea2")
    assert conditioning(clip)[0][0].shape[2] == 12 * WIDTH
    with pytest.raises(ge.GlyphEncoderError, match="Update ComfyUI"):
        conditioning(clip, images=[picture(64, 64)])


def test_a_target_that_reads_no_pictures_runs_no_tower_and_says_so(
    glyph, assert_same, monkeypatch, caplog
):
    monkeypatch.delattr(vision.TowerEngine, "run")
    clip = glyph("flux3_klein")
    assert_same(conditioning(clip, images=[picture(64, 64)]), conditioning(clip))
    assert "reads no images" in caplog.text and "qwen_image_21" in caplog.text


@pytest.mark.parametrize(
    ("target", "taps", "channels"), [("z_image", 1, 16), ("flux2_klein", 3, 128)]
)
def test_a_latent_is_sampled_as_with_the_built_in_encoder(glyph, built_in, target, taps, channels):
    model = getattr(tiny_diffusion, target)(taps * WIDTH)
    latent = {"samples": torch.zeros(1, channels, 8, 8)}

    def sample(clip, prompt):
        positive = conditioning(clip, prompt)
        settings = 0, 2, 1.0, "euler", "simple", positive, positive, latent
        return nodes.KSampler().sample(model, *settings)[0]["samples"]

    clip = glyph(target)
    found, expected, other = (
        sample(clip, PROMPT),
        sample(built_in(target), PROMPT),
        sample(clip, ""),
    )
    assert relative_error(found, expected) < 1e-4 < relative_error(found, other)


@pytest.mark.parametrize("target", ["z_image", "minimax_h3"])
def test_clip_save_round_trips(glyph, ours, base_dir, text_encoders_dir, target):
    clip = glyph(target)
    CLIPSave().save(clip, target)
    [path] = (base_dir / "output").glob(f"{target}_0*")
    reloaded = ours(qwen=path.rename(text_encoders_dir / path.name), byt5=None, target=target)
    options = {"images": [picture(64, 64)]}
    assert torch.equal(*(conditioning(each, **options)[0][0] for each in (clip, reloaded)))


def test_a_kept_picture_on_a_simulated_card(glyph, card, assert_same, reports):
    clip, options = glyph("krea2", device="gpu_streamed"), {"images": [picture(64, 96)]}
    conditioning(clip, "Another instruction", **options)
    assert_same(conditioning(clip, **options), conditioning(glyph("krea2"), **options))
    assert reports[1].status.placement.mode == "gpu_streamed"


def test_the_self_check_serves_other_targets(glyph):
    assert "Verdict: PASSED" in GlyphSelfCheck.execute(glyph("flux3_klein")).result[0]


@pytest.mark.parametrize(
    "key",
    [
        "lora_te_model_language_model_layers_0_mlp_up_proj",
        "text_encoders.qwen25_7b.transformer.model.language_model.layers.0.mlp.up_proj",
        "text_encoders.transformer.model.language_model.layers.0.mlp.up_proj",
        "lora_te_layers_0_mlp_up_proj",
        "lora_te_model_layers_0_mlp_up_proj",
    ],
)
def test_trainers_lora_keys_reach_qwen_beside_an_idle_byt5(
    ours, encode, write_lora, with_lora, key
):
    clip, plain = ours(target="qwen_image"), "text_encoders.transformer.model.layers.0.mlp.up_proj"
    own, other = write_lora({plain: (256, 512)}), write_lora({key: (256, 512)})
    found = encode(with_lora(clip, other))[0]
    assert torch.equal(found, encode(with_lora(clip, own))[0])
    assert relative_error(found, encode(clip)[0]) > 0.01
    both = encode(with_lora(with_lora(clip, own), other))[0]
    assert relative_error(both, encode(with_lora(clip, own, 2.0))[0]) < 1e-5


def test_a_hook_on_qwen_works_as_on_the_built_in_encoder(ours, core, encode):
    """This is how Prompt Control's TE_WEIGHT finds and wraps the encoder."""

    def halved(clip):
        plain = clip.tokenizer.qwen25_7b.tokenize_with_weights("+")
        inner = clip.patcher.get_model_object("qwen25_7b.encode_token_weights")

        def hook(sections):
            rows, *others = inner(sections)
            assert rows.shape[1] == len(sections[0]) and plain == [[(10, 1.0)]]
            return rows / 2, *others

        clip = clip.clone()
        clip.patcher.add_object_patch("qwen25_7b.encode_token_weights", hook)
        return encode(clip)

    clip = ours(cache=True)
    for found, expected in zip(halved(clip), halved(core()), strict=True):
        assert relative_error(found, expected) < 1e-4
    assert relative_error(encode(clip)[0], halved(clip)[0] * 2) < 1e-4
