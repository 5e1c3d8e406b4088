import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from glyph_encoder.__main__ import main
from glyph_encoder.corpus.sources import BadRow, Notice, Row, SourceOptions, read_source, records
from glyph_encoder.devtools.standins import write_byt5, write_qwen


@dataclass
class Reading:
    rows: list
    bad: list
    notices: list

    @property
    def prompts(self):
        return [row.prompt for row in self.rows]


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def listed(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def no_region(monkeypatch):
    """As on a server, wherever the tests run."""
    monkeypatch.setattr(records, "own_region", lambda: None)


@pytest.fixture
def read(tmp_path):
    """Read a path, or some content saved under a name."""

    def read(source, content=None, **options):
        path = tmp_path / source
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        events = list(read_source(path, SourceOptions(**options)))
        return Reading(*([e for e in events if type(e) is kind] for kind in (Row, BadRow, Notice)))

    return read


@pytest.fixture
def make_tree(tmp_path):
    def make_tree(files):
        for name, content in files.items():
            path = tmp_path / "tree" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "tree"

    return make_tree


@pytest.fixture(scope="session")
def encoder_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus-weights")
    return write_qwen(folder / "qwen.safetensors"), write_byt5(folder / "byt5.safetensors")


@pytest.fixture
def out(tmp_path) -> Path:
    return tmp_path / "out"


@pytest.fixture
def encode_arguments(encoder_files, out):
    def encode_arguments(source, *flags):
        qwen, byt5 = encoder_files
        parts = ["encode", source, "--qwen", qwen, "--byt5", byt5, "--out", out, "--device", "cpu"]
        return [str(part) for part in (*parts, *flags)]

    return encode_arguments


@pytest.fixture
def command(capsys):
    def command(*arguments):
        return Run(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return command


@pytest.fixture
def encode(command, encode_arguments):
    return lambda source, *flags: command(*encode_arguments(source, *flags))
