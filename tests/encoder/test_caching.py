import os
import shutil
from dataclasses import replace

import pytest
import safetensors
import torch

import glyph_encoder as ge
from glyph_encoder.devtools import standins, trained
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.overwriting import start_overwriting
from glyph_encoder.text_encoders.cache import keys
from glyph_encoder.text_encoders.cache.results import ResultCache
from glyph_encoder.text_encoders.cache.store import DiskStore
from glyph_encoder.text_encoders.cpu import compiled
from glyph_encoder.text_encoders.engine.caching import encode_cached
from glyph_encoder.text_encoders.engine.decoder import DecoderEngine
from glyph_encoder.text_encoders.engine.request import Request
from glyph_encoder.text_encoders.models.decoder import Decoder
from glyph_encoder.text_encoders.models.t5 import T5
from glyph_encoder.text_encoders.prompt import get_target
from glyph_encoder.text_encoders.weights import open_encoders

PROMPT = 'A marzipan sign that says "OPEN"'


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def encode(load, cache):
    """Each call is a restart: a new encoder on the same cache."""
    return lambda prompt=PROMPT, **options: load(cache_dir=cache, **options).encode([prompt])[0]


def files(cache):
    return list(cache.glob("entries/*/*.safetensors"))


@pytest.mark.parametrize("precision", ["balanced", "exact", "fast"])
def test_a_hit_has_the_bits_of_the_miss_and_runs_nothing(encode, int8, passes, precision):
    miss = encode(precision=precision)
    before = {name: len(rows) for name, rows in passes.items()}
    hit = encode(precision=precision)
    assert (miss.cached, hit.cached) == (False, True)
    assert torch.equal(hit.text, miss.text) and torch.equal(hit.glyphs, miss.glyphs)
    assert {name: len(rows) for name, rows in passes.items()} == before


def test_rewording_reuses_byt5_after_a_restart(encode, load, passes):
    encode()
    passes["qwen"].clear()
    reworded = encode('A neon "OPEN" at night')
    assert passes == {"qwen": [len(reworded.tokens.qwen_ids)], "byt5": [14]}
    assert not reworded.cached
    assert "hit for ByT5 only" in reworded.report()
    assert torch.equal(reworded.text, load().encode(['A neon "OPEN" at night'])[0].text)


@pytest.mark.parametrize(
    "change",
    [{"precision": "exact"}, {"target": "qwen_image"}, {"storage": "fp16"}, {"device": "auto"}],
    ids=str,
)
def test_another_option_misses(encode, change):
    encode()
    assert "Qwen" not in encode(**change).status.hits


def test_the_same_ids_at_another_layer_miss(encode):
    by_hand = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nA cat<|im_end|>"
    first, second = encode(by_hand), encode(by_hand, target="qwen_image")
    assert first.tokens.qwen_ids == second.tokens.qwen_ids
    assert not second.cached


def test_the_same_file_with_another_rope_or_epsilon_misses(qwen_in, cache):
    """ComfyUI's configuration decides them, and it gives one file another for each type."""
    weights, _ = open_encoders([qwen_in("bf16")])
    family, rows = weights.family, torch.ones(3, weights.size["width"])

    def encoded(**settings):
        model = Decoder(replace(weights, family=replace(family, **settings)))
        engine = DecoderEngine(model, "exact", cache)
        return encode_cached(
            engine,
            [Request(rows.cumsum(1).cumsum(0).sin())],
            get_target("qwen_image").taps,
            trained._host(None),
            ResultCache(DiskStore(cache)),
        )[0]

    first = encoded()
    assert encoded().status.cached
    for settings in ({"epsilon": 0.1}, {"rope": replace(family.rope, base=10.0)}):
        other = encoded(**settings)
        assert not other.status.cached and relative_error(other.rows, first.rows) > 1e-3


def test_new_arithmetic_misses(encode, monkeypatch):
    encode()
    monkeypatch.setattr(keys, "ARITHMETIC_VERSION", keys.ARITHMETIC_VERSION + 1)
    again = encode()
    assert not again.status.hits


@pytest.mark.parametrize("kind", ["qwen", "byt5"])
def test_a_file_replaced_under_the_same_name_and_date_misses(encode, tmp_path, kind):
    write = getattr(standins, f"write_{kind}")
    path = write(tmp_path / "weights.safetensors")
    first = encode(**{kind: path})
    other = write(tmp_path / "other", seed=1)
    shutil.copystat(path, other)
    other.replace(path)
    second = encode(**{kind: path})
    assert second.status.hits == ("ByT5" if kind == "qwen" else "Qwen",)
    changed = "text" if kind == "qwen" else "glyphs"
    assert not torch.equal(getattr(first, changed), getattr(second, changed))


def test_a_file_that_changes_after_loading_is_noticed_even_on_a_hit(load, cache, tmp_path):
    path = standins.write_qwen(tmp_path / "changing.safetensors")
    encoder = load(qwen=path, cache_dir=cache)
    encoder.encode([PROMPT])
    os.utime(path, (1, 1))
    with pytest.raises(ge.GlyphEncoderError, match=r"changing\.safetensors"):
        encoder.encode([PROMPT])


def test_a_single_encode_finds_a_result_of_a_batch_only_where_the_bits_are_equal(
    encode, load, cache, kernels
):
    prompts = [PROMPT, 'another "ONE"']
    load(cache_dir=cache).encode(prompts)
    assert all(result.cached for result in load(cache_dir=cache).encode(prompts))
    alone = encode()
    assert alone.status.hits == ("Qwen", "ByT5") * (compiled.why_not() is None)
    [fresh] = load().encode([PROMPT])
    assert torch.equal(alone.text, fresh.text) and torch.equal(alone.glyphs, fresh.glyphs)


def test_damaged_entries_are_recomputed(encode, cache):
    first = encode()
    for path in files(cache):
        content = bytearray(path.read_bytes())
        content[-9] ^= 1
        path.write_bytes(content)
    second = encode()
    assert not second.cached and torch.equal(first.text, second.text)
    assert encode().cached


def test_the_cache_holds_only_the_conditioning_and_only_its_owner_reads_it(encode, cache):
    """Neither the prompt nor its token ids."""
    result = encode()
    assert sorted(path for path in cache.rglob("*") if path.is_file()) == sorted(files(cache))
    sizes = []
    for path in files(cache):
        with safetensors.safe_open(path, "pt") as entry:
            assert entry.metadata().keys() == {"format", "version", "key", "sha256"}
            assert entry.metadata()["key"] == path.stem and len(bytes.fromhex(path.stem)) == 32
            sizes.append(entry.get_tensor("0.text").nbytes)
        assert path.stat().st_size < sizes[-1] + 1000
        assert os.name == "nt" or not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077
    assert sorted(sizes) == sorted([result.text.nbytes, result.glyphs.nbytes])


@pytest.mark.skipif(os.name == "nt", reason="writes into a mapped file")
@pytest.mark.parametrize("precision", ["balanced", "fast"])
@pytest.mark.parametrize(
    ("model", "number", "kept"),
    [(Decoder, 1, 0), (T5, 1, 1)],
    ids=["prompt", "lettering"],
)
def test_weights_overwritten_in_mid_pass_give_an_error_and_nothing_is_kept(
    load, int8, in_mid_pass, cache, tmp_path, precision, model, number, kept
):
    kind = "qwen" if model is Decoder else "byt5"
    path = getattr(standins, f"write_{kind}")(tmp_path / "overwritten")
    encoder = load(**{kind: path}, cache_dir=cache, precision=precision)

    in_mid_pass(model, [number], lambda: start_overwriting(path))
    with pytest.raises(ge.GlyphEncoderError, match=r"^overwritten .* Reload the encoder"):
        encoder.encode([PROMPT])
    assert len(files(cache)) == kept  # those of the passes before


def replace_with(make):
    def damage(path):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        make(path)

    return damage


DAMAGE = {
    "cut": lambda path: path.is_file() and os.truncate(path, max(path.stat().st_size - 100, 0)),
    "a file": replace_with(lambda path: path.write_bytes(b"\xff" * 300)),
    "a folder": replace_with(lambda path: (path / "inner").mkdir(parents=True)),
    "a broken link": replace_with(lambda path: path.symlink_to("nowhere/at all")),
    "a pipe": replace_with(lambda path: os.mkfifo(path)),
}


@pytest.mark.skipif(os.name == "nt", reason="makes links and pipes, and cuts a mapped file")
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victims", ["entries/*/*", "prepared/*", "entries/*", "*"])
def test_no_damage_to_the_folder_fails_an_encode(load, int8, encode, cache, victims, damage):
    running = load(cache_dir=cache, precision="fast")
    [first] = running.encode([PROMPT])
    for path in list(cache.glob(victims)):
        DAMAGE[damage](path)
    for found in (running.encode([PROMPT, "a cat"])[0], encode(precision="fast")):
        assert relative_error(found.text, first.text) < 0.03  # it may have run as balanced
        assert relative_error(found.glyphs, first.glyphs) < 1e-4


def test_a_cache_that_cannot_be_written_costs_one_warning(encode, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert not encode().cached and not encode().cached
    assert caplog.text.count("cannot write to its cache") == 1
