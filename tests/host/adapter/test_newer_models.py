"""The targets beyond Hunyuan and Qwen-Image, through stock nodes, against the built-in encoder."""

import functools
import json
from pathlib import Path

import comfy.lora
import comfy.sd
import pytest
import torch
import transformers
from comfy.text_encoders import llama
from comfy_extras.nodes_model_merging import CLIPSave
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus
from comfy_extras.nodes_textgen import TextGenerate

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import standins, tiny_diffusion
from glyph_encoder.devtools.oracles import reference_qwen3_vl, relative_error
from glyph_encoder.nodes.adapter import vision
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.prompt import IMAGE_TOKEN, TARGETS

HAS_QWEN3_VL = hasattr(comfy.sd.TEModel, "QWEN3VL_4B")
needs_qwen3_vl = pytest.mark.skipif(not HAS_QWEN3_VL, reason="This ComfyUI has no Qwen3-VL.")
KREA2, H3 = (pytest.param(name, marks=needs_qwen3_vl) for name in ("krea2", "minimax_h3"))
CASES = Path(__file__).parents[2] / "prompt" / "cases" / "vendor_tokens.jsonl"
PROMPT = "A shop sign that says \"OPEN\", and it's 'raining' on “夜市”"
WIDTH = 64
QWEN3_4B = llama.Qwen3_4BConfig


@pytest.fixture(scope="module")
def file_of(text_encoders_dir, qwen_in):
    @functools.cache
    def file_of(family):
        if family == families.QWEN25_VL:
            return qwen_in("fp32")
        path = text_encoders_dir / f"narrow_{family.name}.safetensors"
        return standins.write_qwen(path, standins.narrow(family), "fp32")

    return file_of


@pytest.fixture
def glyph(ours, file_of):
    return lambda target, byt5=None, **options: ours(
        qwen=file_of(TARGETS[target].family), byt5=byt5, target=target, **options
    )


@pytest.fixture
def told_the_sizes(monkeypatch):
    """ComfyUI tells Qwen3 files apart by their published widths, and builds them at those."""

    def tell(family):
        size = standins.narrow(family)
        small = {"hidden_size": WIDTH, "intermediate_size": size.feed_forward}
        small |= {"num_attention_heads": size.heads, "num_key_value_heads": size.kv_heads}
        kind = comfy.sd.TEModel[family.name.upper()]
        monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: kind)
        if family.tower is None:
            monkeypatch.setattr(llama, "Qwen3_4BConfig", functools.partial(QWEN3_4B, **small))
            return
        module = comfy.text_encoders.qwen3vl
        configuration = functools.partial(module.QWEN3VL_CONFIGS[family.name], **small)
        tower = {"hidden_size": size.vision.width, "intermediate_size": size.vision.feed_forward}
        monkeypatch.setitem(module.QWEN3VL_CONFIGS, family.name, configuration)
        tower = module.QWEN3VL_VISION[family.name] | tower
        monkeypatch.setitem(module.QWEN3VL_VISION, family.name, tower)

    return tell


@pytest.fixture(scope="module")
def loaded():
    return {}


@pytest.fixture
def built_in(core, file_of, told_the_sizes, loaded):
    def built_in(target):
        family = TARGETS[target].family
        if family != families.QWEN25_VL:
            told_the_sizes(family)
        if target not in loaded:
            kind = TARGETS[target].loader_types[0].upper()
            loaded[target] = core(qwen=file_of(family), byt5=None, kind=kind)
        return loaded[target]

    return built_in


def assert_same(found, expected):
    [[found, found_extras]], [[expected, expected_extras]] = found, expected
    assert relative_error(found, expected) < 1e-4
    assert relative_error(found[:, -1], expected[:, -1]) < 1e-4
    torch.testing.assert_close(found_extras, expected_extras)


def conditioning(clip, prompt=PROMPT, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(prompt, **options))


def picture(height, width, frames=1):
    return torch.rand(frames, height, width, 3, generator=torch.Generator().manual_seed(height))


@pytest.mark.parametrize("target", ["z_image", "flux2_klein", "longcat_image", KREA2, H3])
def test_tokens_names_and_conditioning_equal_the_built_in_encoders(glyph, built_in, target):
    clip, stock = glyph(target), built_in(target)
    key = stock.tokenizer.clip_name

    def pairs(of, prompt):  # ComfyUI's padding for LongCat has a third item
        return {name: [pair[:2] for pair in rows] for name, [rows] in of.tokenize(prompt).items()}

    for prompt in (PROMPT, ""):
        assert pairs(clip, prompt) == pairs(stock, prompt)
        assert_same(conditioning(clip, prompt), conditioning(stock, prompt))
    names, stock_names = ({*dict(c.cond_stage_model.named_parameters())} for c in (clip, stock))
    assert names == {name for name in stock_names if ".transformer.model." in name}
    assert clip.tokenizer.clip_name == key

    for prompt in {json.loads(line)["prompt"] for line in CASES.read_bytes().splitlines()}:
        is_garbled = target == "longcat_image" and "cat's bowl and a dog's" in prompt
        if "embedding:" not in prompt and not is_garbled:  # see tests/prompt/cases/README.md
            expected = [id_ for id_, _ in pairs(stock, prompt)[key]]
            assert ge.tokenize(prompt, target, "comfyui").qwen_ids == expected, prompt


@needs_qwen3_vl
@pytest.mark.parametrize(
    ("target", "node", "sizes"),
    [
        ("krea2", TextEncodeQwenImageEditPlus, [(64, 96), (120, 50)]),
        ("krea2", TextEncodeQwenImageEdit, [(60, 90)]),
        ("longcat_image", TextEncodeQwenImageEdit, [(60, 90)]),
    ],
)
def test_the_edit_nodes_equal_the_built_in_encoder(
    glyph, built_in, monkeypatch, target, node, sizes
):
    # The nodes would scale each picture to hundreds of tokens.
    monkeypatch.setattr("comfy.utils.common_upscale", lambda samples, *_: samples)
    images = [picture(*size) for size in sizes]
    clips = glyph(target), built_in(target)
    assert_same(*(node.execute(clip, PROMPT, None, *images).result[0] for clip in clips))


@needs_qwen3_vl
def test_h3s_pictures_videos_and_sounds_equal_the_built_in_encoder(glyph, built_in):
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


@needs_qwen3_vl
def test_qwen_image_21s_pictures_equal_transformers(glyph):
    """No ComfyUI here has its node. These are the calls that the node makes."""
    clip, size = glyph("qwen_image_21"), standins.narrow(families.QWEN3VL_8B)
    images = [picture(64, 96), picture(128, 64)]
    processor = transformers.Qwen2VLImageProcessor(patch_size=16, image_mean=0.5, image_std=0.5)
    pixels = processor([i[0].permute(2, 0, 1) for i in images], do_rescale=False, do_resize=False)
    text = "<image1>{0} <image2>{0}Swap them".format("<|vision_start|><|image_pad|><|vision_end|>")
    ids, counts = [], iter([6, 8])
    for id_ in ge.tokenize(text, "qwen_image_21", "vendor").qwen_ids:
        ids += [id_] * (next(counts) if id_ == IMAGE_TOKEN else 1)
    ids = torch.tensor([ids])
    reference = reference_qwen3_vl(standins.qwen_state(size), size)
    reference.language_model.norm = torch.nn.Identity()
    is_picture = ids == IMAGE_TOKEN
    pixels = {name: torch.as_tensor(value) for name, value in pixels.items()}
    expected = reference(ids, mm_token_type_ids=is_picture.int(), **pixels).last_hidden_state

    options = {"images": images, "prevent_empty_text": True}
    kept = conditioning(clip, "Swap them", keep_vision=True, **options)
    assert_same(kept, [[expected[:, 14:], {"pooled_output": None}]])
    # "<|im_start|>user\n" is 3 tokens, a label 4, and each picture has a marker on each side.
    extras = {"pooled_output": None, "image_slots": [8, 14]}
    removed = conditioning(clip, "Swap them", keep_vision=False, **options)
    assert_same(removed, [[expected[~is_picture][None, 14:], extras]])


@pytest.mark.skipif(HAS_QWEN3_VL, reason="This ComfyUI has Qwen3-VL.")
def test_an_older_comfyui_encodes_qwen3_vl_text_and_says_what_pictures_need(glyph):
    clip = glyph("krea2")
    assert conditioning(clip)[0][0].shape[2] == 12 * WIDTH
    with pytest.raises(ge.GlyphEncoderError, match="Update ComfyUI"):
        conditioning(clip, images=[picture(64, 64)])


def test_a_target_that_reads_no_pictures_runs_no_tower_and_says_so(glyph, monkeypatch, caplog):
    monkeypatch.delattr(vision, "embed_image")
    clip = glyph("flux3_klein")
    assert_same(conditioning(clip, images=[picture(64, 64)]), conditioning(clip))
    assert "reads no pictures" in caplog.text and "qwen_image_21" in caplog.text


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
    options = {"images": [picture(64, 64)]} if HAS_QWEN3_VL else {}
    assert torch.equal(*(conditioning(each, **options)[0][0] for each in (clip, reloaded)))


@needs_qwen3_vl
def test_a_kept_picture_on_a_simulated_card(glyph, card):
    clip, options = glyph("krea2", device="gpu_streamed"), {"images": [picture(64, 96)]}
    conditioning(clip, "Another instruction", **options)
    with clip.cond_stage_model.recording() as seen:
        assert_same(conditioning(clip, **options), conditioning(glyph("krea2"), **options))
    assert seen[0].placement.mode == "gpu_streamed"


def test_the_self_check_serves_other_targets(glyph):
    assert "Verdict: PASSED" in GlyphSelfCheck.execute(glyph("flux3_klein")).result[0]


def write(clip, **options):
    return TextGenerate.execute(clip, "A cat", 3, {"sampling_mode": "off"}, **options)[0]


@needs_qwen3_vl
def test_generate_text_equals_the_built_in_encoders(glyph, built_in, write_lora, with_lora):
    clip, stock = glyph("krea2"), built_in("krea2")
    assert clip.cond_stage_model.writer is None
    for options in ({}, {"thinking": True, "image": picture(64, 64)}):
        assert write(clip, **options) == write(stock, **options)
    layers = {f"lora_te_layers_{n}_mlp_down_proj": (WIDTH, 64) for n in range(36)}
    name = write_lora(layers)
    patched = write(with_lora(clip, name, 20))
    assert write(with_lora(stock, name, 20)) == patched != write(clip) == write(stock)


def test_generate_text_says_what_it_cannot_do(ours, text_encoders_dir):
    with pytest.raises(ge.GlyphEncoderError, match=r"Qwen2\.5-VL-7B, whichever loader"):
        write(ours())
    gguf = standins.write_qwen(
        text_encoders_dir / "three.gguf",
        standins.QwenSize(64, 1, 2, 1, 64, vocabulary=64, family=families.QWEN3_4B),
        "F16",
    )
    with pytest.raises(ge.GlyphEncoderError, match=r"cannot load that from three\.gguf"):
        write(ours(qwen=gguf, byt5=None, target="z_image"))


@pytest.mark.parametrize(
    "key",
    [
        "lora_te_model_language_model_layers_0_mlp_up_proj",
        "text_encoders.qwen25_7b.transformer.model.language_model.layers.0.mlp.up_proj",
        "text_encoders.transformer.model.language_model.layers.0.mlp.up_proj",
        "lora_te_layers_0_mlp_up_proj",
    ],
)
def test_trainers_lora_keys_reach_qwen_beside_an_idle_byt5(
    ours, encode, write_lora, with_lora, key
):
    clip, plain = ours(target="qwen_image"), "text_encoders.transformer.model.layers.0.mlp.up_proj"
    own, other = write_lora({plain: (256, 512)}), write_lora({key: (256, 512)})
    if key.startswith("lora_te") and not key_is_mapped_by_core():
        pytest.skip("This ComfyUI maps no kohya keys for Qwen.")
    found = encode(with_lora(clip, other))[0]
    assert torch.equal(found, encode(with_lora(clip, own))[0])
    assert relative_error(found, encode(clip)[0]) > 0.01
    both = encode(with_lora(with_lora(clip, own), other))[0]
    assert relative_error(both, encode(with_lora(clip, own, 2.0))[0]) < 1e-5


def key_is_mapped_by_core():
    return "prefix_set" in comfy.lora.model_lora_keys_clip.__code__.co_varnames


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
