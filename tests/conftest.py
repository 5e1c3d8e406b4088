"""Make the checkout importable as `glyph_encoder`, here and in child processes."""

import atexit
import gc
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# With torch and transformers loaded, each search for cycles walks a million objects.
gc.set_threshold(100_000)

_links = runpy.run_path(str(Path(__file__).parent.parent / "devtools" / "links.py"))
_folder = tempfile.mkdtemp(prefix="glyph-tests-")
_links["link_pack"](Path(_folder))
atexit.register(shutil.rmtree, _folder, ignore_errors=True)
sys.path.insert(0, _folder)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_folder, os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_fails: the GPU is meant to fail in it")


@pytest.fixture
def no_gpu_fault(request, monkeypatch):
    """An encode steps down after a GPU's error, which would hide a fault of the GPU runner."""
    from glyph_encoder.text_encoders.gpu.card import Card

    causes, describe = [], Card.describe
    monkeypatch.setattr(Card, "describe", lambda card, it: causes.append(it) or describe(card, it))
    yield
    assert bool(causes) == bool(request.node.get_closest_marker("gpu_fails")), causes
