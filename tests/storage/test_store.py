import errno
import hashlib
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glyph_encoder import GlyphEncoderError
from glyph_encoder.text_encoders.cache.store import DiskStore

ROOM_FOR_THREE = 14_000  # An entry of `value` takes about 4,300 bytes.


def key(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def value(number):
    return {"text": torch.full((1000,), float(number))}


def fill(store, numbers):
    for number in numbers:
        store.put(key(number), value(number))


def file_of(store, number):
    [path] = store.folder.rglob(f"{key(number)}.safetensors")
    return path


def held(store):
    """Which entries are on disk, found without using them."""
    return {path.stem for path in store.folder.rglob("*.safetensors")}


def keys(*numbers):
    return set(map(key, numbers))


@pytest.fixture
def store(tmp_path):
    return DiskStore(tmp_path / "缓存 1", ROOM_FOR_THREE)


def test_a_hit_has_the_same_bits_after_a_restart(store):
    base = torch.randn(8, 8)
    tensors = {"text": base, "view": base.T[::2], "half": base.bfloat16()}
    store.put(key(0), tensors)
    hit = DiskStore(store.folder).get(key(0))
    torch.testing.assert_close(hit, tensors, rtol=0, atol=0)
    torch.testing.assert_close(safetensors.torch.load_file(file_of(store, 0)), hit, rtol=0, atol=0)


def test_only_a_write_makes_the_folder(store):
    assert store.get(key(0)) is None
    assert store.info().entries == 0
    assert store.clear().files == 0
    assert not store.folder.exists()


@pytest.mark.parametrize("bad", ["", "../ab", "AB", "ab\n"])
def test_keys_are_hex(store, bad):
    with pytest.raises(ValueError, match="hex"):
        store.get(bad)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=8, max_size=25))
def test_the_least_recently_used_goes_first(tmp_path_factory, steps):
    store = DiskStore(tmp_path_factory.mktemp("lru"), ROOM_FOR_THREE)
    recent = []
    for is_put, number in steps:
        if is_put:
            fill(store, [number])
        else:
            assert (store.get(key(number)) is not None) == (number in recent)
        if is_put or number in recent:
            recent = [*(other for other in recent if other != number), number][-3:]
        assert held(store) == keys(*recent)


def test_an_entry_over_the_limit_evicts_nothing(store):
    fill(store, [0])
    store.put(key(1), {"text": torch.zeros(ROOM_FOR_THREE)})
    assert held(store) == keys(0)


def test_a_lowered_limit_applies_at_the_next_write(store):
    fill(store, range(3))
    fill(DiskStore(store.folder, 5000), [3])
    assert held(store) == keys(3)


def test_the_environment_sets_the_limit(tmp_path, monkeypatch):
    monkeypatch.delenv("GLYPH_ENCODER_CACHE_GB", raising=False)
    assert DiskStore(tmp_path).limit_bytes == 2_000_000_000
    monkeypatch.setenv("GLYPH_ENCODER_CACHE_GB", "0.5")
    assert DiskStore(tmp_path).limit_bytes == 500_000_000
    assert DiskStore(tmp_path, 7).limit_bytes == 7
    for bad in ("lots", "-1", "nan", "inf"):
        monkeypatch.setenv("GLYPH_ENCODER_CACHE_GB", bad)
        with pytest.raises(GlyphEncoderError, match="GLYPH_ENCODER_CACHE_GB"):
            DiskStore(tmp_path)


@pytest.mark.parametrize("damage", ["empty", "cut", "bit", "swapped"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(store, damage):
    fill(store, [0, 1])
    content = file_of(store, 0).read_bytes()
    damaged = {
        "empty": b"",
        "cut": content[:-4],
        "bit": content[:-1] + bytes([content[-1] ^ 1]),
        "swapped": file_of(store, 1).read_bytes(),
    }
    file_of(store, 0).write_bytes(damaged[damage])
    assert store.get(key(0)) is None
    fill(store, [0])
    assert torch.equal(store.get(key(0))["text"], value(0)["text"])


def test_the_ledger_of_an_earlier_release_is_ignored(store, caplog):
    fill(store, range(3))
    (store.folder / "entries" / "ledger.sqlite").write_bytes(b"SQLite format 3\0 cut off")
    fill(store, [3])
    assert held(store) == keys(1, 2, 3)
    assert not caplog.records


def test_the_folder_can_be_deleted_while_in_use(store):
    fill(store, range(3))
    shutil.rmtree(store.folder)
    fill(store, [3])
    assert held(store) == keys(3)


def test_a_full_store_is_listed_seldom_and_never_passes_its_limit(tmp_path, monkeypatch):
    store, listings, scan = DiskStore(tmp_path, 320 * 4300), [], DiskStore._scan
    fill(store, range(320))
    monkeypatch.setattr(DiskStore, "_scan", lambda self: listings.append(1) or scan(self))
    assert DiskStore(tmp_path).get(key(319)) is not None and not listings
    for number in range(320, 360):
        fill(store, [number])
        assert sum(status.st_size for _, status in scan(store)) <= store.limit_bytes
    assert 1 <= len(listings) <= 5
    assert keys(*range(60, 360)) <= held(store)


def test_an_unusable_folder_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    for _ in range(2):
        store = DiskStore(tmp_path / "file" / "cache")
        fill(store, range(2))
        assert store.get(key(0)) is None
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_costs_one_warning_and_no_entry(store, monkeypatch, caplog, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    fill(store, [0])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail)
        fill(store, range(1, 9))
        assert store.get(key(0)) is not None
    assert len(caplog.records) == 1
    assert not list(store.folder.rglob("*.partial"))
    fill(store, [1, 2])
    assert held(store) == keys(0, 1, 2)


def refuse_to_delete(monkeypatch, paths):
    """As Windows does while a file is open or mapped."""
    unlink = Path.unlink

    def guarded(path, **options):
        if path in paths:
            raise PermissionError(errno.EACCES, "in use")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", guarded)


def test_eviction_passes_over_files_in_use(store, monkeypatch):
    fill(store, range(3))
    refuse_to_delete(monkeypatch, [file_of(store, 0)])
    fill(store, [3])
    assert held(store) == keys(0, 2, 3)
    refuse_to_delete(monkeypatch, [file_of(store, 2), file_of(store, 3)])
    fill(store, [4])
    assert held(store) == keys(0, 2, 3)


def test_clear_names_files_in_use(store, monkeypatch):
    fill(store, range(3))
    refuse_to_delete(monkeypatch, [file_of(store, 1)])
    cleared = store.clear()
    assert (cleared.files, cleared.refused) == (2, {file_of(store, 1): "in use"})


def test_other_files_are_never_counted_or_deleted(store):
    names = [f"{key(0)}.safetensors", "prepared/notes.txt", "entries/ab/mine.partial"]
    names += ["entries/ab/model.safetensors", "entries/ab/cd12.safetensors"]
    others = [store.folder / name for name in names]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(ROOM_FOR_THREE))
        os.utime(path, (1, 1))
    fill(store, range(6))
    assert store.info().entries == 3
    assert store.clear().files == 3
    assert all(path.exists() for path in others)


def test_prepared_weights_are_outside_the_limit_but_cleared(store):
    store.prepared_folder.mkdir(parents=True)
    (store.prepared_folder / f"{key(9)}.safetensors").write_bytes(bytes(20_000))
    fill(store, range(4))
    info = store.info()
    assert (info.entries, info.prepared_files, info.prepared_bytes) == (3, 1, 20_000)
    assert store.clear().freed_bytes == info.entry_bytes + 20_000
    assert held(store) == set()


def start(script, store):
    preamble = f"""
import os, pathlib, random, sys, torch
from glyph_encoder.text_encoders.cache.store import DiskStore
store = DiskStore(sys.argv[1], {store.limit_bytes})
"""
    command = [sys.executable, "-c", preamble + script, store.folder]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=store.folder.parent, text=True, **pipes)


SHARING = """
print("ready", flush=True)
generator = random.Random(input())
for step in range(300):
    number = generator.randrange(16, 26)
    hit = store.get(f"{number:x}")
    if hit is None:
        store.put(f"{number:x}", {"text": torch.full((1000,), float(number))})
    else:
        assert hit["text"].eq(number).all()
    if step == 100:
        store.clear()
"""


def test_processes_share_a_folder(store):
    processes = [start(SHARING, store) for _ in range(3)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for seed, process in enumerate(processes):
        print(seed, file=process.stdin, flush=True)
    for process in processes:
        _, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        assert "cannot write" not in errors
    fill(store, range(3))
    assert held(store) == keys(0, 1, 2)


STOPS_IN_MID_WRITE = """
def stop(partial, path):
    os.truncate(partial, 2000)
    print("writing", flush=True)
    input()
pathlib.Path.replace = stop
store.put("abcd", {"text": torch.zeros(1000)})
"""


def test_a_writer_killed_in_mid_write_leaves_no_trace(store):
    fill(store, [0])
    with start(STOPS_IN_MID_WRITE, store) as process:
        assert process.stdout.readline() == "writing\n"
        process.kill()
    [partial] = store.folder.rglob("*.partial")
    fill(store, [0])
    assert partial.exists()  # as far as anyone can tell, it is still being written
    os.utime(partial, (1, 1))
    assert store.get("abcd") is None
    assert store.get(key(0)) is not None
    fill(store, [1, 2])
    assert held(store) == keys(0, 1, 2)
    assert not list(store.folder.rglob("*.partial"))
