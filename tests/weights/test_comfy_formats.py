"""int8, nvfp4 and fp8 with row scales, against comfy-kitchen's own quantisers and dequantisers."""

import json
import re
from dataclasses import replace

import pytest
import torch
from comfy_kitchen.tensor import TensorCoreNVFP4Layout, TensorWiseINT8Layout
from safetensors.torch import load_file

from glyph_encoder import TextEncoder, tokenize
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.fake_gpu import FakeGpu
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.quantised_standins import (
    STORAGES,
    quantised_layer,
    quantised_state,
    write_quantised,
)
from glyph_encoder.text_encoders.cpu.tiled import TiledMatrix
from glyph_encoder.text_encoders.gpu import matmul
from glyph_encoder.text_encoders.weights import open_encoders, open_tower
from glyph_encoder.text_encoders.weights.contents import entries_of
from glyph_encoder.text_encoders.weights.quantisation import join_weights

LAYER = "model.layers.1.mlp.down_proj"  # 256 x 256
ROTATED = {"per_channel": True, "convrot": True}


def random(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator) * torch.rand(shape[0], 1, generator=generator)


def check(layer, expected):
    """Each way of reading the layer gives the values that are expected."""
    weight = join_weights("", entries_of({f"x.{k}": v for k, v in layer.items()}), {})["x.weight"]
    assert weight.obstacle() is None and weight.fits(expected.shape)
    stored, x = weight.load(tuple(expected.shape)), random(5, expected.shape[1])
    for rows in (slice(None), slice(120, 135), slice(256, 999), torch.tensor([299, 0, 161, 0])):
        assert relative_error(stored.dequantize(rows), expected[rows]) < 1e-6
    assert torch.equal(
        stored.dequantize(None, torch.bfloat16, False), stored.dequantize(scaled=False)
    )
    assert relative_error(TiledMatrix(stored, torch.float32).multiply(x), x @ expected.t()) < 1e-6
    as_on_a_gpu = matmul.matmul(matmul.prepare_input(x, stored, torch.float32), stored)
    assert relative_error(as_on_a_gpu, x @ expected.t()) < 1e-6
    copy = stored.with_parts(part.to("meta") for part in stored.parts)
    out = copy.prepare_input(x.to("meta")) @ copy.dequantize(scaled=False).t()
    assert copy.scale_output(out).is_meta and copy.dequantize().is_meta


@pytest.mark.parametrize(
    ("options", "marker"),
    [
        ({}, {}),
        ({"per_channel": True}, {"convrot": False}),
        (ROTATED, {"convrot": True}),
        (ROTATED | {"convrot_groupsize": 16}, {"convrot": True, "convrot_groupsize": 16}),
        (ROTATED | {"convrot_groupsize": 64}, {"params": {"convrot": 1, "convrot_groupsize": 64}}),
    ],
)
def test_int8(kit, options, marker):
    data, parameters = TensorWiseINT8Layout.quantize(random(304, 512), **options)
    layer = {"weight": data, "weight_scale": parameters.scale}
    expected = TensorWiseINT8Layout.dequantize(data, parameters)
    check(layer | {"comfy_quant": kit.marker(format="int8_tensorwise", **marker)}, expected)


@pytest.mark.parametrize("shape", [(304, 512), (300, 512), (301, 72)], ids=str)
@pytest.mark.parametrize("smoothed", [False, True], ids=["plain", "AWQ"])
def test_nvfp4(kit, shape, smoothed):
    data, parameters = TensorCoreNVFP4Layout.quantize(random(*shape))
    expected = TensorCoreNVFP4Layout.dequantize(data, parameters)[: shape[0], : shape[1]]
    layer = kit.prefixed("weight", TensorCoreNVFP4Layout.state_dict_tensors(data, parameters))
    if smoothed:
        layer["pre_quant_scale"] = random(1, shape[1])[0].exp().bfloat16()
        expected = expected * layer["pre_quant_scale"]
    check(layer | {"comfy_quant": kit.marker(format="nvfp4")}, expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("shape", [(304,), (304, 1)], ids=str)
def test_a_scale_for_each_row_needs_no_marker(dtype, shape):
    data, scale = random(304, 128).mul(20).to(dtype), random(304, 1).bfloat16()
    check({"weight": data, "weight_scale": scale.view(shape)}, data.float() * scale)


@pytest.mark.parametrize(
    ("storage", "change", "diagnosis"),
    [
        ("nvfp4", {"weight_scale": None}, f"missing ({LAYER}.weight_scale)"),
        ("nvfp4", {"weight_scale_2": None}, f"missing ({LAYER}.weight_scale_2)"),
        ("nvfp4", {"weight_scale": torch.ones(256, 16)}, "weight_scale of the shape [256, 16]"),
        ("nvfp4", {"weight_scale": torch.ones(128, 16).byte()}, "of the shape [128, 16]"),
        ("nvfp4", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale of the shape [128]"),
        ("nvfp4", {"pre_quant_scale": torch.ones(255)}, "is inconsistent"),
        ("nvfp4", {"comfy_quant": None}, "uint8, with no marker"),
        ("int8_convrot", {"weight": torch.ones(256, 256)}, "which int8_tensorwise cannot be"),
        ("int8_convrot", {"weight_scale": torch.ones(1, 256)}, "of the shape [1, 256]"),
        ("int8_convrot", {"weight_scale": 1 / torch.arange(256.0)}, "down_proj.weight is inf"),
        ("int8_convrot", {"weight_zero_point": torch.ones(256, 1)}, "weight_zero_point"),
        *(
            ("int8_convrot", {"comfy_quant": size}, "rotated in groups")
            for size in (0, 32, 1024, "x", [256])
        ),
    ],
)
def test_faults(kit, tmp_path, storage, change, diagnosis):
    if (size := change.get("comfy_quant")) is not None:
        marker = kit.marker(format="int8_tensorwise", convrot=True, convrot_groupsize=size)
        change = {"comfy_quant": marker}
    layer = quantised_layer(kit.qwen[f"{LAYER}.weight"], storage) | change
    layer = {suffix: tensor for suffix, tensor in layer.items() if tensor is not None}
    path = kit.save(tmp_path / "faulty", kit.qwen | kit.prefixed(f"{LAYER}.", layer))
    assert diagnosis in kit.refusal([path, kit.byt5_file], "qwen")


def test_markers_in_the_header_and_a_quantised_tower(kit, tmp_path):
    state, merger = quantised_state(kit.whole_qwen, "int8_convrot"), "visual.merger.mlp.2"
    layer = quantised_layer(kit.tower[f"{merger}.weight"], "nvfp4_awq")
    state |= kit.prefixed(f"{merger}.", layer)
    marked = [key for key in state if key.endswith(".comfy_quant")]
    layers = {key.rpartition(".")[0]: json.loads(bytes(state.pop(key).tolist())) for key in marked}
    header = {"_quantization_metadata": json.dumps({"layers": layers})}
    qwen, _ = open_encoders([kit.save(tmp_path / "qwen", state, header)])
    for weights, name, error in ((qwen, LAYER, 0.01), (open_tower(qwen), merger, 0.12)):
        key = f"{name}.weight"
        assert relative_error(weights.tensors[key].dequantize(), kit.whole_qwen[key]) < error


@pytest.mark.parametrize(
    ("storage", "error"),
    list(zip(STORAGES, (0.01, 0.02, 0.03, 0.11, 0.12, 0.2, 0.1, 0.05, 0.03), strict=True)),
)
def test_a_whole_file_encodes_as_its_values_do(kit, tmp_path, storage, error):
    size = standins.QwenSize(256, 3, 2, 1, 256, vocabulary=64)
    recipes = list(standins.qwen_recipes(size))
    path = write_quantised(tmp_path / "qwen.safetensors", recipes, storage, tables=True)
    scale = "weight_s_channel" if storage.endswith("a8_int8") else "weight_scale"
    assert load_file(path).keys() > {f"{LAYER}.{scale}", f"model.embed_tokens.{scale}"}
    values = {key: each.dequantize() for key, each in open_encoders([path])[0].tensors.items()}
    for recipe in recipes:
        written = replace(recipe, key=re.sub(r"layers\.\d+", "layers.0", recipe.key))
        assert relative_error(values[recipe.key], written.make(0)) < error, recipe.key
    tokens = tokenize("a cat")
    tokens = replace(tokens, qwen_ids=tuple(each % size.vocabulary for each in tokens.qwen_ids))

    def encode(file, device):
        return TextEncoder.load(file, precision="exact", device=device).encode_tokens([tokens])[0]

    expected = encode(kit.save(tmp_path / "plain.safetensors", values), "cpu").text
    assert relative_error(encode(path, "cpu").text, expected) < 1e-5
    if storage in ("int8_convrot", "nvfp4_awq", "asym_w4a8_int8", "w5a8_int8"):
        with FakeGpu(10**10).installed() as card:
            assert relative_error(encode(path, "gpu_streamed").text, expected) < 1e-5
        assert card.uploaded > 0
