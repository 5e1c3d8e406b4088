"""What users stored with a release opens, and resumes."""

import lzma
import shutil
from pathlib import Path

import pytest

from glyph_encoder import TextEncoder
from glyph_encoder.__main__ import main
from glyph_encoder.corpus import ConditioningDataset, read_manifest
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.conditioning_file import GLYPHS_KEY, load_conditioning

DATA = Path(__file__).parent / "data"


@pytest.fixture(scope="module")
def clip_save(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "clip_save.safetensors"
    path.write_bytes(lzma.decompress((DATA / "clip_save.safetensors.xz").read_bytes()))
    return path


def test_a_clip_save_file_encodes_as_it_did(clip_save):
    encoder = TextEncoder.load(clip_save, precision="exact", device="cpu")
    entries = list(read_manifest(DATA / "encoded"))
    assert [bool(entry["glyph_tokens"]) for entry in entries] == [True, False, True]
    for entry in entries:
        [found] = encoder.encode([entry["prompt"]])
        [[text, extras]] = load_conditioning(DATA / "encoded" / entry["file"])
        assert relative_error(found.text, text) < 1e-5
        assert not entry["glyph_tokens"] or relative_error(found.glyphs, extras[GLYPHS_KEY]) < 1e-5


@pytest.mark.parametrize("lost", [None, ".ledger.sqlite", "manifest.jsonl"])
def test_an_output_folder_resumes(clip_save, tmp_path, capsys, lost):
    out = shutil.copytree(DATA / "encoded", tmp_path / "encoded")
    for name in filter(None, [lost, "conditioning/cat.safetensors"]):
        (out / name).unlink()
    flags = ["--qwen", clip_save, "--out", out, "--precision", "exact", "--device", "cpu"]
    assert main(["encode", str(DATA / "prompts.tsv"), *map(str, flags)]) == 0
    assert "Encoded: 1\nAlready up to date: 2" in capsys.readouterr().out
    for name in ("manifest.jsonl", "encoder.json", "conditioning/sign.safetensors"):
        assert (out / name).read_bytes() == (DATA / "encoded" / name).read_bytes()
    assert len(ConditioningDataset(out)) == 3
