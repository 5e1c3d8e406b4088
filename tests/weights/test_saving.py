"""What CLIPSave writes is read back as it was, also in formats that only ComfyUI expands."""

import pytest
import torch

from glyph_encoder import GlyphEncoderError, TextEncoder
from glyph_encoder.devtools.standins import write_qwen
from glyph_encoder.text_encoders.weights import open_encoders, saved_entries

LAYER = "model.layers.1.mlp.down_proj"  # 256 x 256
FP8 = torch.float8_e4m3fn
# Shapes as comfy_kitchen's quantisers give them, with scales by the row where ComfyUI allows that.
HOST_LAYERS = {
    "nvfp4": {
        "weight": ((256, 128), torch.uint8),
        "weight_scale": ((256, 16), FP8),
        "weight_scale_2": ((), torch.float32),
        "input_scale": ((), torch.float32),
        "pre_quant_scale": ((256,), torch.bfloat16),
    },
    "mxfp8": {"weight": ((256, 256), FP8), "weight_scale": ((256, 8), torch.uint8)},
    "int8_tensorwise": {
        "weight": ((256, 256), torch.int8),
        "weight_scale": ((256, 1), torch.float32),
    },
    "convrot_w4a4": {"weight": ((256, 128), torch.int8), "weight_scale": ((256,), torch.float32)},
}


def host_layer(kit, format_name):
    generator = torch.Generator().manual_seed(0)
    layer = {
        suffix: torch.randint(1, 9, shape, generator=generator).to(dtype)
        for suffix, (shape, dtype) in HOST_LAYERS[format_name].items()
    }
    return layer | {"comfy_quant": kit.marker(format=format_name, convrot_groupsize=64)}


def resaved(kit, path, *encoders):
    state = {}
    for weights, prefix in zip(encoders, ("qwen25_7b", "byt5_small"), strict=False):
        for key, stored in (weights.tensors | weights.unbuilt).items():
            state |= saved_entries(f"{prefix}.transformer.{key}", stored)
    return open_encoders([kit.save(path, state)])


@pytest.mark.parametrize("storage", ["bf16", "fp32", "fp8_scaled", "F16", "Q8_0", "Q4_K", "whole"])
def test_round_trip(kit, tmp_path, storage):
    if storage == "whole":
        state = kit.scaled(kit.whole_qwen, "scale_weight", torch.float8_e5m2)
        source = kit.save(tmp_path / "qwen", state | {f"{LAYER}.scale_input": torch.tensor(2.0)})
    else:
        source = write_qwen(tmp_path / "qwen", kit.qwen_size, storage)
    tied = kit.byt5 | {"encoder.embed_tokens.weight": kit.byt5["shared.weight"]}
    torch.save(tied, tmp_path / "byt5.pt")
    originals = open_encoders([source, tmp_path / "byt5.pt"])
    copies = resaved(kit, tmp_path / "saved.safetensors", *originals)
    for original, copy in zip(originals, copies, strict=True):
        before, after = original.tensors | original.unbuilt, copy.tensors | copy.unbuilt
        kit.assert_values(after, {key: stored.expand() for key, stored in before.items()})
        assert all(after[key].storage == stored.storage for key, stored in before.items())
    assert (f"{LAYER}.input_scale" in copies[0].unbuilt) == (storage == "whole")


@pytest.mark.parametrize("format_name", HOST_LAYERS)
def test_host_formats_are_handed_over_whole_or_refused(kit, tmp_path, format_name):
    layer = host_layer(kit, format_name)
    path = kit.save(tmp_path / "packed.safetensors", kit.qwen | kit.prefixed(f"{LAYER}.", layer))
    with pytest.raises(
        GlyphEncoderError, match=rf"packed.* as {format_name}.*only ComfyUI.*\n.*https"
    ):
        TextEncoder.load(path)

    qwen, _ = open_encoders([path])
    for weights in (qwen, resaved(kit, tmp_path / "saved.safetensors", qwen)[0]):
        stored = weights.tensors[f"{LAYER}.weight"]
        assert (stored.shape, stored.storage) == ((256, 256), format_name)
        assert stored.host_state.keys() == layer.keys()
        for suffix, tensor in layer.items():
            assert stored.host_state[suffix].dtype == tensor.dtype
            assert torch.equal(stored.host_state[suffix].float(), tensor.float())
    with pytest.raises(GlyphEncoderError, match="Only ComfyUI"):
        stored.expand()


@pytest.mark.parametrize("lost", ["weight_scale", "weight_scale_2"])
def test_nvfp4_without_one_of_its_scales(kit, tmp_path, lost):
    state = kit.qwen | kit.prefixed(f"{LAYER}.", host_layer(kit, "nvfp4"))
    del state[f"{LAYER}.{lost}"]
    path = kit.save(tmp_path / "packed.safetensors", state)
    assert f"missing ({LAYER}.{lost})" in kit.refusal([path], "qwen")
