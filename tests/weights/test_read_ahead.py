import ctypes
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from glyph_encoder.text_encoders.files import read_ahead
from glyph_encoder.text_encoders.files.mapping import WeightFile, place_of
from glyph_encoder.text_encoders.files.residency import is_in_memory

MB = 1 << 20


def until(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a test evict a file.")
def test_a_cold_file_comes_into_memory_untouched(tmp_path):
    with (path := tmp_path / "weights").open("wb") as stream:
        stream.write(os.urandom(8 * MB))
        os.fsync(stream.fileno())
    file = WeightFile(path, use_mmap=True)
    tensors = [file.tensor(at * MB + 2, 3 * MB, torch.uint8, (3 * MB,)) for at in (4, 0)]
    assert place_of(tensors[0]) == (path.resolve(), 4 * MB + 2) and not place_of(torch.ones(9))
    with path.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if is_in_memory(tensors):
        pytest.skip("This file system keeps everything in memory.")
    with read_ahead.reading_ahead(tensors):
        assert until(lambda: is_in_memory(tensors))


def test_it_keeps_within_its_window_skips_what_has_passed_and_ends(monkeypatch):
    tensors, read, before = (
        torch.zeros(20, 100, dtype=torch.uint8).unbind(),
        set(),
        threading.active_count(),
    )
    monkeypatch.setattr(read_ahead, "is_in_memory", lambda _: False)
    monkeypatch.setattr(read_ahead, "_WINDOW", 300)
    monkeypatch.setattr(
        read_ahead, "_prefetch", lambda at, _: read.add((at - tensors[0].data_ptr()) // 100)
    )
    with read_ahead.reading_ahead(tensors) as reached:
        assert until(lambda: read == {0, 1, 2})
        reached(tensors[10])
        assert until(lambda: read >= {10, 11, 12})
    assert not read & {*range(5, 10), *range(13, 20)} and threading.active_count() == before


def test_windows_is_asked_for_whole_pages(monkeypatch):
    monkeypatch.setattr(read_ahead, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "windll", windll := mock.Mock(), raising=False)
    read_ahead._prefetch(5 * MB + 10, 100)
    _, count, entry, flags = windll.kernel32.PrefetchVirtualMemory.call_args.args
    assert (count.value, list(entry), flags) == (1, [5 * MB, 110], 0)
