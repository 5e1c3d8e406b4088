"""The `fast` precision: its prepared weights, and its reuse of recent prompts."""

import os
import weakref
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.overwriting import start_overwriting
from glyph_encoder.devtools.quantised_standins import quantised_state
from glyph_encoder.text_encoders.cache import prepared
from glyph_encoder.text_encoders.cache.prefixes import Prefix, PrefixCache
from glyph_encoder.text_encoders.cpu.int8_matrix import Int8Matrix
from glyph_encoder.text_encoders.models.decoder import Decoder

pytestmark = pytest.mark.usefixtures("int8")
posix = pytest.mark.skipif(os.name == "nt", reason="changes a mapped file")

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
    assert "(int8)" in first.report()
    monkeypatch.setattr(Int8Matrix, "prepare", None)
    assert torch.equal(encode().text, first.text)


@pytest.mark.parametrize("storage", ["int8_convrot", "mixed", "int8_tensorwise", "nvfp4_awq"])
def test_only_what_is_not_int8_convrot_is_prepared(load, encode, folder, tmp_path, storage):
    state, kept = standins.qwen_state(), {}
    if storage == "mixed":
        kept = {key: state.pop(key) for key in ["model.layers.1.mlp.up_proj.weight"]}
    path = tmp_path / "quantised.safetensors"
    save_file(quantised_state(state, storage.replace("mixed", "int8_convrot")) | kept, path)
    found = encode(qwen=path)
    assert "fast (int8)" in found.report()
    assert relative_error(found.text, load(qwen=path).encode([SCENE])[0].text) < 0.03
    if storage == "int8_convrot":
        assert not folder.exists()
    elif storage == "mixed":
        assert len(load_file(*folder.glob("*.safetensors"))) == 3  # values, scales and checksums


def overwrite(path, at=-300_000, content=bytes(64)):
    """With the old modification time put back."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        with path.open("r+b") as stream:
            stream.seek(at % before.st_size)
            stream.write(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "cut short": lambda path: os.truncate(path, 10_000),
    "header": lambda path: overwrite(path, 30),
    "values": lambda path: overwrite(path, 20_000),
    "scales": lambda path: overwrite(path, 20_000, b"\xff" * 200_000),  # NaN
    "checksums": lambda path: overwrite(path, -8, b"12345678"),
}


@posix
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("restart", [False, True], ids=["running", "after a restart"])
def test_a_damaged_file_is_prepared_again(load, encode, folder, damage, restart):
    expected, encoder = encode().text, load(precision="fast")
    encoder.encode(["a cat"])
    [path] = folder.glob("*.safetensors")
    sound = path.read_bytes()
    DAMAGE[damage](path)
    found = encode() if restart else encoder.encode([SCENE])[0]
    assert torch.equal(found.text, expected) and path.read_bytes() == sound
    assert ["were made again" in notice for notice in found.notices] == [True]


@posix
@pytest.mark.parametrize("damage", ["values", "scales"])
@pytest.mark.parametrize("number", [1, 2], ids=["template", "prompt"])
def test_damage_in_mid_pass_changes_no_result(encode, folder, in_mid_pass, damage, number):
    expected = encode().text
    in_mid_pass(Decoder, [number], lambda: DAMAGE[damage](*folder.glob("*.safetensors")))
    assert torch.equal(encode().text, expected)


@posix
def test_a_file_that_keeps_changing_is_given_up(load, encode, folder, in_mid_pass):
    expected = load().encode([SCENE])[0].text
    in_mid_pass(Decoder, range(99), lambda: overwrite(*folder.glob("*.safetensors")))
    found = encode()
    assert "keep changing" in found.notices[-1] and torch.equal(found.text, expected)


def test_each_encoder_reads_the_file_through_only_once(load, encode, monkeypatch):
    encode()
    checked, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: checked.append(data.nbytes) or crc32(data))
    encoders = [load(precision="fast") for _ in range(2)]
    for encoder in encoders:
        encoder.encode(["a cat"])
    once = len(checked)
    for encoder in encoders * 2:
        encoder.encode([SCENE])
    assert len(checked) == once > 0


def test_matrices_are_kept_but_let_go_before_their_file_is_opened_again(load, folder, monkeypatch):
    """Windows cannot replace a file that is still mapped."""
    encoder = load(precision="fast")
    made, int8 = [], encoder.combined.text.cpu.int8
    for prompt in ("a cat", SCENE):
        encoder.encode([prompt])
        made.append(weakref.ref(next(iter(int8.matrices.values())).values))
    assert made[0]() is made[1]() is not None

    alive, read = [], prepared.PreparedFile._read
    monkeypatch.setattr(
        prepared.PreparedFile, "_read", lambda *a: alive.append(made[0]() is not None) or read(*a)
    )
    [path] = folder.glob("*.safetensors")
    os.utime(path, (1, 1))
    encoder.encode(["a dog"])
    assert alive == [False] and int8.matrices


@posix
def test_weights_overwritten_while_they_are_prepared_leave_no_file(
    encode, folder, tmp_path, monkeypatch
):
    path, prepare = standins.write_qwen(tmp_path / "overwritten"), Int8Matrix.prepare
    monkeypatch.setattr(
        Int8Matrix, "prepare", lambda each: start_overwriting(path) or prepare(each)
    )
    with pytest.raises(GlyphEncoderError, match=r"^overwritten .* Reload the encoder"):
        encode(qwen=path)
    assert not list(folder.glob("*.safetensors"))


def test_an_interrupted_preparation_leaves_nothing(encode, folder, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Int8Matrix, "prepare", interrupt)
    with pytest.raises(KeyboardInterrupt):
        encode()
    assert {path.name for path in folder.iterdir()} <= {"lock"}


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


def test_a_result_that_fell_back_is_not_served_as_fast(encode, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(prepared, "LIMIT_BYTES", 1000)
        fell_back = encode(cache_dir=tmp_path)
        assert encode(cache_dir=tmp_path).cached
    fast = encode(cache_dir=tmp_path)
    assert not fast.cached and not torch.equal(fast.text, fell_back.text)
    assert torch.equal(fast.text, encode().text)


@pytest.mark.parametrize("ending", ["Gulls circle the mast.", "", "It rains. " * 9], ids=len)
def test_an_edit_computes_only_what_follows_the_shared_prefix(load, passes, ending):
    encoder = load(precision="fast")
    encoder.encode([SCENE + "Fog lies on the water."])
    encoder.encode(["Something else in between."])
    [edited] = encoder.encode([SCENE + ending])
    assert passes["qwen"][-1] <= edited.text.shape[1] - 70
    [fresh] = load(precision="fast").encode([SCENE + ending])
    assert relative_error(edited.text, fresh.text) < 0.02


@pytest.mark.parametrize("kernels", ["plain torch"], indirect=True)
def test_other_precisions_compute_the_whole_edit_in_plain_torch(load, passes, kernels):
    encoder = load()
    encoder.encode([SCENE + "Fog."])
    [edited] = encoder.encode([SCENE + "Rain."])
    assert passes["qwen"][-1] == edited.text.shape[1]


def test_prefixes_are_bounded_and_keep_contexts_apart():
    kept, made = (
        PrefixCache(),
        [Prefix(torch.full((3, 1), n), torch.empty(0)) for n in range(3)],
    )
    kept.recent.limit_bytes = 2 * made[0].size
    for first in (0, 1):
        kept.put(kept.recent, "plain", (first, 7, 8), made[first])
    assert kept.longest("plain", (0, 7, 9)).hidden.tolist() == [[0], [0]]
    assert kept.longest("with a LoRA", (0, 7, 8)) is None
    kept.put(kept.recent, "plain", (2, 7, 8), made[2])
    found = [kept.get(kept.recent, "plain", (n, 7, 8)) for n in range(3)]
    assert found == [made[0], None, made[2]]
