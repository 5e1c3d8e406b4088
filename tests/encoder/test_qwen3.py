"""The Qwen3 families, and LongCat, against `transformers` as the makers' pipelines call it."""

import dataclasses
import functools
import json

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.__main__ import main
from glyph_encoder.corpus import ConditioningDataset
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import reference_qwen, relative_error
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.models.layers import Linear

PROMPT = 'A poster headed “夜市” that says "Doors open (7:30)"'
PAD = 151643
# From the pipelines: the family, the hidden states that are joined, and the rows that are kept.
TARGETS = {
    "z_image": (families.QWEN3_4B, [35], slice(None)),
    "flux2_klein": (families.QWEN3_8B, [9, 18, 27], slice(None)),
    "flux3_klein": (families.QWEN3VL_4B, range(4, 33, 4), slice(None)),
    "krea2": (families.QWEN3VL_4B, range(2, 36, 3), slice(34, None)),
    "qwen_image_21": (families.QWEN3VL_8B, [36], slice(14, None)),
    "minimax_h3": (families.QWEN3VL_32B, [50], slice(None)),
    "longcat_image": (families.QWEN25_VL, [4], slice(36, -5)),
}


def size_of(family):
    return standins.SMALL_QWEN if family == families.QWEN25_VL else standins.narrow(family)


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return functools.cache(
        lambda family: standins.write_qwen(folder / family.name, size_of(family), "fp32")
    )


@pytest.mark.parametrize("target", TARGETS)
def test_exact_equals_transformers(load, file_of, target):
    family, layers, kept = TARGETS[target]
    encoder = load(qwen=file_of(family), byt5=None, target=target, precision="exact")
    state = {key: stored.dequantize() for key, stored in encoder.qwen_weights.tensors.items()}
    reference = reference_qwen(state, size_of(family))
    if target != "longcat_image":  # transformers norms the last hidden state
        reference.norm = torch.nn.Identity()
    for result in encoder.encode([PROMPT, ""]):
        ids = torch.tensor([result.tokens.qwen_ids])
        mask = (ids != PAD) | (ids.numel() == 1)
        positions = torch.arange(ids.shape[1])[None]
        if target == "flux3_klein":
            positions = positions.masked_fill(~mask, 1)
        with torch.no_grad():
            output = reference(ids, mask.long(), positions, output_hidden_states=True)
        states = [*output.hidden_states[:-1], output.last_hidden_state]
        expected = torch.cat([states[layer] for layer in layers], dim=2)[:, kept]
        assert relative_error(result.text, expected) < 1e-4
        assert relative_error(result.text[:, -1], expected[:, -1]) < 1e-4


@pytest.mark.parametrize(
    ("target", "blocks", "padded_to", "computed"),
    [("flux2_klein", 27, 512, 512), ("flux3_klein", 32, 80, 11)],
)
def test_only_what_is_read_is_computed(load, file_of, target, blocks, padded_to, computed):
    """Neither later blocks, nor the keys of padding, nor padded rows that are all equal."""
    encoder = load(qwen=file_of(TARGETS[target][0]), byt5=None, target=target)
    names = {stored: name for name, stored in encoder.qwen_weights.matrices.items()}
    rows = {}

    def count(layer, given):
        rows[names[layer.stored]] = rows.get(names[layer.stored], 0) + len(given[0])

    for layer in encoder.combined.text.model.modules():
        if isinstance(layer, Linear):
            layer.register_forward_pre_hook(count)
    [result] = encoder.encode(["A cat"])
    assert result.text.shape[1] == padded_to
    assert len(rows) == 7 * blocks
    assert rows["model.layers.0.mlp.up_proj"] == computed
    assert rows["model.layers.0.self_attn.k_proj"] == result.tokens.qwen_count


def test_a_hit_has_the_padding_and_the_extras_of_the_miss(load, file_of, tmp_path):
    for target in ("flux3_klein", "z_image", "minimax_h3"):
        options = {"qwen": file_of(TARGETS[target][0]), "target": target, "cache_dir": tmp_path}
        [miss], [hit] = (load(byt5=None, **options).encode(["A cat"]) for _ in range(2))
        assert hit.cached
        torch.testing.assert_close(hit.conditioning(), miss.conditioning(), rtol=0, atol=0)


def test_a_gguf_file_gives_what_its_tensors_give(load, file_of, tmp_path):
    path = standins.write_qwen(tmp_path / "q.gguf", size_of(families.QWEN3VL_4B), "F32")
    found, expected = (
        load(qwen=each, target="krea2").encode([PROMPT])[0].text
        for each in (path, file_of(families.QWEN3VL_4B))
    )
    assert torch.equal(found, expected)


def test_h3_reads_block_50_of_the_whole_model_too(load, file_of, tmp_path):
    size = dataclasses.replace(size_of(families.QWEN3VL_32B), blocks=64, vision=None)
    found, expected = (
        load(qwen=each, target="minimax_h3").encode([PROMPT])[0].text
        for each in (
            standins.write_qwen(tmp_path / "whole", size, "fp32"),
            file_of(families.QWEN3VL_32B),
        )
    )
    assert torch.equal(found, expected)


def test_a_file_too_shallow_for_the_taps_is_refused(load, tmp_path):
    size = dataclasses.replace(size_of(families.QWEN3_4B), blocks=4)
    with pytest.raises(ge.GlyphEncoderError, match=r"only 4 blocks.*block 27.*qwen_3_4b"):
        load(qwen=standins.write_qwen(tmp_path / "cut", size), target="flux2_klein")


def test_the_command_writes_padded_rows_and_counts_them(file_of, tmp_path):
    (tmp_path / "prompts.txt").write_text("A cat\n")
    files = [
        tmp_path / "prompts.txt",
        "--qwen",
        file_of(families.QWEN3VL_4B),
        "--out",
        tmp_path / "o",
    ]
    assert main(["encode", "--target", "flux3_klein", *map(str, files)]) == 0
    manifest = tmp_path / "o" / "manifest.jsonl"
    assert json.loads(manifest.read_bytes())["tokens"] == 80
    assert ConditioningDataset(manifest)[0]["text"].shape == (80, 8 * 64)
