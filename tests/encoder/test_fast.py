"""The `fast` precision: its prepared weights, and its reuse of recent prompts."""

import pytest
import torch

from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.cache import prepared
from glyph_encoder.text_encoders.cache.prefixes import PrefixStore
from glyph_encoder.text_encoders.kernels import hardware
from glyph_encoder.text_encoders.kernels.int8 import Int8Matrix
from glyph_encoder.text_encoders.models.qwen import Prefix

pytestmark = pytest.mark.skipif(hardware.why_no_int8() is not None, reason="no int8 products")

SCENE = "A quiet harbour at dawn with small boats. " * 8


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "default cache" / "prepared"


@pytest.fixture
def encode(load):
    return lambda **options: load(precision="fast", **options).encode([SCENE])[0]


def test_weights_are_prepared_at_the_first_miss_and_never_again(load, encode, folder, monkeypatch):
    load(precision="fast")
    assert not folder.exists()
    first = encode()
    assert "int8 products" in first.report()
    monkeypatch.setattr(Int8Matrix, "prepare", None)
    assert torch.equal(encode().text, first.text)


def test_a_cut_off_file_is_prepared_again(encode, folder):
    first = encode().text
    [path] = folder.glob("*.safetensors")
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:-1000])
    assert torch.equal(encode().text, first)


def test_an_interrupted_preparation_leaves_nothing(encode, folder, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Int8Matrix, "prepare", interrupt)
    with pytest.raises(KeyboardInterrupt):
        encode()
    assert not list(folder.glob("*.safetensors"))


def test_the_least_recently_used_file_makes_room(encode, folder, tmp_path, monkeypatch):
    encode()
    [kept] = folder.glob("*.safetensors")
    monkeypatch.setattr(prepared, "LIMIT_BYTES", int(kept.stat().st_size * 2.5))
    encode(storage="fp16")
    encode()
    encode(qwen=standins.write_qwen(tmp_path / "third", seed=3))
    assert len(list(folder.glob("*.safetensors"))) == 2
    assert kept.exists()


def test_without_room_it_runs_as_balanced_and_says_so(load, encode, monkeypatch):
    monkeypatch.setattr(prepared, "LIMIT_BYTES", 1000)
    result = encode()
    assert any("ran as balanced" in notice and "limit" in notice for notice in result.notices)
    assert torch.equal(result.text, load().encode([SCENE])[0].text)


@pytest.mark.parametrize("ending", ["Gulls circle the mast.", "", "It rains. " * 9], ids=len)
def test_an_edit_computes_only_what_follows_the_shared_prefix(load, passes, ending):
    encoder = load(precision="fast")
    encoder.encode([SCENE + "Fog lies on the water."])
    encoder.encode(["Something else in between."])
    [edited] = encoder.encode([SCENE + ending])
    assert passes["qwen"][-1] <= edited.text.shape[1] - 70
    [fresh] = load(precision="fast").encode([SCENE + ending])
    assert relative_error(edited.text, fresh.text) < 0.02


def test_other_precisions_compute_the_whole_edit(load, passes):
    encoder = load()
    encoder.encode([SCENE + "Fog."])
    [edited] = encoder.encode([SCENE + "Rain."])
    assert passes["qwen"][-1] == edited.text.shape[1]


def test_the_prefix_store_is_bounded_and_keeps_contexts_apart():
    prefix = Prefix(torch.zeros(3, 8), torch.zeros(1, 1, 3, 8), torch.zeros(1, 1, 3, 8))
    store = PrefixStore(2 * prefix.size)
    for first in (1, 2):
        store.put("plain", [first, 7, 8], prefix)
    assert len(store.longest_shared("plain", [1, 7, 9])) == 2
    assert store.longest_shared("with a LoRA", [1, 7, 8]) is None
    store.put("plain", [3, 7, 8], prefix)
    assert [store.get("plain", [first, 7, 8]) is prefix for first in (1, 2, 3)] == [1, 0, 1]
