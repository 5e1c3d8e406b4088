"""Each refusal names the file, says what it is, and links to the file that is needed."""

import gzip
import json
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.in_memory import weights_from_state_dict

PAGE = "\n<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16584415576\n"
NOT_WEIGHTS = {
    "page": (PAGE.encode(), "web page"),
    "page saved by PowerShell": (PAGE.encode("utf-16"), "web page"),
    "pointer": (POINTER.encode(), "Git LFS pointer"),
    "pointer on Windows": (POINTER.replace("\n", "\r\n").encode("utf-8-sig"), "Git LFS pointer"),
    "server's error": (b'{"error":"Invalid username or password."}', "Invalid username"),
    "empty": (b"", "is empty"),
    "reserved but never filled": (bytes(4096), "nothing but zeros"),
    "gzip": (gzip.compress(b"weights"), "compressed archive"),
    "picture": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a safetensors, GGUF or PyTorch"),
}
DECODER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "head_dim": 16,
}
T5 = {"num_layers": 1, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"}
# The class, its settings, and the diagnosis. Widths that tell relatives apart are as published.
OTHER_MODELS = [
    ("T5ForConditionalGeneration", T5 | {"d_model": 1472, "vocab_size": 384}, "plain byt5-small"),
    ("T5EncoderModel", T5 | {"d_model": 4096}, "is T5-XXL"),
    ("UMT5EncoderModel", T5 | {"d_model": 4096, "vocab_size": 256384}, "is UMT5-XXL"),
    ("CLIPTextModel", {}, "CLIP text encoder"),
    ("CLIPTextModelWithProjection", {}, "CLIP text encoder"),
    ("CLIPModel", {}, "CLIP text encoder"),
    ("SiglipVisionModel", {}, "image encoder"),
    ("Qwen3ForCausalLM", DECODER, "is Qwen3 or Qwen3-VL, which is for the target"),
    ("Qwen3VLForConditionalGeneration", {"text_config": DECODER}, "is Qwen3-VL"),
    ("Qwen2VLForConditionalGeneration", {"text_config": DECODER}, "is Qwen2-VL"),
    (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2}},
        "is Qwen2.5-VL-3B",
    ),
    ("LlamaForCausalLM", DECODER, "Llama"),
    ("Gemma2ForCausalLM", DECODER, "Gemma"),
]
STRANGERS = {
    "double_blocks.0.img_attn.qkv.weight": "a diffusion model",
    "model.diffusion_model.input_blocks.0.0.weight": "a diffusion model",
    "transformer_blocks.0.attn.to_q.weight": "a diffusion model",
    "diffusion_model.double_blocks.0.img_attn.qkv.lora_A.weight": "a LoRA",
    "text_encoders.qwen25_7b.transformer.model.layers.0.self_attn.q_proj.lora_up.weight": "a LoRA",
    "model.layers.0.self_attn.q_proj.lora_B.weight": "a LoRA",
    "lora_te_model_layers_0_mlp_up_proj.lora_down.weight": "a LoRA",
    "text_model.encoder.layers.0.self_attn.q_proj.weight": "a CLIP text encoder",
    "decoder.conv_in.weight": "a VAE",
    "emb_params": "an unknown model (its first tensor is emb_params)",
}


@pytest.mark.parametrize("case", NOT_WEIGHTS)
def test_not_a_weight_file(kit, tmp_path, case):
    content, diagnosis = NOT_WEIGHTS[case]
    path = tmp_path / "qwen_2.5_vl_7b.safetensors"
    path.write_bytes(content)
    kit.assert_refused(path, diagnosis)


@pytest.mark.parametrize("kept", [5, 8, 9, 100, 100_000, -1])
@pytest.mark.parametrize("suffix", [".safetensors", ".gguf", ".pt"])
def test_cut_off_download(kit, tmp_path, suffix, kept):
    path = tmp_path / f"part{suffix}"
    {
        ".safetensors": lambda: kit.save(path, kit.byt5),
        ".gguf": lambda: kit.write_gguf(path, kit.gguf_names(kit.qwen)),
        ".pt": lambda: torch.save(kit.byt5, path),
    }[suffix]()
    path.write_bytes(path.read_bytes()[:kept])
    kit.assert_refused(path, "incomplete download", "Download it again")


@pytest.mark.parametrize(
    ("name", "settings", "diagnosis"), OTHER_MODELS, ids=[case[0] for case in OTHER_MODELS]
)
def test_other_models_as_transformers_builds_them(name, settings, diagnosis):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        state = model_class(model_class.config_class(**settings)).state_dict()
    with pytest.raises(GlyphEncoderError, match=r"(?s)^chosen.safetensors is .*https") as caught:
        weights_from_state_dict(state, "chosen.safetensors")
    assert diagnosis in str(caught.value)


def test_relatives_in_files(kit, tmp_path):
    plain = standins.write_byt5(tmp_path / "plain", replace(kit.byt5_size, vocabulary=384))
    kit.assert_refused(plain, "Google's plain ByT5", "384 tokens")
    tensors = kit.gguf_names(kit.qwen)
    kit.assert_refused(kit.write_gguf(tmp_path / "text.gguf", tensors, "qwen2"), "text-only Qwen2")
    tensors["blk.0.attn_q_norm.weight"] = torch.ones(128)
    kit.assert_refused(kit.write_gguf(tmp_path / "three.gguf", tensors, "qwen3vl"), "Qwen3-VL")
    kit.assert_refused(standins.write_projector(tmp_path / "eye.gguf", kit.vision_size), "mmproj")


@pytest.mark.parametrize("key", STRANGERS)
def test_strangers(kit, tmp_path, key):
    kit.assert_refused(
        kit.save(tmp_path / "x.safetensors", {key: torch.ones(2, 2)}), STRANGERS[key]
    )


def test_the_same_encoder_twice(kit, tmp_path):
    other = kit.write_gguf(tmp_path / "other.gguf", kit.gguf_names(kit.qwen))
    message = kit.refusal([kit.qwen_file, other], "byt5")
    assert "Qwen2.5-VL-7B, was chosen twice: other.gguf and qwen.safetensors" in message
    assert "Glyph-ByT5, was chosen twice: byt5.safe" in kit.refusal([kit.byt5_file] * 2, "qwen")
    kit.save(tmp_path / "third.safetensors", kit.qwen)
    assert "more than once (other.gguf, third.safetensors)" in kit.refusal([tmp_path], "qwen")


def test_byt5_alone(kit):
    assert "byt5.safetensors is Glyph-ByT5 alone" in kit.refusal([kit.byt5_file], "qwen")


@pytest.mark.parametrize("kind", ["qwen", "byt5"])
def test_any_one_tensor_missing_or_misshapen(kit, kind):
    whole = getattr(kit, kind)
    for key, values in whole.items():
        with pytest.raises(GlyphEncoderError, match=rf"1 tensor is missing \({key}\)"):
            weights_from_state_dict({k: v for k, v in whole.items() if k != key}, "x")
        with pytest.raises(GlyphEncoderError, match=f"inconsistent: {key} has the shape"):
            weights_from_state_dict(whole | {key: values[..., None]}, "x")


def test_published_size_has_no_notice_and_needs_every_block():
    recipes = standins.qwen_recipes(standins.PUBLISHED_QWEN)
    state = {recipe.key: torch.empty(recipe.shape, device="meta") for recipe in recipes}
    # qwen_2.5_vl_7b_fp8_scaled has 1,446 tensors: these, two scales for 358 of them, and a marker.
    assert len(state) == 1446 - 2 * 358 - 1
    assert weights_from_state_dict(state, "x")[0].notices == []
    with pytest.raises(GlyphEncoderError, match=r"12 tensors are missing \(model.layers.27."):
        weights_from_state_dict({k: v for k, v in state.items() if "layers.27." not in k}, "x")


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("key", "value", "diagnosis"),
    [
        (f"{UP}.weight", None, f"missing ({UP}.weight)"),
        (f"{UP}.scale_weight", None, f"missing ({UP}.scale_weight)"),
        (f"{UP}.scale_weight", torch.tensor(torch.nan), f"the scale of {UP}.weight is nan"),
        (f"{UP}.scale_weight", torch.ones(256, 2), "weight_scale of the shape [256, 2]"),
        (f"{UP}.weight", torch.ones(256, 256, dtype=torch.uint8), "uint8, with no marker"),
        (f"{UP}.comfy_quant", torch.ones(4, dtype=torch.uint8), f"marker of {UP} is malformed"),
        (f"{UP}.qweight", torch.ones(1), "AWQ or GPTQ"),
        (f"{UP}.weight.absmax", torch.ones(1), "bitsandbytes"),
    ],
)
def test_faults_in_a_quantised_file(kit, tmp_path, key, value, diagnosis):
    state = kit.scaled(kit.qwen, "scale_weight") | {"scaled_fp8": torch.empty(0), key: value}
    path = kit.save(tmp_path / "fp8.safetensors", {k: v for k, v in state.items() if v is not None})
    message = kit.refusal([path, kit.byt5_file], "qwen")
    assert path.name in message
    assert diagnosis in message


def test_missing_repeated_or_cut_off_shard(kit, tmp_path):
    first, second = (tmp_path / f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    items = list(kit.qwen.items())
    kit.save(first, dict(items[:9]))
    kit.assert_refused(first, "set of 2 shards", "missing", second.name)
    kit.save(second, dict(items[8:]))
    kit.assert_refused(second, "repeats")
    second.write_bytes(second.read_bytes()[:-1])
    assert f"{second.name} is an incomplete" in kit.refusal([first, kit.byt5_file], "qwen")
    kit.assert_refused(first.rename(tmp_path / "renamed.safetensors"), "their original names")


@pytest.mark.parametrize(
    ("text", "diagnosis"),
    [
        (json.dumps({"weight_map": {"a": "gone.safetensors"}}), "gone.safetensors"),
        (json.dumps({"weight_map": {"a": "../a.safetensors"}}), "not a file in its folder"),
        (json.dumps({"weight_map": {"a": "C:\\a.safetensors"}}), "not a file in its folder"),
        (json.dumps({"hidden_size": 3584}), "no weight_map"),
        ('{"weight_map": {', "not valid JSON"),
        (PAGE, "web page"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_bad_index(kit, tmp_path, text, diagnosis):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(text)
    kit.assert_refused(index, diagnosis)


def test_nothing_there(kit, tmp_path):
    kit.assert_refused(tmp_path / "gone.safetensors", "does not exist")
    kit.assert_refused(tmp_path, "holds no weight files")


def test_archives_that_are_not_checkpoints(kit, tmp_path):
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.write(kit.byt5_file, "byt5.safetensors")
    kit.assert_refused(tmp_path / "download.zip", "ZIP archive")
    torch.save(kit.byt5, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    kit.assert_refused(tmp_path / "old.pt", "before PyTorch 1.6")


def test_code_in_a_pickle_is_not_run(kit, tmp_path):
    trace = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return Path.touch, (trace,)

    torch.save(kit.byt5 | {"extra": Payload()}, tmp_path / "byt5_model.pt")
    kit.assert_refused(tmp_path / "byt5_model.pt", "could run code")
    assert not trace.exists()
