"""Blocks that are replayed from a recording must give the bits of blocks that are computed."""

import dataclasses
import math

import pytest
import safetensors.torch
import torch

from glyph_encoder.devtools import quantised_standins, standins
from glyph_encoder.text_encoders import buffers, families
from glyph_encoder.text_encoders.kernels import compiled, hardware
from glyph_encoder.text_encoders.models import replay

pytestmark = [
    pytest.mark.usefixtures("kernels", "small_matrices_take_every_kernel"),
    pytest.mark.parametrize("kernels", ["compiled"], indirect=True),
]

SIGN = 'A poster that says "Doors open"'
QWEN = dataclasses.replace(standins.SMALL_QWEN, blocks=8, vocabulary=151_700)
QWEN3 = standins.narrow(families.QWEN3VL_4B, width=256)


@pytest.fixture
def compare(monkeypatch):
    """Runs something without replays and with them, and gives the number of replays."""
    monkeypatch.setattr(hardware, "cpu_has_amx", lambda: False)  # which leaves products to torch
    count, real = [], compiled.Recording.replay
    monkeypatch.setattr(compiled.Recording, "replay", lambda *a: count.append(real(*a)))

    def compare(encoder, prompts):
        def encode():
            encoder.engine.beginnings.forget()
            results = encoder.encode(prompts)
            return [t for each in results for t in (each.text, each.glyphs) if t is not None]

        count.clear()
        found = encode()
        with monkeypatch.context() as patch:
            patch.setattr(replay, "_MOST_ROWS", 0)
            expected = encode()
        assert len(found) == len(expected) and all(map(torch.equal, found, expected))
        return len(count)

    return compare


@pytest.fixture(scope="module")
def deep_byt5(tmp_path_factory):
    size = dataclasses.replace(standins.SMALL_BYT5, blocks=4)
    return standins.write_byt5(tmp_path_factory.mktemp("byt5") / "byt5.safetensors", size)


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
def test_hunyuan_image(load, compare, deep_byt5, tmp_path, storage):
    qwen = standins.write_qwen(tmp_path / "qwen", QWEN, storage)
    for precision in ("exact", "balanced", "fast"):
        encoder = load(qwen=qwen, byt5=deep_byt5, precision=precision)
        # Of Qwen's six blocks and ByT5's four, the first is computed and the second recorded.
        assert compare(encoder, [SIGN]) == 4 + 2
        assert compare(encoder, [SIGN, "", 'A sign "OPEN"']) == 4 + 2
        assert compare(encoder, [""]) == 4
        assert compare(encoder, ["word " * 300]) == 0


@pytest.mark.parametrize("storage", ["int8_convrot", "nvfp4_awq"])
def test_qwen3_with_taps_and_padding(load, compare, tmp_path, storage):
    size = dataclasses.replace(QWEN3, feed_forward=256, vision=None)
    state = standins.qwen_state(size)
    safetensors.torch.save_file(quantised_standins.quantised_state(state, storage), tmp_path / "q")
    for precision in ("balanced", "fast"):
        encoder = load(qwen=tmp_path / "q", byt5=None, target="flux3_klein", precision=precision)
        assert compare(encoder, [SIGN]) == 32 - 2


def test_blocks_of_different_formats_have_recordings_of_their_own(load, compare, tmp_path):
    state = standins.qwen_state(dataclasses.replace(QWEN, blocks=12))
    types = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]
    for block in range(12):
        key = f"model.layers.{block}.mlp.down_proj.weight"
        state[key] = state[key].to(types[block % 4])
    safetensors.torch.save_file(state, tmp_path / "qwen")
    # Blocks 1 to 3 are recorded, which leaves no recording for blocks 4 and 8.
    assert compare(load(qwen=tmp_path / "qwen", byt5=None), ["a cat"]) == len([5, 6, 7, 9])


@pytest.mark.parametrize("change", ["hook", "pre-hook", "forward"])
@pytest.mark.parametrize("block", [1, 3])
def test_a_layer_that_a_host_has_changed_is_called(load, compare, tmp_path, change, block):
    encoder = load(qwen=standins.write_qwen(tmp_path / "qwen", QWEN), byt5=None)
    layer, seen = encoder.engine.lineup.text.blocks[block].mlp.down_proj, []

    def keep(tensor):
        seen.append((tensor, tensor.clone()))
        return tensor

    if change == "hook":
        layer.register_forward_hook(lambda _, given, out: keep(out))
    elif change == "pre-hook":
        layer.register_forward_pre_hook(lambda _, given: (keep(given[0]), given[1]))
    else:
        layer.forward = lambda *given, forward=layer.forward: keep(forward(*given))
    assert compare(encoder, ["a cat"]) == 3
    assert len(seen) == 2 and all(torch.equal(*pair) for pair in seen)  # no replay wrote over it


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.add_(1),
        lambda x: x.__setitem__(0, 1),
        lambda x: torch.cat([x, x]),
        lambda x: x.transpose(0, 1).contiguous(),
        lambda x: x.transpose(0, 1).reshape(-1),
        lambda x: x[[1, 0]],
        lambda x: x.to(torch.bfloat16),
        lambda x: float(x[0, 0]),
    ],
)
def test_what_torch_has_a_hand_in_is_not_recorded(work):
    x, weight = torch.zeros(2, 16), torch.ones(16)
    addresses = [weight.data_ptr()]
    assert compiled.Recording.of(lambda: compiled.add(x.reshape(-1, 16)[:1], weight), addresses)
    assert compiled.Recording.of(lambda: (compiled.add(x, weight), work(x)), addresses) is None


def test_weights_that_a_replay_could_not_exchange_are_not_recorded():
    x, weight = torch.zeros(2, 16), torch.ones(32)
    address = weight.data_ptr()
    assert compiled.Recording.of(lambda: compiled.add(x, weight[16:]), [address]) is None
    assert compiled.Recording.of(lambda: compiled.add(x, weight[:16]), [address] * 2) is None


def test_a_recording_reuses_its_buffers_and_lends_them_to_nobody():
    x, weights, used = torch.ones(4, 16), torch.tensor([[2.0], [3.0]]).repeat(1, 16), []

    def work():
        for _ in range(2):
            used.append(compiled.scale(x, weights[0]).data_ptr())
        compiled.copy(x, compiled.scale(x, weights[0]))

    with buffers.recycling():
        recording = compiled.Recording.of(work, [weights[0].data_ptr()])
        other = buffers.like(x).fill_(math.pi)
        recording.replay([weights[1].data_ptr()])
    assert used[0] == used[1] and x.eq(6).all() and other.eq(math.pi).all()
