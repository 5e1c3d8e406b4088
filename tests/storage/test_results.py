"""Large results are written behind the encode."""

import threading

import torch

from glyph_encoder.text_encoders.cache import results
from glyph_encoder.text_encoders.cache.keys import Route
from glyph_encoder.text_encoders.cache.results import ResultCache, finish_writing
from glyph_encoder.text_encoders.cache.store import DiskStore

ROUTE = Route("cpu", False, False, False)


def test_nobody_waits_for_a_slow_disk_until_too_much_is_unwritten(tmp_path, monkeypatch):
    disk, put = threading.Event(), DiskStore.put
    monkeypatch.setattr(DiskStore, "put", lambda *given: disk.wait(60) and put(*given))
    monkeypatch.setattr(results, "_MOST_UNWRITTEN_BYTES", 3_000_000)
    cache, rows = ResultCache(DiskStore(tmp_path)), torch.ones(1, 500, 1000)
    finish_writing()
    for key in "ab":
        cache.put(key, ROUTE, [[rows, {"pooled_output": None}]])
    rows.zero_()  # as the caller may
    assert cache.store.info().entries == 0
    threading.Timer(0.05, disk.set).start()
    cache.put("c", ROUTE, [[rows, {}]])
    assert disk.is_set()
    other = ResultCache(DiskStore(tmp_path))  # finds even what is still being written
    assert other.has("c", [ROUTE])
    [[found, extras]], _ = other.get("b", [ROUTE])
    assert found.eq(1).all() and extras == {"pooled_output": None}


def test_what_no_file_can_hold_is_not_cached(tmp_path):
    cache = ResultCache(DiskStore(tmp_path))
    cache.put("a", ROUTE, [[torch.ones(1), {"made by": object()}]])
    assert cache.get("a", [ROUTE]) is None
