import enum
import errno
import hashlib
import json
import math
import os
import re
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glyph_encoder.text_encoders.conditioning_file import (
    FORMAT,
    ConditioningExistsError,
    ConditioningFileError,
    load_conditioning,
    save_conditioning,
    verify,
)

VERSION_1 = Path(__file__).parent / "data" / "conditioning_v1.safetensors"


def sample():
    """What the file of version 1 holds."""
    options = {
        "pooled_output": None,
        "conditioning_byt5small": torch.arange(6.0).reshape(1, 2, 3) / 4,
        "area": ("percentage", 0.5, 1),
        "end": math.inf,
        "nested": {1: [True, "招牌", b"\x00\xff"]},
        "phase": torch.tensor([1 + 2j], dtype=torch.complex128),
    }
    second = torch.ones(1, 1, 4, dtype=torch.bfloat16)
    return [[torch.arange(8.0).reshape(1, 2, 4), options], [second, {}]]


def exactly(value):
    """A form in which `==` also compares types, order and bits."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
        return value.dtype, value.shape, flat.view(torch.uint8).tolist()
    if isinstance(value, dict):
        return dict, [exactly(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), repr(value)


def holding(value):
    return [[torch.zeros(1, 1, 2), {"value": value}]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "招牌 1.safetensors"


def assert_round_trip(path, conditioning):
    save_conditioning(path, conditioning, overwrite=True)
    assert exactly(load_conditioning(path)) == exactly(conditioning)


def test_version_1_is_still_read_and_written(path):
    assert exactly(load_conditioning(VERSION_1)) == exactly(sample())
    save_conditioning(path, sample())
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_the_safetensors_library_reads_it():
    tensors = safetensors.torch.load_file(VERSION_1)
    assert torch.equal(tensors["0.text"], sample()[0][0])
    assert torch.equal(
        tensors["0.conditioning_byt5small"], sample()[0][1]["conditioning_byt5small"]
    )


def test_the_checksum_is_the_documented_one():
    content = VERSION_1.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    stated = header["__metadata__"].pop("sha256")
    canonical = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
    assert hashlib.sha256(canonical + content[end:]).hexdigest() == stated


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "int64",
        "int32",
        "int16",
        "int8",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "bool",
        "complex32",
        "complex64",
        "complex128",
    ],
)
def test_tensors_of_every_dtype(path, dtype, shape):
    values = torch.arange(1.0, math.prod(shape) + 1).reshape(shape)
    assert_round_trip(path, holding(values.to(getattr(torch, dtype))))


def test_shared_strided_and_tracked_tensors(path):
    base = torch.arange(12.0).reshape(3, 4)
    complex_base = torch.complex(base, base)
    views = [base, base, base.T, base[1], base[:, ::2], base[0, 0].expand(5), base[:1, :1].T]
    views += [complex_base.conj(), complex_base.conj().imag, base.clone().requires_grad_()]
    assert_round_trip(path, holding(views))


def test_keys_that_would_name_the_same_tensor(path):
    keys = ["text", "a b", "a_b", 1, "1", "\ud800"]
    options = {key: torch.tensor(index) for index, key in enumerate(keys)}
    assert_round_trip(path, [[torch.ones(1), options]])


scalars = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary()
values = st.recursive(
    scalars | st.floats(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(scalars | st.sampled_from(["tensor", "tuple", "dict", "float"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(values)
def test_plain_values(tmp_path_factory, value):
    assert_round_trip(tmp_path_factory.getbasetemp() / "plain.safetensors", holding(value))


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"control": object()}, "[0][1]['value']['control'] is of type object"),
        (enum.IntEnum("Mode", "A").A, "is of type Mode"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "without data"),
        (cycle(), "['value'] contains itself"),
    ],
)
def test_what_cannot_be_stored_is_named(path, value, named):
    with pytest.raises(ConditioningFileError, match=re.escape(named)):
        save_conditioning(path, holding(value))
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize("value", [None, torch.ones(1), [torch.ones(1), {}], [[torch.ones(1)]]])
def test_other_things_are_not_conditioning(path, value):
    with pytest.raises(ConditioningFileError, match="list of"):
        save_conditioning(path, value)


def failing_with(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("hard_links", [True, False])
def test_nothing_is_overwritten_unless_asked(path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr(os, "link", failing_with(errno.EPERM))
    save_conditioning(path, holding(1))
    with pytest.raises(ConditioningExistsError):
        save_conditioning(path, holding(2))
    assert load_conditioning(path)[0][1] == {"value": 1}
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    save_conditioning(path, holding(1))
    monkeypatch.setattr(os, "fsync", failing_with(errno.ENOSPC))
    with pytest.raises(ConditioningFileError, match="No space"):
        save_conditioning(path, holding(2), overwrite=True)
    assert load_conditioning(path)[0][1] == {"value": 1}
    assert list(path.parent.iterdir()) == [path]


def test_loaded_tensors_do_not_depend_on_the_file(path):
    save_conditioning(path, sample())
    loaded = load_conditioning(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert exactly(loaded) == exactly(sample())


def test_every_changed_or_missing_byte_is_noticed(path):
    content = VERSION_1.read_bytes()
    assert verify(VERSION_1)
    for index, byte in enumerate(content):
        for damaged in (
            content[:index],
            content[:index] + bytes([byte ^ 1]) + content[index + 1 :],
        ):
            path.write_bytes(damaged)
            assert not verify(path), index


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not a glyph-encoder conditioning"),
        (VERSION_1.read_bytes().replace(b'"version":"1"', b'"version":"2"'), "version 2.*Update"),
        (VERSION_1.read_bytes()[:-1], "checksum"),
        (FORMAT.dumps({}, {"conditioning": '[[{"tensor":"x"},{"dict":[]}]]'}), "not describe"),
        (FORMAT.dumps({}, {"conditioning": "7"}), "not describe"),
    ],
    ids=["missing", "web page", "model", "newer", "cut short", "tensor missing", "no list"],
)
def test_unusable_files_are_explained(path, content, message):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConditioningFileError, match=message) as raised:
        load_conditioning(path)
    assert path.name in str(raised.value)
