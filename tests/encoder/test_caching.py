import os
import shutil

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders.cache import keys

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
def test_a_hit_has_the_bits_of_the_miss_and_runs_nothing(encode, passes, precision):
    miss = encode(precision=precision)
    before = {name: len(rows) for name, rows in passes.items()}
    hit = encode(precision=precision)
    assert (miss.cached, hit.cached) == (False, True)
    assert torch.equal(hit.text, miss.text) and torch.equal(hit.glyphs, miss.glyphs)
    assert {name: len(rows) for name, rows in passes.items()} == before


def test_rewording_reuses_byt5_and_the_template_after_a_restart(encode, load, passes):
    encode()
    passes["qwen"].clear()
    reworded = encode('A neon "OPEN" at night')
    assert passes == {"qwen": [reworded.text.shape[1]], "byt5": [14]}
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
    assert not encode(**change).text_cached


def test_the_same_ids_at_another_layer_miss(encode):
    by_hand = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>user\nA cat<|im_end|>"
    first, second = encode(by_hand), encode(by_hand, target="qwen_image")
    assert first.tokens.qwen_ids == second.tokens.qwen_ids
    assert not second.cached


def test_new_arithmetic_misses(encode, monkeypatch):
    encode()
    monkeypatch.setattr(keys, "ARITHMETIC_VERSION", keys.ARITHMETIC_VERSION + 1)
    again = encode()
    assert not again.text_cached and not again.glyphs_cached


@pytest.mark.parametrize("kind", ["qwen", "byt5"])
def test_a_file_replaced_under_the_same_name_and_date_misses(encode, tmp_path, kind):
    write = getattr(standins, f"write_{kind}")
    path = write(tmp_path / "weights.safetensors")
    first = encode(**{kind: path})
    other = write(tmp_path / "other", seed=1)
    shutil.copystat(path, other)
    other.replace(path)
    second = encode(**{kind: path})
    assert (second.text_cached, second.glyphs_cached) == (kind != "qwen", kind != "byt5")
    changed = "text" if kind == "qwen" else "glyphs"
    assert not torch.equal(getattr(first, changed), getattr(second, changed))


def test_a_file_that_changes_after_loading_is_noticed_even_on_a_hit(load, cache, tmp_path):
    path = standins.write_qwen(tmp_path / "changing.safetensors")
    encoder = load(qwen=path, cache_dir=cache)
    encoder.encode([PROMPT])
    os.utime(path, (1, 1))
    with pytest.raises(ge.GlyphEncoderError, match=r"changing\.safetensors"):
        encoder.encode([PROMPT])


def test_a_single_encode_never_finds_a_result_of_a_batch(encode, load, cache):
    prompts = [PROMPT, 'another "ONE"']
    load(cache_dir=cache).encode(prompts)
    assert all(result.cached for result in load(cache_dir=cache).encode(prompts))
    alone = encode()
    assert not alone.text_cached and not alone.glyphs_cached


def test_damaged_entries_are_recomputed(encode, cache):
    first = encode()
    for path in files(cache):
        content = bytearray(path.read_bytes())
        content[-9] ^= 1
        path.write_bytes(content)
    second = encode()
    assert not second.cached and torch.equal(first.text, second.text)
    assert encode().cached


def test_entries_hold_no_prompt_text(encode, cache):
    encode()
    assert len(files(cache)) == 3  # the template, Qwen's result and ByT5's
    for path in filter(lambda path: path.is_file(), cache.rglob("*")):
        assert b"marzipan" not in path.read_bytes() and b"OPEN" not in path.read_bytes()


def test_a_cache_that_cannot_be_written_costs_one_warning(encode, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert not encode().cached and not encode().cached
    assert caplog.text.count("cannot write to its cache") == 1
