"""What CLIPSave writes is read back as it was, also in formats that only ComfyUI dequantises."""

import pytest
import torch

from glyph_encoder import GlyphEncoderError, TextEncoder
from glyph_encoder.devtools.quantised_standins import STORAGES, quantised_state
from glyph_encoder.devtools.standins import write_qwen
from glyph_encoder.text_encoders.weights import open_encoders, saved_entries

LAYER = "model.layers.1.mlp.down_proj"  # 256 x 256
FP8 = torch.float8_e4m3fn
# Shapes as comfy_kitchen's quantisers give them. The last stands for a format that is unknown here.
HOST_LAYERS = {
    "mxfp8": {"weight": ((256, 256), FP8), "weight_scale": ((256, 8), torch.uint8)},
    "convrot_w4a4": {"weight": ((256, 128), torch.int8), "weight_scale": ((256,), torch.float32)},
    "a_later_int4": {
        "weight": ((256, 128), torch.int8),
        "weight_s_rel": ((256, 16), FP8),
        "weight_s_channel": ((256,), torch.float32),
        "weight_codebook": ((16,), torch.float32),
        "input_scale": ((), torch.float32),
    },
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
        kit.assert_values(after, {key: stored.dequantize() for key, stored in before.items()})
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
    copy = stored.with_parts(part.to("meta") for part in stored.parts)
    assert {name for name, part in copy.host_state.items() if not part.is_meta} == {"comfy_quant"}
    with pytest.raises(GlyphEncoderError, match="Only ComfyUI"):
        stored.dequantize()


@pytest.mark.parametrize("storage", STORAGES)
def test_comfyui_s_formats_are_saved_as_they_are(kit, tmp_path, storage):
    state = quantised_state(kit.qwen, storage, tables=True)
    state[f"{LAYER}.input_scale"] = torch.tensor(2.0)
    qwen, _ = open_encoders([kit.save(tmp_path / "qwen", state)])
    copy, _ = resaved(kit, tmp_path / "saved", qwen)
    kit.assert_values(copy.tensors, {key: each.dequantize() for key, each in qwen.tensors.items()})
    assert copy.unbuilt.keys() == {f"{LAYER}.input_scale"}
    changed = {
        key for key, each in qwen.tensors.items() if copy.tensors[key].storage != each.storage
    }
    # ComfyUI reads no table in the other formats.
    assert changed == (set() if storage.startswith("int8") else {"model.embed_tokens.weight"})
