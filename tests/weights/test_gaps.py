"""Downloads of the right length that were never filled, and the zeros that sound files have."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools.quantised_standins import quantised_state
from glyph_encoder.devtools.standins import (
    QwenSize,
    qwen_state,
    recipes_of,
    write_projector,
    write_qwen,
)
from glyph_encoder.text_encoders.families import QWEN3_4B, T5
from glyph_encoder.text_encoders.files import zeros
from glyph_encoder.text_encoders.weights import describe, open_encoders, open_for_host, open_tower
from glyph_encoder.text_encoders.weights.loading import read_first

UP, TABLE = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"


def blank(path, start, share):
    """Zeros from `start`, which like `share` is a fraction of the file."""
    size = path.stat().st_size
    with path.open("r+b") as stream:
        first = stream.seek(int(size * start))
        stream.write(bytes(size - first if start + share >= 1 else int(size * share)))
    return path


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K", "int8_convrot", "nvfp4"])
def test_zeros_anywhere(kit, tmp_path, storage):
    path, generator = tmp_path / "unfinished", random.Random(storage)
    if storage in ("int8_convrot", "nvfp4"):
        kit.save(path, quantised_state(qwen_state(kit.qwen_size), storage))
    else:
        write_qwen(path, replace(kit.qwen_size, lm_head=True), storage)
    sound = path.read_bytes()
    gaps = [(0.97, 0.03), *((generator.uniform(0.05, 0.95), 0.01) for _ in range(15))]
    for gap in gaps:
        path.write_bytes(sound)
        with pytest.raises(GlyphEncoderError, match=r"(?s)^unfinished is an incomplete.*https"):
            describe(blank(path, *gap))
    assert "incomplete download" in kit.refusal([path, kit.byt5_file], "qwen", mmap=False)


def test_zeros_in_the_tower_a_shard_a_projector_and_a_checkpoint(kit, tmp_path):
    whole = blank(kit.save(tmp_path / "whole", kit.whole_qwen), 0.97, 0.03)
    assert "where visual." in kit.refusal([whole, kit.byt5_file], "qwen")

    items = list(kit.qwen.items())
    first, second = (
        kit.save(tmp_path / f"q-0000{n}-of-00002.safetensors", dict(items[n - 1 :: 2]))
        for n in (1, 2)
    )
    blank(second, 0.5, 0.03)
    assert f"{second.name} is an incomplete" in kit.refusal([first, kit.byt5_file], "qwen")

    qwen, _ = open_encoders([write_qwen(tmp_path / "qwen.gguf", kit.qwen_size, "Q8_0")])
    blank(write_projector(tmp_path / "mmproj.gguf", kit.vision_size), 0.97, 0.03)
    with pytest.raises(GlyphEncoderError, match=r"mmproj.gguf is an incomplete"):
        open_tower(qwen)

    torch.save(kit.byt5, tmp_path / "byt5.pt")
    with pytest.raises(GlyphEncoderError, match=r"byt5.pt is damaged: .* checksum"):
        open_encoders([kit.qwen_file, blank(tmp_path / "byt5.pt", 0.5, 0.001)])


def test_zeros_that_a_model_has(kit, tmp_path):
    """Unused tokens, pruned neurons, a layer that was switched off, and another model's zeros."""
    state = qwen_state(replace(kit.qwen_size, vocabulary=16384, lm_head=True))
    state[TABLE].view(-1)[-60_000:-100] = 0  # nearly zero, so that rounding leaves a few values
    state[UP][16:200] = 0
    for key in (
        "lm_head.weight",
        *(f"model.layers.1.self_attn.v_proj.{s}" for s in ("weight", "bias")),
    ):
        state[key].zero_()
    other = {"vae.norm.weight": torch.zeros(100_000)}
    path = kit.save(tmp_path / "sound", kit.prefixed("text_encoders.qwen.", state) | other)
    assert len(list(zeros.zero_runs(path, path.stat().st_size))) >= 4
    assert torch.equal(open_encoders([path])[0].tensors[TABLE].data, state[TABLE])


@pytest.mark.parametrize("place", ["end", "table"])
def test_short_gaps_in_a_t5(tmp_path, place):
    recipes = recipes_of(T5, width=256, feed_forward=640, heads=4, attention_width=256, blocks=2)
    save_file({each.key: each.make(0).half() for each in recipes}, path := tmp_path / "t5")
    table, data = read_first(path, False).entries["shared.weight"].span, path.read_bytes()
    assert table.stop == len(data)
    start, length = {"end": (-15_000, 15_000), "table": (table.start + 100_001, len(data) // 400)}[
        place
    ]
    path.write_bytes(data[:start] + bytes(length) + data[start:][length:])
    with pytest.raises(GlyphEncoderError, match=r"incomplete download.*shared\.weight"):
        open_for_host(path)


def pad(state):
    for rows in (state["lm_head.weight"][-128:], state[TABLE][-128:], state[TABLE][0]):
        rows.zero_()


def switch_off(state):
    for key in (key for key in state if key.startswith("model.layers.1.")):
        state[key].zero_()


def prune(state):
    state["model.layers.1.mlp.gate_proj.weight"][:128] = 0
    state["model.layers.1.mlp.down_proj.weight"][:, -128:] = 0


@pytest.mark.parametrize("edit", [pad, switch_off, prune])
def test_zeros_that_run_from_one_tensor_into_the_next(tmp_path, edit):
    size = QwenSize(256, 4, 2, 1, 512, 16384, lm_head=True, family=QWEN3_4B)
    state = {key: each.bfloat16() for key, each in qwen_state(size).items()}
    edit(state)
    save_file(state, path := tmp_path / "sound")
    assert list(zeros.zero_runs(path, path.stat().st_size))
    assert torch.equal(open_for_host(path).known.tensors[TABLE].data, state[TABLE])


def test_little_of_a_sound_file_is_read(kit, tmp_path, monkeypatch):
    class Counting(zeros.FileIO):
        def read(self, length):
            lengths.append(length)
            return super().read(length)

    lengths = []
    monkeypatch.setattr(zeros, "FileIO", Counting)
    open_encoders([write_qwen(tmp_path / "qwen", replace(kit.qwen_size, vocabulary=65536))])
    assert 500 < len(lengths) < 600 and sum(lengths) < 2**19


def test_a_hole_between_two_probes_is_found_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(zeros, "_PROBES", 2)
    with (tmp_path / "sparse").open("wb") as stream:
        stream.write(b"\1" * 2**20)
        stream.seek(3 * 2**20)
        stream.write(b"\1" * 5 * 2**20)
    if getattr((tmp_path / "sparse").stat(), "st_blocks", 2**14) >= 2**14:
        pytest.skip("This file system has no holes.")
    assert list(zeros.zero_runs(tmp_path / "sparse", 2**23)) == [range(2**20, 3 * 2**20)]
