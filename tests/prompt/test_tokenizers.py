"""Both tokenizers against transformers'. tests/host compares with ComfyUI's vocabulary files."""

import base64
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer, Qwen2Tokenizer

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools import build_vocabulary
from glyph_encoder.text_encoders.prompt import byt5, vocabulary
from glyph_encoder.text_encoders.prompt.rules import get_rules

# Small alphabets make the repeats in which the order of merges matters.
texts = st.one_of(
    st.text(max_size=60),
    st.text("ab", max_size=60),
    st.text(" \t\r\n-='sS1", max_size=60),
    st.text("etaoinshr 的一是不の한яé\u0301😀", max_size=60),
)


@pytest.fixture(scope="module")
def merges():
    return vocabulary.read_merges(vocabulary.DATA_FOLDER)


@pytest.fixture(scope="module")
def qwen_oracle(merges):
    pairs = [tuple(line.split(" ")) for line in merges]
    tokens = [*sorted(build_vocabulary.byte_letters().values()), *map("".join, pairs)]
    return Qwen2Tokenizer(vocab={token: id_ for id_, token in enumerate(tokens)}, merges=pairs)


@pytest.fixture(scope="module")
def byt5_oracle():
    return ByT5Tokenizer()


@settings(max_examples=400)
@given(text=texts)
@example(text="山高水长" * 500 + " " * 1000 + "a" * 1001)
def test_qwen_equals_transformers(qwen_oracle, text):
    ids = vocabulary.encode_text(text)
    assert ids == qwen_oracle.encode(text, split_special_tokens=True)
    assert vocabulary.decode_text(ids) == qwen_oracle.decode(ids)


@given(text=texts)
def test_byt5_equals_transformers(byt5_oracle, text):
    expected = byt5_oracle.encode(text, split_special_tokens=True)
    assert byt5.encode(text, get_rules("standard")) == expected


@given(st.lists(st.sampled_from(["a", "é", "<", ">", "<pad>", "<unk>", "<extra_id_7>"])))
def test_byt5_control_tokens_equal_transformers(byt5_oracle, pieces):
    text = "".join(pieces)
    assert byt5.encode(text, get_rules("vendor")) == byt5_oracle.encode(text)


def test_the_vocabulary_ends_where_the_control_tokens_begin(merges):
    assert 256 + len(set(merges)) == 151_643


def test_the_builder_recovers_the_merges_from_ranked_tokens(merges):
    letters = build_vocabulary.byte_letters()
    byte_of = {letter: byte for byte, letter in letters.items()}
    tokens = [*sorted(byte_of), *(line.replace(" ", "") for line in merges[:3000])]
    source = b"\n".join(
        b"%s %d" % (base64.b64encode(bytes(map(byte_of.get, token))), rank)
        for rank, token in enumerate(tokens)
    )
    assert build_vocabulary.merge_lines(source) == merges[:3000]


@pytest.fixture
def copied_merges(tmp_path):
    return shutil.copytree(vocabulary.DATA_FOLDER, tmp_path / "data") / "merges.txt"


def test_a_checkout_with_windows_line_ends_is_accepted(copied_merges, merges):
    copied_merges.write_bytes("".join(f"{line}\r\n" for line in merges).encode())
    assert vocabulary.read_merges(copied_merges.parent) == merges


def test_a_damaged_or_missing_vocabulary_is_refused(copied_merges):
    copied_merges.write_bytes(copied_merges.read_bytes()[:-20])
    with pytest.raises(GlyphEncoderError, match=r"merges\.txt does not match its checksum"):
        vocabulary.read_merges(copied_merges.parent)
    copied_merges.unlink()
    with pytest.raises(GlyphEncoderError, match=r"cannot be read.*Reinstall"):
        vocabulary.read_merges(copied_merges.parent)


def test_tokenizing_imports_nothing_heavy(tmp_path):
    code = "import sys, glyph_encoder; glyph_encoder.tokenize('a'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "tokenizers" in modules
    assert not {"torch", "transformers", "comfy"} & set(modules)


def test_threads_that_arrive_together_build_one_tokenizer(merges, monkeypatch):
    builders = []

    def slowly(_):
        builders.append(threading.get_ident())
        time.sleep(0.1)  # long enough for all the others to arrive
        return merges

    monkeypatch.setattr(vocabulary, "read_merges", slowly)
    vocabulary._build.cache_clear()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(vocabulary.encode_text, ["Hello world"] * 8)) == [[9707, 1879]] * 8
    assert len(builders) == 1
