"""Stock nodes on our CLIP, against core's result wherever core is right."""

import comfy.model_management as management
import comfy.quant_ops
import comfy.utils
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_model_merging import CLIPMergeSimple, CLIPSave
from comfy_extras.nodes_qwen import TextEncodeQwenImageEdit, TextEncodeQwenImageEditPlus

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.quantised_standins import quantised_state
from glyph_encoder.text_encoders.weights.stored import marker_tensor

PROMPTS = [
    'A shop sign that says "OPEN"',
    "",
    "一张海报，标题是“夜市”，下方写着“周五见”",
    "a fox " * 150,
]
QWEN_IMAGE = {"target": "qwen_image", "byt5": None}


def assert_close(found, expected, tolerance=1e-4):
    for one, other in zip(found, expected, strict=True):
        assert (one is None and other is None) or relative_error(one, other) < tolerance


@pytest.mark.parametrize(
    ("target", "rules", "kind"),
    [
        ("hunyuan_image", "standard", "HUNYUAN_IMAGE"),
        ("hunyuan_video_15", "comfyui", "HUNYUAN_VIDEO_15"),
        ("qwen_image", "standard", "QWEN_IMAGE"),
    ],
)
def test_exact_equals_core(ours, core, encode, byt5_file, target, rules, kind):
    byt5 = None if target == "qwen_image" else byt5_file
    clips = ours(target=target, rules=rules, byt5=byt5), core(byt5=byt5, kind=kind)
    for prompt in PROMPTS:
        assert_close(*(encode(clip, prompt) for clip in clips))


def test_the_fp8_file_equals_core(ours, core, encode):
    expected, _ = encode(core("fp8_scaled"))
    for precision in ("exact", "balanced", "fast"):
        found, _ = encode(ours("fp8_scaled", precision=precision))
        assert relative_error(found, expected) < 0.03


def test_tokens_keep_cores_shape_and_each_side_reads_the_others(ours, core):
    clip, stock = ours(), core()
    for prompt in PROMPTS:
        assert clip.tokenize(prompt) == stock.tokenize(prompt)
    tokens = stock.tokenize(PROMPTS[0])
    assert relative_error(clip.encode_from_tokens(tokens), stock.encode_from_tokens(tokens)) < 1e-4


@pytest.mark.parametrize("layer", [-1, -2, -4])
def test_clip_skip_moves_qwen_alone(ours, core, encode, layer):
    clip = ours(cache=True)
    plain = encode(clip)
    text, glyphs = encode(nodes.CLIPSetLastLayer().set_last_layer(clip, layer)[0])
    expected, _ = encode(nodes.CLIPSetLastLayer().set_last_layer(core(), layer)[0])
    assert relative_error(text, expected) < 1e-4 < relative_error(text, plain[0])
    assert torch.equal(glyphs, plain[1])
    assert torch.equal(encode(clip)[0], plain[0])


def picture(height, width):
    return torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(height))


def edit(clip, *images):
    if len(images) == 1:
        return TextEncodeQwenImageEdit.execute(clip, "make it snow", None, *images).result[0][0][0]
    return TextEncodeQwenImageEditPlus.execute(clip, "swap them", None, *images).result[0][0][0]


@pytest.mark.parametrize("images", [[(60, 90)], [(64, 96), (120, 50)], [None]], ids=str)
def test_the_edit_nodes_equal_core(ours, core, images):
    images = [size and picture(*size) for size in images]
    expected = edit(core(byt5=None, kind="QWEN_IMAGE"), *images)
    assert relative_error(edit(ours(**QWEN_IMAGE), *images), expected) < 1e-4


def test_the_cache_tells_images_apart(ours, reports):
    clip, first, second = ours(cache=True, **QWEN_IMAGE), picture(64, 64), picture(65, 65)
    results = [edit(clip, image, None) for image in (first, second, first.clone())]
    assert [each.status.cached for each in reports] == [False, False, True]
    assert not torch.equal(results[0], results[1])


def test_a_gguf_gets_its_tower_from_a_projector_when_an_image_arrives(
    ours, encode, qwen_size, text_encoders_dir
):
    clip, images = ours("F32", **QWEN_IMAGE), (picture(64, 96), None)
    encode(clip)
    with pytest.raises(ge.GlyphEncoderError, match="no vision tower"):
        edit(clip, *images)
    path = text_encoders_dir / "any name.gguf"
    standins.write_projector(path, qwen_size.vision, qwen_size.width, "F32")
    assert relative_error(edit(clip, *images), edit(ours(**QWEN_IMAGE), *images)) < 1e-4


@pytest.fixture
def save(base_dir, text_encoders_dir):
    def save(clip, name):
        CLIPSave().save(clip, name)
        [path] = (base_dir / "output").glob(f"{name}_0*")
        return path.rename(text_encoders_dir / path.name)

    return save


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
def test_clip_save_round_trips(ours, encode, save, storage):
    clip = ours(storage)
    reloaded = ours(qwen=save(clip, f"saved{storage}"), byt5=None)
    assert all(map(torch.equal, encode(reloaded), encode(clip)))


def test_clip_save_keeps_every_tensor_of_the_source(ours, save, qwen_in, byt5_file):
    saved = safetensors.torch.load_file(save(ours("bf16"), "whole"))
    for prefix, source in (("qwen25_7b", qwen_in("bf16")), ("byt5_small", byt5_file)):
        for key, tensor in safetensors.torch.load_file(source).items():
            assert torch.equal(saved.pop(f"{prefix}.transformer.{key}"), tensor)
    assert not saved


def test_clip_save_merges_a_lora(ours, encode, save, write_lora, with_lora):
    name = write_lora({"text_encoders.transformer.model.layers.0.mlp.up_proj": (256, 512)})
    patched = with_lora(ours(), name)
    assert_close(encode(ours(qwen=save(patched, "merged"), byt5=None)), encode(patched))


def test_merging_two_clips(ours, core, encode, qwen_size, text_encoders_dir):
    other = standins.write_qwen(text_encoders_dir / "other.safetensors", qwen_size, "fp32", seed=1)
    merged = [CLIPMergeSimple().merge(load(), load(qwen=other), 0.3)[0] for load in (ours, core)]
    assert_close(*map(encode, merged))


def test_a_format_that_only_the_host_expands(ours, core, encode, text_encoders_dir, qwen_size):
    format_name = "mxfp8"
    if format_name not in comfy.quant_ops.QUANT_ALGOS:
        pytest.skip(f"This ComfyUI has no {format_name}.")
    layout = comfy.quant_ops.QUANT_ALGOS[format_name]["comfy_tensor_layout"]
    state = {key: value.bfloat16() for key, value in standins.qwen_state(qwen_size).items()}
    for key in [key for key in state if key.startswith("model.") and "proj.weight" in key]:
        state |= comfy.quant_ops.QuantizedTensor.from_float(state[key], layout).state_dict(key)
        state[key.replace("weight", "comfy_quant")] = marker_tensor({"format": format_name})
    path = text_encoders_dir / f"{format_name}.safetensors"
    safetensors.torch.save_file(state, path)

    expected, _ = encode(core(qwen=path))
    for precision in ("exact", "fast"):
        assert relative_error(encode(ours(qwen=path, precision=precision))[0], expected) < 0.02
    with pytest.raises(ge.GlyphEncoderError, match=format_name):
        ge.TextEncoder.load(path)


def test_quantised_layers_are_read_and_saved_as_core_reads_them(
    ours, core, encode, save, text_encoders_dir, qwen_in
):
    storages = ["int8_convrot", "nvfp4_awq", "fp8_by_row", "int8_tensorwise"]
    if "int8_tensorwise" not in comfy.quant_ops.QUANT_ALGOS:  # nor does it know of smoothing
        storages = ["nvfp4", "fp8_by_row"]
    state, path = {}, text_encoders_dir / "quantised.safetensors"
    plain = safetensors.torch.load_file(qwen_in("bf16"))
    del plain["lm_head.weight"]
    for key, values in plain.items():
        block = int(key.split(".")[2]) if ".layers." in key else 0
        state |= quantised_state({key: values}, storages[block % len(storages)])
    safetensors.torch.save_file(state, path)
    clip = ours(qwen=path, byt5=None)
    saved, found = save(clip, "quantised"), encode(clip, "a cat")[0]
    assert len({each.storage for each in clip.encoder.stored.values()}) > len(storages)
    assert torch.equal(encode(ours(qwen=saved, byt5=None), "a cat")[0], found)

    # Core's loader does not take the prefix that CLIPSave leaves on keys, even on its own files.
    layers = safetensors.torch.load_file(saved)
    bare = {key.removeprefix("qwen25_7b.transformer."): each for key, each in layers.items()}
    safetensors.torch.save_file(bare, path := path.with_stem("bare"))
    assert relative_error(found, encode(core(qwen=path), "a cat")[0]) < 0.02


@pytest.mark.parametrize("target", ["hunyuan_image", "qwen_image"])
def test_a_state_dict_is_never_written_into_the_mapped_file(ours, target):
    model = ours(target=target).cond_stage_model
    with pytest.raises(ge.GlyphEncoderError, match="cannot be overwritten"):
        model.load_state_dict(model.state_dict(), strict=False)


def test_free_memory_then_encode_again(ours, encode):
    clip = ours()
    before = encode(clip)
    assert clip.patcher in management.loaded_models()
    management.unload_all_models()
    assert clip.patcher not in management.loaded_models()
    assert all(map(torch.equal, encode(clip.clone()), before))
