"""Trainers' caches. The names, keys and limits here are those of the trainers' source."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from glyph_encoder import TextEncoder
from glyph_encoder.corpus import ConditioningDataset, read_manifest
from glyph_encoder.corpus.trainers import TRAINERS
from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.conditioning_file import save_conditioning
from glyph_encoder.text_encoders.prompt import decode

SIGN = 'A sign “B” and "A" and "A"'
QWEN_IMAGE = ("--export", "musubi", "--target", "qwen_image")
SD_SCRIPTS = ("--export", "sd-scripts")


@pytest.fixture
def tree(make_tree):
    return make_tree(
        {"Cat.v2.png": "", "Cat.v2.txt": "A cat", "b/招牌.jpg": "", "b/招牌.txt": SIGN}
    )


def load(path):
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata()


def test_musubi_gets_qwen_images_rows(encode, tree, out, encoder_files):
    assert encode(tree, *QWEN_IMAGE).status == 0
    tensors, metadata = load(out / "招牌_qi_te.safetensors")
    wanted = {"architecture": "qwen_image", "caption1": SIGN, "format_version": "1.0.1"}
    assert metadata.items() >= wanted.items()
    [result] = TextEncoder.load(
        encoder_files[0], None, "qwen_image", "vendor", device="cpu"
    ).encode([SIGN])
    assert list(tensors) == ["varlen_vl_embed_bfloat16"]
    rows = tensors["varlen_vl_embed_bfloat16"]
    assert rows.dtype == torch.bfloat16
    assert (rows - result.text[0]).norm() < 0.015 * result.text.norm()


@pytest.fixture
def export(command, tree, out, tmp_path):
    def export(target, family, *flags):
        qwen = tmp_path / "qwen.safetensors"
        if not qwen.exists():
            standins.write_qwen(qwen, standins.narrow(family))
        flags = ("--qwen", qwen, "--out", out, "--target", target, "--device", "cpu", *flags)
        return command("encode", tree, "--export", "musubi", *flags)

    return export


@pytest.mark.parametrize(
    ("target", "family", "short", "full", "key", "shape"),
    [
        ("z_image", families.QWEN3_4B, "zi", "z_image", "varlen_llm_embed", (10, 64)),
        ("flux2_klein", families.QWEN3_4B, "f2k4b", "flux_2_klein_4b", "ctx_vec", (512, 192)),
        ("krea2", families.QWEN3VL_4B, "kr2", "krea2", "varlen_krea2_vl_embed", (7, 12, 64)),
    ],
)
def test_musubi_gets_the_qwen3_models_rows(export, out, target, family, short, full, key, shape):
    assert export(target, family).status == 0
    tensors, metadata = load(out / f"Cat.v2_{short}_te.safetensors")
    assert (list(tensors), metadata["architecture"]) == ([f"{key}_bfloat16"], full)
    [rows] = tensors.values()
    assert rows.shape == shape
    assert torch.equal(rows.flatten(1), ConditioningDataset(out)[0]["text"].bfloat16())


def test_klein_9b_is_known_by_the_width_of_its_rows(export, command, tree, out):
    (tree / "b" / "招牌.txt").unlink()
    export("flux2_klein", families.QWEN3_8B)
    [entry] = read_manifest(out)
    save_conditioning(out / entry["file"], [[torch.ones(1, 2, 12288), {}]], overwrite=True)
    assert command("encode", out, "--export", "musubi").status == 0
    assert load(out / "Cat.v2_f2k9b_te.safetensors")[1]["architecture"] == "flux_2_klein_9b"


def test_minimax_h3_gets_a_file_for_each_latent_of_a_text_only_task(export, tree, out):
    def cache_latent(name, *conditions):
        tensors = {f"latents_{role}1x4x4_float16": torch.zeros(1) for role in ("", *conditions)}
        save_file(tensors, out / f"{name}_0064x0064_mmh3.safetensors")

    def run(*flags):
        result = export("minimax_h3", families.QWEN3VL_32B, *flags)
        return result, sorted(path.name.partition("_mmh3")[0] for path in out.glob("*_te.*"))

    out.mkdir()
    cache_latent("招牌", "first_", "last_")
    refused, names = run()
    assert ("are not in" in refused.err, "task with images" in refused.err) == (True, True)
    assert names == []
    for name in ("招牌", "Cat.v2_00000-005", "Cat.v2_00022-124"):
        cache_latent(name)
    assert run("--prune")[1] == ["Cat.v2_00000-005", "Cat.v2_00022-124", "招牌"]
    tensors, _ = load(out / "Cat.v2_00022-124_mmh3_te.safetensors")
    assert tensors["varlen_mmh3_hidden_states_bfloat16"].shape == (2, 64)
    assert tensors["varlen_mmh3_token_tags_int64"].tolist() == [1, 1]
    (tree / "Cat.v2.txt").unlink()
    assert run("--prune")[1] == ["招牌"]


@pytest.mark.parametrize("flags", [QWEN_IMAGE, SD_SCRIPTS], ids=["musubi", "sd-scripts"])
def test_pruning_takes_our_exports_of_deleted_rows_and_no_others(encode, tree, out, flags):
    def exports():
        return sorted(path.name.rsplit("_", 2)[0] for path in out.parent.rglob("*_te.*"))

    (tree / "dog.png").touch()
    (tree / "dog.txt").write_text("A dog")
    encode(tree, *flags)
    [theirs] = out.parent.rglob("dog_*_te.*")
    theirs.write_bytes(b"another program's")
    for name in ("Cat.v2.png", "Cat.v2.txt", "dog.png", "dog.txt"):
        (tree / name).unlink()
    assert "(--prune deletes them): 3" in encode(tree, *flags).out
    assert exports() == ["Cat.v2", "dog", "招牌"]
    assert "Files pruned: 3" in encode(tree, *flags, "--prune").out
    assert exports() == ["dog", "招牌"]


def test_musubi_gets_video_rows_by_its_own_quote_patterns(encode, tree, out):
    assert encode(tree, "--export", "musubi", "--target", "hunyuan_video_15").status == 0
    paths = (out / f"{stem}_hv15_te.safetensors" for stem in ("Cat.v2", "招牌"))
    shapes = [load(path)[0]["varlen_byt5_embed_float16"].shape for path in paths]
    assert shapes == [(0, 1472), (len('Text "A". Text "A". Text "B". ') + 1, 1472)]


def test_the_trainers_templates_and_limits():
    long = f'"{"x" * 300}" ' + "cat " * 2000
    for name, target in [("musubi", "hunyuan_video_15"), ("sd-scripts", "hunyuan_image")]:
        tokens = TRAINERS[name].tokenize(long, target, "vendor")
        assert (len(tokens.qwen_ids) - tokens.crop, len(tokens.byt5_ids)) == (1024, 128)
        assert decode(tokens.qwen_ids[: tokens.crop]).endswith("\nuser\n")
    video = TRAINERS["musubi"].tokenize("A cat", "hunyuan_video_15", "vendor")
    assert "aspects: \n1. The main content and theme of the video. \n2." in decode(video.qwen_ids)
    first = TRAINERS["sd-scripts"].tokenize('A cat\nA sign "X"', "hunyuan_image", "vendor")
    assert (decode(first.qwen_ids[first.crop :]), first.lettering) == ("A cat", [])


def test_sd_scripts_gets_padded_rows_beside_the_images(encode, tree, out):
    assert encode(tree, *SD_SCRIPTS).status == 0
    paths = (tree / "Cat.v2_hi_te.npz", tree / "b" / "招牌_hi_te.npz")
    for path, entry in zip(paths, read_manifest(out), strict=True):
        with np.load(path) as cache:
            count = entry["glyph_tokens"]
            assert (
                cache["vlm_mask"].tolist() == [1] * entry["tokens"] == [1] * len(cache["vlm_embed"])
            )
            assert cache["byt5_embed"].shape == (128, 1472)
            assert (
                cache["byt5_embed"].any(axis=1).tolist() == cache["byt5_mask"].astype(bool).tolist()
            )
            assert cache["byt5_mask"].tolist() == [1] * count + [0] * (128 - count)
            assert cache["ocr_mask"].tolist() is (count > 0)


@pytest.mark.parametrize("flags", [QWEN_IMAGE, SD_SCRIPTS], ids=["musubi", "sd-scripts"])
def test_an_export_resumes_and_replaces_only_its_own_files(encode, tree, out, flags):
    path = out / "Cat.v2_qi_te.safetensors" if "musubi" in flags else tree / "Cat.v2_hi_te.npz"
    assert "Exported: 2" in encode(tree, *flags).out
    before = path.read_bytes()
    assert "Already exported: 2" in encode(tree, *flags).out
    (tree / "Cat.v2.txt").write_text("A grey cat")
    assert "Exported: 1\nAlready exported: 1" in encode(tree, *flags).out
    assert path.read_bytes() != before

    with path.open("wb") as stream:
        np.savez(stream, vlm_embed=np.ones(3))
    theirs = path.read_bytes()
    run = encode(tree, *flags)
    assert (run.status, path.read_bytes()) == (1, theirs)
    assert "Left as it is" in run.err


def test_two_images_with_one_stem_are_reported_even_in_a_dry_run(command, make_tree):
    tree = make_tree({"a/x.png": "", "a/x.txt": "A cat", "b/X.png": "", "b/X.txt": "A dog"})
    run = command("encode", tree, "--dry-run", *QWEN_IMAGE)
    assert run.status == 1
    assert "a/x.png" in run.err and "b/X.png" in run.err
    assert command("encode", tree, "--dry-run", *SD_SCRIPTS).status == 0
    (tree / "a" / "x.jpg").touch()
    assert command("encode", tree, "--dry-run", *SD_SCRIPTS).status == 1


def test_an_encoded_folder_is_exported_without_weights(encode, command, tree, out):
    (tree / "Cat.v2.txt").write_text("A cat\nand a second line")
    assert encode(tree, "--rules", "vendor").status == 0
    run = command("encode", out, *SD_SCRIPTS)
    assert (run.status, "Exported: 1" in run.out) == (1, True)
    assert "Cat.v2: Not exported: sd-scripts makes other tokens" in run.err
    again = encode(tree, *SD_SCRIPTS)
    assert "Encoded: 1\nAlready up to date: 1\nExported: 1\nAlready exported: 1" in again.out


def test_other_rules_are_exported_only_when_asked_for(encode, command, tree, out):
    assert encode(tree).status == 0
    assert "--rules standard" in command("encode", out, *SD_SCRIPTS).err
    assert "--rules was standard and is now vendor" in encode(tree, *SD_SCRIPTS).err
    assert command("encode", out, *SD_SCRIPTS, "--rules", "standard").status == 0


def test_what_a_trainer_could_not_use_is_refused(command, tree, out, encoder_files, tmp_path):
    assert (
        "--target qwen_image or" in command("encode", tree, "--dry-run", "--export", "musubi").err
    )
    run = command("encode", tree, "--qwen", encoder_files[0], "--out", out, *SD_SCRIPTS)
    assert "--byt5" in run.err
    (tmp_path / "a.txt").write_text("A cat")
    assert "beside the image" in command("encode", tmp_path / "a.txt", "--dry-run", *SD_SCRIPTS).err
