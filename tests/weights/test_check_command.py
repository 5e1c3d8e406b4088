import pytest
import torch

from glyph_encoder.__main__ import main
from glyph_encoder.devtools.standins import recipes_of, spiece_model, write_projector, write_qwen
from glyph_encoder.text_encoders.families import UMT5


@pytest.fixture
def check(capsys):
    return lambda *paths: (main(["check", *map(str, paths)]), capsys.readouterr().out)


def test_a_good_pair(kit, tmp_path, check):
    qwen = kit.save(tmp_path / "千问.safetensors", kit.marked(kit.whole_qwen))
    status, out = check(qwen, kit.byt5_file)
    first, second = out.split("\n\n")
    assert status == 0
    assert first.splitlines()[:4] == [
        "千问.safetensors holds Qwen2.5-VL-7B.",
        "  Size: 2 blocks of width 256, 64 tokens",
        "  Stored as: scaled float8_e4m3fn (786 kB), float32 (75 kB)",
        "  Images: yes",
    ]
    assert second.startswith("byt5.safetensors holds Glyph-ByT5.")


def test_a_bad_file_gets_the_loaders_diagnosis_and_the_rest_are_checked(kit, tmp_path, check):
    path = kit.save(tmp_path / "part.safetensors", dict(list(kit.qwen.items())[:-1]))
    status, out = check(path, kit.byt5_file)
    assert status == 1
    assert out.startswith(kit.refusal([path], "qwen") + "\n\nbyt5.safetensors holds Glyph-ByT5.")


def test_two_files_that_are_not_a_pair(kit, check):
    status, out = check(kit.qwen_file, kit.qwen_file)
    assert status == 1
    assert kit.refusal([kit.qwen_file] * 2, "byt5") in out


def test_byt5_alone_is_good_and_points_to_qwen(kit, check):
    status, out = check(kit.byt5_file)
    assert status == 0
    assert "Use it with Qwen2.5-VL-7B: https://" in out


def test_gguf_and_its_projector_by_wildcard(kit, tmp_path, check):
    qwen = write_qwen(tmp_path / "qwen.gguf", kit.qwen_size, "Q4_K")
    assert "Images: no, text only." in check(qwen)[1]
    write_projector(tmp_path / "mmproj.gguf", kit.vision_size)
    status, out = check(tmp_path / "*.gguf")
    assert status == 0
    assert out.startswith("mmproj.gguf is a vision projector")
    assert "Stored as: Q4_K" in out
    assert "Images: yes, through the projector mmproj.gguf" in out


def test_a_format_for_comfyui_alone(kit, tmp_path, check):
    layer = {
        "weight": torch.ones(64, 256, dtype=torch.int8),
        "weight_scale": torch.ones(()),
        "comfy_quant": kit.marker(format="a_later_int8"),
    }
    state = kit.qwen | kit.prefixed("model.embed_tokens.", layer)
    status, out = check(kit.save(tmp_path / "int8.safetensors", state))
    assert status == 0
    assert "Works only inside ComfyUI" in out


def test_a_missing_file(tmp_path, check):
    status, out = check(tmp_path / "gone.safetensors")
    assert status == 1
    assert "gone.safetensors does not exist" in out


@pytest.mark.parametrize(
    ("keys", "title"),
    [
        (["text_model.encoder.layers.0.mlp.fc1.weight"], "a CLIP text encoder"),
        (["model.encoder.layers.0.mixer.Wqkv.weight"], "Jina CLIP's text encoder"),
        (["model.language_model.layers.0.linear_attn.A_log"], None),
        (["layers.0.self_attn.sinks"], None),
        (
            ["model.diffusion_model.x", "text_embedding_projection.aggregate_embed.weight"],
            "the text projection of LTX",
        ),
    ],
)
def test_an_encoder_that_only_comfyui_builds(kit, tmp_path, check, keys, title):
    status, out = check(kit.save(tmp_path / "file", {key: torch.ones(4, 4) for key in keys}))
    assert status == 0 and out.startswith(f"file holds {title or ''}") and "float32" in out


def test_umt5_is_good_with_its_tokenizer_and_a_vae_is_no_encoder(kit, tmp_path, check):
    sizes = {"width": 16, "feed_forward": 16, "vocabulary": 32000, "blocks": 2, "heads": 2}
    state = {each.key: each.make(0) for each in recipes_of(UMT5, **sizes, attention_width=16)}
    path = kit.save(tmp_path / "umt5", state)
    assert check(path)[0] == 1 and "Download spiece.model" in check(path)[1]
    (tmp_path / "spiece.model").write_bytes(spiece_model(UMT5).numpy())
    assert check(path)[0] == 0 and check(path)[1].startswith("umt5 holds UMT5")
    status, out = check(kit.save(tmp_path / "vae", {"decoder.conv_in.weight": torch.ones(4)}))
    assert status == 1 and "a VAE" in out
