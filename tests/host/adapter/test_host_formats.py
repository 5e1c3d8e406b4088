"""Each format in ComfyUI's own list encodes as the weights that ComfyUI dequantises it to."""

import dataclasses
import json

import comfy.quant_ops
import pytest
import torch
from safetensors.torch import save_file

from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.families import QWEN3_4B

# Rows of 256 hold a whole group of every format.
SIZE = dataclasses.replace(standins.narrow(QWEN3_4B, 256), blocks=3, feed_forward=256)
FORMATS = comfy.quant_ops.QUANT_ALGOS
# A format, what its quantiser is told, and what the marker then says besides.
CASES = [(name, {}, {}) for name in FORMATS] + [
    case
    for case in [
        ("int8_tensorwise", {"per_channel": True, "convrot": True}, {"convrot": True}),
        ("convrot_w4a4", {"convrot_groupsize": 64}, {"convrot_groupsize": 64}),
        ("convrot_w4a4", {"convrot_groupsize": 64}, {"params": {"convrot_groupsize": 64}}),
        ("convrot_w4a4", {"linear_dtype": "int8"}, {"linear_dtype": "int8"}),
    ]
    if case[0] in FORMATS
]


@pytest.fixture(scope="module")
def state():
    return {key: values.bfloat16() for key, values in standins.qwen_state(SIZE).items()}


@pytest.mark.parametrize(("name", "options", "settings"), CASES, ids=str)
def test_a_format_equals_its_dequantised_weights(
    ours, encode, text_encoders_dir, tmp_path, state, name, options, settings
):
    packed, plain = dict(state), dict(state)
    marker = list(json.dumps({"format": name, **settings}).encode())
    for key in (key for key in state if key.endswith("_proj.weight")):
        layout = FORMATS[name]["comfy_tensor_layout"]
        weight = comfy.quant_ops.QuantizedTensor.from_float(state[key].float(), layout, **options)
        packed |= {part: each.contiguous() for part, each in weight.state_dict(key).items()}
        packed[key.removesuffix("weight") + "comfy_quant"] = torch.tensor(marker, dtype=torch.uint8)
        plain[key] = weight.dequantize().contiguous()
    paths = [text_encoders_dir / f"{tmp_path.name}_{kind}.safetensors" for kind in "qp"]
    save_file(packed, paths[0])
    save_file(plain, paths[1])

    def rows(path, precision):
        return encode(ours(qwen=path, byt5=None, target="z_image", precision=precision))[0]

    expected = rows(paths[1], "exact")
    assert relative_error(rows(paths[0], "exact"), expected) < 1e-4
    assert relative_error(rows(paths[0], "balanced"), expected) < 0.02
