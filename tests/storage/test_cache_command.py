import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from glyph_encoder.__main__ import main
from glyph_encoder.devtools.links import link_pack
from glyph_encoder.text_encoders.cache.store import DiskStore


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    for name in ("COMFYUI_DIR", "GLYPH_ENCODER_CACHE_DIR", "GLYPH_ENCODER_CACHE_GB"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))


@pytest.fixture
def comfyui(tmp_path):
    (tmp_path / "ComfyUI" / "custom_nodes").mkdir(parents=True)
    return tmp_path / "ComfyUI"


@pytest.fixture
def store(comfyui):
    store = DiskStore(comfyui / "user" / "__cache" / "glyph_encoder")
    store.put("ab", {"text": torch.zeros(250_000)})
    store.prepared_folder.mkdir()
    (store.prepared_folder / "cd.safetensors").write_bytes(bytes(3000))
    return store


def test_info_then_clear(store, capsys):
    assert main(["cache", "info", "--dir", str(store.folder)]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Entries:          1 (1.0 MB of 2.0 GB)",
        "Prepared weights: 1 (3.0 kB)",
    ]
    assert main(["cache", "clear", "--dir", str(store.folder)]) == 0
    assert "2 (1.0 MB)" in capsys.readouterr().out
    assert not list(store.folder.rglob("*.safetensors"))


@pytest.mark.parametrize("clue", ["dir", "cache variable", "host variable", "inside", "portable"])
def test_it_finds_the_cache(store, comfyui, clue, monkeypatch, capsys):
    if clue == "cache variable":
        monkeypatch.setenv("GLYPH_ENCODER_CACHE_DIR", str(store.folder))
    elif clue == "host variable":
        monkeypatch.setenv("COMFYUI_DIR", str(comfyui))
    elif clue != "dir":
        monkeypatch.chdir(comfyui / "custom_nodes" if clue == "inside" else comfyui.parent)
    assert main(["cache", "info", *(["--dir", str(comfyui)] if clue == "dir" else [])]) == 0
    assert f"{store.folder}\n" in capsys.readouterr().out


def test_a_pack_in_custom_nodes_finds_its_host(store, comfyui):
    link_pack(comfyui / "custom_nodes")
    environment = {**os.environ, "PYTHONPATH": str(comfyui / "custom_nodes")}
    command = [sys.executable, "-m", "glyph_encoder", "cache", "info"]
    output = subprocess.check_output(command, env=environment, encoding="utf-8")
    assert f"{store.folder}\n" in output


def test_without_a_clue_it_says_how_to_name_the_cache(capsys):
    assert main(["cache", "clear"]) == 2
    assert "--dir" in capsys.readouterr().err


def test_a_file_in_use_is_reported(store, monkeypatch, capsys):
    unlink = Path.unlink

    def refuse_prepared(path, **options):
        if path.parent == store.prepared_folder:
            raise PermissionError(errno.EACCES, "Access is denied")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse_prepared)
    assert main(["cache", "clear", "--dir", str(store.folder)]) == 1
    errors = capsys.readouterr().err
    assert "cd.safetensors: Access is denied" in errors
    assert "Close ComfyUI" in errors
    assert store.get("ab") is None
