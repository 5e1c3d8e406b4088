"""Nothing in a layer is passed over, and a whole file is never called damaged."""

import json

import pytest
import torch

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools.quantised_standins import quantised_layer
from glyph_encoder.text_encoders.weights import open_encoders, open_tower

UP = "model.layers.1.mlp.up_proj"  # 256 x 256
FP8 = torch.ones(256, 256).to(torch.float8_e4m3fn)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def text(content):
    return torch.tensor(list(content.encode()), dtype=torch.uint8)


def marked(format_name, **settings):
    return {
        "weight_scale": ones(),
        "comfy_quant": text(json.dumps({"format": format_name, **settings})),
    }


UNSUPPORTED = {
    "SDNQ fp8": ({"weight": FP8, "scale": ones(256, 1)}, "with SDNQ"),
    "SDNQ int8, transposed": (
        {"weight": ones(256, 256, dtype=torch.int8), "scale": ones(1, 256)},
        "with SDNQ",
    ),
    "SDNQ uint4": (
        {
            "weight": ones(32768, dtype=torch.uint8),
            "scale": ones(256, 8, 1),
            "zero_point": ones(256, 8, 1),
        },
        "with SDNQ",
    ),
    "a low-rank correction": ({"weight": FP8, "svd_up": ones(256, 4)}, f"{UP}.svd_up"),
    "an unmerged LoRA": (
        {"lora_A.weight": ones(4, 256), "lora_B.weight": ones(256, 4)},
        "lora_A.weight and 1 more",
    ),
    "a bias": ({"bias": ones(256)}, f"{UP}.bias"),
    "fp8 with an offset": (
        marked("float8_e4m3fn") | {"weight": FP8, "weight_zero_point": ones()},
        "zero_point",
    ),
    "a host format with more": (
        marked("mxfp8") | {"weight": FP8, "smooth": ones(256)},
        f"{UP}.smooth",
    ),
    "rotated fp8": (marked("float8_e4m3fn", convrot=True) | {"weight": FP8}, "rotated"),
    "a flat format": (
        marked("bnb_nf4") | {"weight": ones(32768, 1, dtype=torch.uint8)},
        "with bnb_nf4",
    ),
    "a marker without a format": (
        {"comfy_quant": text('{"bits": 3}')},
        "unknown marker {'bits': 3}",
    ),
    "a marker that is no JSON": ({"comfy_quant": text("int3")}, "unknown marker 'int3'"),
    "a marker that is no text": ({"comfy_quant": ones(2)}, "unknown marker"),
    "our own later format": (marked("glyph_ggml_blocks_2"), "Update Glyph Encoder"),
}


@pytest.mark.parametrize("case", UNSUPPORTED)
def test_a_whole_file_that_cannot_be_read(kit, tmp_path, case):
    layer, diagnosis = UNSUPPORTED[case]
    path = kit.save(tmp_path / "whole.safetensors", kit.qwen | kit.prefixed(f"{UP}.", layer))
    with pytest.raises(GlyphEncoderError, match=path.name) as caught:
        open_encoders([path])
    message = str(caught.value)
    assert diagnosis in message
    assert "damaged" not in message and "again" not in message


@pytest.mark.parametrize(
    "key", ["model.embed_tokens.scale", "model.norm.bias", "model.layers.0.self_attn.sinks"]
)
def test_strays_outside_the_linear_layers(kit, tmp_path, key):
    with pytest.raises(GlyphEncoderError, match="not supported"):
        open_encoders([kit.save(tmp_path / "qwen", kit.qwen | {key: ones(256)})])


def test_a_stray_in_a_gguf_or_a_tower(kit, tmp_path):
    tensors = kit.gguf_names(kit.qwen) | {"blk.0.attn_sub_norm.weight": ones(256)}
    with pytest.raises(GlyphEncoderError, match="attn_sub_norm"):
        open_encoders([kit.write_gguf(tmp_path / "qwen.gguf", tensors)])
    state = kit.whole_qwen | {"visual.merger.mlp.0.scale": ones(128, 1)}
    qwen, _ = open_encoders([kit.save(tmp_path / "qwen", state)])
    with pytest.raises(GlyphEncoderError, match="tower in qwen is quantised with SDNQ"):
        open_tower(qwen)


def test_what_changes_no_value_is_let_through(kit, tmp_path):
    extras = {
        f"{UP}.input_scale": ones(),
        f"{UP}.bias": torch.zeros(256),
        "model.layers.0.self_attn.k_proj.k_scale": ones(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": ones(64),
        "double_blocks.0.norm.scale": ones(8),
    }
    kit.assert_loads(kit.save(tmp_path / "qwen", kit.qwen | extras), kit.byt5_file)


def test_markers_as_other_tools_write_them(kit, tmp_path):
    layer = quantised_layer(kit.qwen[f"{UP}.weight"], "int8_convrot")

    def load(marker, header=None):
        state = kit.qwen | kit.prefixed(f"{UP}.", layer | {"comfy_quant": marker})
        metadata = header and {"_quantization_metadata": json.dumps(header)}
        return open_encoders([kit.save(tmp_path / "qwen", state, metadata)], mmap=False)[0].tensors[
            f"{UP}.weight"
        ]

    expected = load(layer["comfy_quant"]).dequantize()
    for marker in (
        '{"convrot": true, "per_row": true}',
        '{"format": "int8_tensorwise", "convrot": true}\0\0',
    ):
        assert torch.equal(load(text(marker)).dequantize(), expected)
    assert load(text(""), {"layers": {UP: "int8_tensorwise"}}).storage == "int8_tensorwise"
    with pytest.raises(GlyphEncoderError, match=r"not supported: its header has .*w4a16"):
        load(layer["comfy_quant"], {"scheme": "w4a16"})
