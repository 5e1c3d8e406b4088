"""Version 1 of the manifest, as it was first written. Never regenerate the file."""

from pathlib import Path

from glyph_encoder.corpus import ConditioningDataset, read_manifest

DATA = Path(__file__).parent / "data"


def test_version_1_is_read():
    first, second = read_manifest(DATA / "manifest_v1.jsonl")
    assert (first["id"], first["lettering"], first["label"]) == ("open", ["OPEN"], "shop")
    assert ConditioningDataset(DATA / "manifest_v1.jsonl", "validation").entry(0) == second


def test_the_same_source_still_gives_it(command):
    """Other file names or digests would make everyone encode their folders again."""
    run = command("encode", DATA / "prompts.csv", "--dry-run", "--list")
    assert run.listed == list(read_manifest(DATA / "manifest_v1.jsonl"))
