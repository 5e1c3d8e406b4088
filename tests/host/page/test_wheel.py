"""A wheel, installed away from the checkout, gives the command and the whole pack."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from glyph_encoder import __version__
from glyph_encoder.devtools.graphs import encoding, node
from glyph_encoder.devtools.links import ROOT
from glyph_encoder.devtools.server import start_server

NOT_SOURCE = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
NOT_SHIPPED = {
    "benchmarks",
    "devtools",
    "docs",
    "tests",
    "CHANGELOG.md",
    "LICENSE",
    "Makefile",
    "README.md",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `source`, a copy to build from, and `site`, where its wheel is installed."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)
    shutil.copytree(folder / "source", folder / "building")
    pip, offline = [sys.executable, "-m", "pip", "-qq"], ["--no-deps", "--no-index"]
    build = [*pip, "wheel", *offline, "--no-build-isolation", folder / "building"]
    subprocess.run(build, cwd=folder, check=True)
    wheel = folder / f"glyph_encoder-{__version__}-py3-none-any.whl"
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", wheel], check=True)
    return folder


def command(folder, *arguments):
    script = shutil.which("glyph-encoder", path=folder / "site" / "bin")
    variables = {**os.environ, "PYTHONPATH": str(folder / "site")}
    subprocess.run([script, *arguments], cwd=folder, env=variables, check=True)


def files_in(root):
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_holds_all_of_the_product_and_nothing_else(folder):
    product = {path for path in files_in(folder / "source") if path.parts[0] not in NOT_SHIPPED}
    assert files_in(folder / "site" / "glyph_encoder") == product


def test_a_plain_install_brings_what_comfyui_manager_does(folder):
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    listed = {Requirement(line) for line in lines if not line.startswith("#")}
    [installed] = importlib.metadata.distributions(path=[str(folder / "site")])
    assert listed <= set(map(Requirement, installed.requires))
    assert set(installed.metadata.get_all("Provides-Extra")) == {"ray", "tables"}
    by_name = {each.name: each for each in listed}
    assert by_name["gguf"].marker is None and not by_name["llvmlite"].specifier
    machines = [("win32", "AMD64"), ("linux", "x86_64"), ("darwin", "arm64"), ("darwin", "x86_64")]
    assert [
        by_name["llvmlite"].marker.evaluate({"sys_platform": system, "platform_machine": machine})
        for system, machine in machines
    ] == [True, True, True, False]  # there is no wheel for an Intel Mac


def test_the_installed_command_encodes(folder, qwen_file, byt5_file):
    (folder / "prompts.txt").write_text('A sign: "SALE"\n', encoding="utf-8")
    command(folder, "encode", "prompts.txt", "--qwen", qwen_file, "--byt5", byt5_file, "--out", "o")
    row = json.loads((folder / "o" / "manifest.jsonl").read_text(encoding="utf-8"))
    assert row["prompt"] == 'A sign: "SALE"'
    assert (folder / "o" / row["file"]).is_file()


def test_one_step_adds_the_install_to_a_comfyui(folder, qwen_file, byt5_file):
    base = folder / "ComfyUI"
    (base / "custom_nodes").mkdir(parents=True)
    command(folder, "link", base)
    assert (base / "custom_nodes" / "glyph-encoder").samefile(folder / "site" / "glyph_encoder")

    (base / "models" / "text_encoders").mkdir(parents=True)
    for path in (qwen_file, byt5_file):
        os.link(path, base / "models" / "text_encoders" / path.name)
    with start_server(base, pack_name=None) as server:
        graph = encoding(qwen_file.name, byt5_file.name, 'A sign: "SALE"')
        run = server.run({**graph, "show": node("PreviewAny", source=["positive", 1])})
        assert "1. SALE" in run.outputs["show"]["text"][0]
        assert "/extensions/glyph-encoder/preview.js" in server.get("/extensions")
        assert "GlyphTextEncode" in server.get("/i18n")["zh"]["nodeDefs"]
        assert b"lettering" in server.read("/extensions/glyph-encoder/docs/GlyphTextEncode.md")
        template = "/api/workflow_templates/glyph-encoder/HunyuanImage%202.1%20poster.json"
        assert server.get(template)["nodes"]
