"""Every way of storing the encoders gives the tensors of the plain file."""

import json
import shutil
import zipfile
from dataclasses import replace

import pytest
import torch
import transformers

from glyph_encoder import TextEncoder
from glyph_encoder.devtools.standins import qwen_state
from glyph_encoder.text_encoders.weights import (
    open_encoders,
    open_tower,
)

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def cast(state, dtype):
    return {key: value.to(dtype) for key, value in state.items()}


@pytest.fixture(scope="module")
def hub_qwen(kit):
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "hidden_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "intermediate_size": 256,
            "vocab_size": 64,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "out_hidden_size": 256,
        },
        tie_word_embeddings=False,
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.model.language_model.load_state_dict(unprefixed("model.", kit.qwen))
    model.model.visual.load_state_dict(unprefixed("visual.", kit.tower))
    return model.to(torch.bfloat16)


@pytest.fixture(scope="module")
def hub_byt5(kit):
    config = transformers.T5Config(
        vocab_size=1510,
        d_model=64,
        d_kv=16,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    )
    model = transformers.T5EncoderModel(config)
    model.load_state_dict(kit.byt5 | {"encoder.embed_tokens.weight": kit.byt5["shared.weight"]})
    return model


def unprefixed(prefix, state):
    return {key.removeprefix(prefix): value for key, value in state.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, *FP8], ids=str)
def test_plain_files_keep_their_type(kit, tmp_path, dtype):
    qwen, byt5 = kit.assert_loads(
        kit.save(tmp_path / "a.safetensors", cast(kit.whole_qwen, dtype)),
        kit.save(tmp_path / "b.safetensors", cast(kit.byt5, dtype)),
    )
    assert {t.data.dtype for t in [*qwen.tensors.values(), *byt5.tensors.values()]} == {dtype}
    assert qwen.unbuilt.keys() == {"lm_head.weight", *kit.tower}


@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("rest", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_scaled_fp8(kit, tmp_path, dtype, rest):
    state = cast(kit.whole_qwen, rest)
    scaled = kit.scaled(kit.whole_qwen, "scale_weight", dtype)
    for layer in kit.linears(state):
        state |= {f"{layer}.{end}": scaled[f"{layer}.{end}"] for end in ("weight", "scale_weight")}
        state[f"{layer}.scale_input"] = torch.tensor(3.0)
    state["scaled_fp8"] = torch.empty(0, dtype=dtype)
    qwen, _ = kit.assert_loads(kit.save(tmp_path / "a.safetensors", state), kit.byt5_file)
    assert qwen.tensors["model.layers.1.mlp.up_proj.weight"].data.dtype == dtype
    kit.assert_values(open_tower(qwen).tensors, kit.tower)


@pytest.mark.parametrize("format_name", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("place", ["tensors", "header"])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_quantisation_markers(kit, tmp_path, format_name, place, as_bytes):
    state, metadata = kit.marked(kit.qwen, format_name), None
    layers = kit.linears(kit.qwen)
    if as_bytes:
        state |= {f"{n}.weight": state[f"{n}.weight"].view(torch.uint8) for n in layers}
    if place == "header":
        state = {key: value for key, value in state.items() if "comfy_quant" not in key}
        settings = {"format_version": "1.0", "layers": {n: {"format": format_name} for n in layers}}
        metadata = {"_quantization_metadata": json.dumps(settings)}
    kit.assert_loads(kit.save(tmp_path / "a.safetensors", state, metadata), kit.byt5_file)


def test_e5m2_that_comfyui_labelled_e4m3(kit, tmp_path):
    state = kit.marked(kit.qwen) | kit.scaled(kit.qwen, "weight_scale", torch.float8_e5m2)
    kit.assert_loads(kit.save(tmp_path / "a.safetensors", state), kit.byt5_file)


def test_scaled_embeddings_and_norms(kit, tmp_path):
    state = dict(kit.qwen)
    for layer in ("model.embed_tokens", "model.norm"):
        state[f"{layer}.weight"] = (state[f"{layer}.weight"] * 4).to(torch.float8_e4m3fn)
        state[f"{layer}.weight_scale"] = torch.tensor([0.25])
        state[f"{layer}.comfy_quant"] = kit.marker(format="float8_e4m3fn")
    kit.assert_loads(kit.save(tmp_path / "a.safetensors", state), kit.byt5_file)


@pytest.mark.parametrize("shard_size", ["500kB", "5GB"])
@pytest.mark.parametrize(
    ("names", "stem"),
    [("old", "model.layers."), ("new", "model.language_model.layers."), ("bare", "layers.")],
)
def test_hugging_face_folders(kit, hub_qwen, tmp_path, names, stem, shard_size):
    model = hub_qwen.model.language_model if names == "bare" else hub_qwen
    model.save_pretrained(tmp_path, max_shard_size=shard_size, save_original_format=names == "old")
    files = sorted(tmp_path.glob("*.safetensors"))
    assert (len(files) > 1) == (shard_size == "500kB")
    assert any(key.startswith(stem) for file in files for key in kit.split(file)[0])
    for choice in (tmp_path, files[0], files[-1], *tmp_path.glob("*.index.json")):
        qwen, _ = kit.assert_loads(choice, kit.byt5_file)
    if names != "bare":
        kit.assert_values(open_tower(qwen).tensors, kit.tower)


def test_shards_without_their_index(kit, hub_qwen, tmp_path):
    hub_qwen.save_pretrained(tmp_path, max_shard_size="500kB")
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")  # left by macOS
    kit.assert_loads(tmp_path, kit.byt5_file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_that_only_their_index_joins(kit, tmp_path, encoding):
    files = {key: "前.safetensors" if ".0." in key else "後.safetensors" for key in kit.qwen}
    for name in set(files.values()):
        kit.save(tmp_path / name, {k: v for k, v in kit.qwen.items() if files[k] == name})
    text = json.dumps({"weight_map": files}, indent=2, ensure_ascii=False)
    (tmp_path / "qwen.index.json").write_text(text, encoding, newline="\r\n")
    kit.assert_loads(tmp_path / "後.safetensors", kit.byt5_file)


def test_diffusers_pipeline(kit, hub_qwen, hub_byt5, tmp_path):
    hub_qwen.save_pretrained(tmp_path / "text_encoder", max_shard_size="500kB")
    hub_byt5.save_pretrained(tmp_path / "text_encoder_2")
    kit.assert_loads(tmp_path / "text_encoder", tmp_path / "text_encoder_2")
    kit.assert_loads(tmp_path)


@pytest.mark.parametrize("name", ["byt5_model.pt", "字形 model.pt", "renamed.safetensors"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_tencent_checkpoint(kit, hub_byt5, tmp_path, name, wrapped):
    state = hub_byt5.encoder.state_dict()
    if wrapped:
        others = {"module.logit_scale": torch.ones(()), "module.vision_tower.w": torch.ones(2)}
        state = {
            "epoch": 3,
            "state_dict": kit.prefixed("module.text_tower.encoder.", state) | others,
        }
    with (tmp_path / name).open("wb") as stream:
        torch.save(state, stream)
    kit.assert_loads(kit.qwen_file, tmp_path / name)


def test_tencent_folder_with_its_other_checkpoints(kit, hub_byt5, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    state = hub_byt5.encoder.state_dict()
    mapper = {key.replace("block.", "blocks."): value for key, value in state.items()}
    torch.save(state, tmp_path / "checkpoints/byt5_model.pt")
    torch.save(mapper, tmp_path / "checkpoints/byt5_mapper.pt")
    torch.save({"a.lora_A.weight": torch.ones(2, 2)}, tmp_path / "checkpoints/unet_lora.pt")
    kit.assert_loads(kit.qwen_file, tmp_path)


def test_checkpoint_of_views_and_parameters(kit, tmp_path):
    pieces = torch.cat([value.flatten() for value in kit.byt5.values()])
    sizes = [value.numel() for value in kit.byt5.values()]
    state = {
        key: piece.view(value.shape)
        for (key, value), piece in zip(kit.byt5.items(), pieces.split(sizes), strict=True)
    }
    state["shared.weight"] = torch.nn.Parameter(kit.byt5["shared.weight"].t().contiguous().t())
    torch.save(state, tmp_path / "views.pt")
    _, byt5 = kit.assert_loads(kit.qwen_file, tmp_path / "views.pt")
    assert all(stored.data.is_contiguous() for stored in byt5.tensors.values())


@pytest.mark.parametrize("left_out", [(), (".format_version", ".storage_alignment")])
def test_checkpoint_repacked_by_another_zip_writer(kit, tmp_path, left_out):
    """Without those two records it is also what PyTorch wrote before 2.7."""
    torch.save(kit.byt5, tmp_path / "first.pt")
    with (
        zipfile.ZipFile(tmp_path / "first.pt") as source,
        zipfile.ZipFile(tmp_path / "second.pt", "w") as target,
    ):
        for name in sorted(source.namelist()):
            if not name.endswith(left_out):
                target.writestr(name, source.read(name))
    kit.assert_loads(kit.qwen_file, tmp_path / "second.pt")


@pytest.mark.parametrize("root", ["", "text_encoders."], ids=["CLIPSave", "all-in-one"])
def test_both_encoders_in_one_file(kit, tmp_path, root):
    state = {
        **kit.prefixed(f"{root}qwen25_7b.transformer.", kit.marked(kit.whole_qwen)),
        **kit.prefixed(f"{root}byt5_small.transformer.", kit.byt5),
        f"{root}qwen25_7b.logit_scale": torch.ones(()),
    }
    if root:
        state["model.diffusion_model.double_blocks.0.img_attn.qkv.weight"] = torch.ones(2, 2)
        state["vae.decoder.conv_in.weight"] = torch.ones(2, 2)
    path = kit.save(tmp_path / "both.safetensors", state)
    qwen, _ = kit.assert_loads(path)
    assert qwen.unbuilt.keys() == {"lm_head.weight", *kit.tower}
    kit.assert_loads(path, path)
    assert kit.assert_loads(path, kit.byt5_file)[1].name == kit.byt5_file.name
    assert kit.assert_loads(path, kit.qwen_file)[0].name == kit.qwen_file.name


def test_qwen_alone_with_a_notice_about_its_size(kit):
    qwen, byt5 = open_encoders([str(kit.qwen_file)])
    assert byt5 is None
    [notice] = qwen.notices
    assert "width 256 instead of 3584" in notice


def test_layouts_encode_to_the_same_bits(kit, hub_byt5, tmp_path):
    size = replace(kit.qwen_size, width=32, blocks=3, feed_forward=32, vocabulary=152064)
    state = {k: v.to(torch.float8_e4m3fn).float() for k, v in qwen_state(size).items()}
    torch.save(hub_byt5.encoder.state_dict(), tmp_path / "byt5.pt")
    hub_byt5.save_pretrained(tmp_path / "byt5")
    fp8 = cast(state, torch.float8_e4m3fn)
    both = kit.prefixed("qwen25_7b.transformer.", fp8)
    both |= kit.prefixed("byt5_small.transformer.", kit.byt5)
    scaled = kit.scaled(state, "scale_weight") | {"scaled_fp8": torch.empty(0)}
    pairs = [
        (kit.save(tmp_path / "plain.safetensors", state), kit.byt5_file),
        (tmp_path / "byt5.pt", kit.save(tmp_path / "scaled.safetensors", scaled)),
        (kit.write_gguf(tmp_path / "qwen.gguf", kit.gguf_names(state)), tmp_path / "byt5"),
        (kit.save(tmp_path / "both.safetensors", both), None),
    ]
    plain, *others = (
        TextEncoder.load(*pair, precision="exact", device="cpu").encode(['A sign: "OPEN"'])[0]
        for pair in pairs
    )
    assert plain.text.std() > 0.1
    for other in others:
        assert torch.equal(other.text, plain.text)
        assert torch.equal(other.glyphs, plain.glyphs)
    shutil.rmtree(tmp_path, ignore_errors=True)  # 70 MB that pytest would keep
