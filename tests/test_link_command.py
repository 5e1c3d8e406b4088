"""`glyph-encoder link`, and the command run from a folder that was only dropped in."""

import os
import subprocess
import sys

import pytest

from glyph_encoder.__main__ import main
from glyph_encoder.devtools.links import ROOT, link_pack


@pytest.fixture
def custom_nodes(tmp_path):
    folder = tmp_path / "Portable & 便携" / "ComfyUI" / "custom_nodes"
    folder.mkdir(parents=True)
    return folder


def test_linking_again_by_another_name_makes_no_second_pack(custom_nodes, capsys):
    for named in (custom_nodes.parent, custom_nodes, custom_nodes.parent.parent):
        assert main(["link", str(named)]) == 0
    [link] = custom_nodes.iterdir()
    assert link.samefile(ROOT)
    assert capsys.readouterr().out.count("already there") == 2


def test_another_copy_is_left_alone(custom_nodes, capsys):
    (custom_nodes / "glyph-encoder").mkdir()
    (custom_nodes / "glyph-encoder" / "mine.txt").touch()
    assert main(["link", str(custom_nodes.parent)]) == 2
    assert "Move it out" in capsys.readouterr().err
    assert (custom_nodes / "glyph-encoder" / "mine.txt").exists()


def test_a_folder_that_is_no_comfyui_is_refused(tmp_path, capsys):
    assert main(["link", str(tmp_path)]) == 2
    assert "no custom_nodes" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "arguments", "status", "said"),
    [
        ([], ["inspect", 'A sign: "SALE"'], 0, "1. SALE"),
        (["-I"], ["cache", "info"], 0, os.path.join("ComfyUI", "user", "__cache")),  # noqa: PTH118
        (["-I", "-S"], ["inspect", "a"], 2, "Use the Python that runs ComfyUI"),
        ([], ["encode", "prompts.txt", "--ray"], 2, "need an install"),
    ],
)
def test_the_command_runs_from_its_folder(custom_nodes, flags, arguments, status, said):
    pack = link_pack(custom_nodes, "glyph-encoder-0.1.0 (1)")
    unset = ("PYTHONPATH", "COMFYUI_DIR", "GLYPH_ENCODER_CACHE_DIR")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, *flags, pack, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, encoding="utf-8")
    assert (done.returncode, said in done.stdout + done.stderr) == (status, True), done
