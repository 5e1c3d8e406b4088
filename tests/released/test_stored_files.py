"""What users stored with a release opens, and resumes."""

import json
import lzma
import shutil
from pathlib import Path

import pytest

from glyph_encoder import TextEncoder, tokenize
from glyph_encoder.__main__ import main
from glyph_encoder.corpus import ConditioningDataset, read_manifest
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.conditioning_file import load_conditioning

DATA = Path(__file__).parent / "data"
RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
CHOICES = [
    json.loads(line)
    for release in RELEASES[1:]
    for line in (DATA / release / "choices.jsonl").read_bytes().splitlines()
]


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return DATA / request.param


@pytest.fixture(scope="module")
def clip_save(tmp_path_factory, release):
    path = tmp_path_factory.mktemp("released") / "clip_save.safetensors"
    path.write_bytes(lzma.decompress((release / "clip_save.safetensors.xz").read_bytes()))
    return path


def test_a_clip_save_file_encodes_as_it_did(release, clip_save):
    encoder = TextEncoder.load(clip_save, precision="exact", device="cpu")
    entries = list(read_manifest(release / "encoded"))
    assert {bool(entry["glyph_tokens"]) for entry in entries} == {True, False}
    for entry in entries:
        tokens = tokenize(entry["prompt"], lettering=entry["lettering"])
        [found] = encoder.encode_tokens([tokens])
        [[text, extras]] = load_conditioning(release / "encoded" / entry["file"])
        assert relative_error(found.text, text) < 1e-5
        assert (found.cached, found.conditioning()[0][1].keys()) == (False, extras.keys())
        if entry["glyph_tokens"]:
            assert relative_error(found.glyphs, extras["conditioning_byt5small"]) < 1e-5


def test_an_output_folder_resumes(release, clip_save, tmp_path, capsys):
    out = shutil.copytree(release / "encoded", tmp_path / "encoded")
    (out / "conditioning/cat.safetensors").unlink()
    flags = ["--qwen", clip_save, "--out", out, "--precision", "exact", "--device", "cpu"]
    flags += [] if release.name == "0.1.0" else ["--lettering-column", "words"]
    assert main(["encode", str(release / "prompts.tsv"), *map(str, flags)]) == 0
    assert "Encoded: 1\n" in capsys.readouterr().out
    assert (out / "encoder.json").read_bytes() == (release / "encoded/encoder.json").read_bytes()
    for old, new in zip(read_manifest(release / "encoded"), read_manifest(out), strict=True):
        # A Hindi id's file now has its vowel marks in its name.
        assert new == old | ({"file": new["file"]} if old["id"] == "चाय" else {})
        stored = (release / "encoded" / old["file"]).read_bytes()
        assert old["id"] == "cat" or (out / new["file"]).read_bytes() == stored
    assert len(ConditioningDataset(out)) == 3


@pytest.mark.parametrize("case", CHOICES, ids=lambda case: case["text"])
def test_a_workflows_choices_give_the_lettering_that_they_gave(case):
    assert tokenize(case["text"], choices=case["choices"]).lettering == case["lettering"]
