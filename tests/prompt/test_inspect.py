import io
import json
import os
import subprocess
import sys

import pytest

from glyph_encoder.__main__ import main


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        assert main(["inspect", *arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_the_report_shows_lettering_counts_and_notices(inspect):
    assert inspect('A (red:1.3) 27" monitor showing "HELLO"').splitlines() == [
        "Target: hunyuan_image (standard rules)",
        "Lettering:",
        "  1. HELLO",
        'ByT5 input: Text "HELLO". ',
        "Qwen tokens: 19 (maker's limit 1,000), after 34 of the template",
        "ByT5 tokens: 15 (maker's limit 128)",
        "Notice: Weights such as (red:1.3) are read as plain text by these encoders. "
        "Use words for emphasis.",
    ]


def test_the_report_says_why_there_is_no_lettering(inspect):
    assert "Lettering: none\n" in inspect("A kite")
    assert "Qwen-Image has no ByT5 input" in inspect('A kite "UP"', "--target", "qwen_image")


def test_json_holds_the_recorded_ids(inspect, vendor_cases):
    [case] = (case for case in vendor_cases if case["id"] == "hunyuan_video_15/zh_quote")
    options = ("--target", case["target"], "--rules", "vendor", "--json")
    assert json.loads(inspect(case["prompt"], *options)) == {
        **{key: case[key] for key in ("target", "qwen_ids", "crop", "glyph_text", "byt5_ids")},
        "rules": "vendor",
        "reads_lettering": True,
        "lettering": ["清风徐来"],
        "qwen_tokens": len(case["qwen_ids"]) - case["crop"],
        "qwen_limit": 1000,
        "byt5_tokens": len(case["byt5_ids"]),
        "byt5_limit": 256,
        "notices": [],
        "quotes": [{"text": "清风徐来", "left_out": None}],
    }


@pytest.mark.parametrize(("entries", "expected"), [(["A", "B"], ["A", "B"]), ([""], [])])
def test_the_lettering_option_replaces_the_quotes(inspect, entries, expected):
    options = [word for entry in entries for word in ("--lettering", entry)]
    assert json.loads(inspect('A kite "UP"', "--json", *options))["lettering"] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_equals_an_argument(inspect, pipe, encoding):
    pipe("A menu “Crème\r\nbrûlée”\r\n".encode(encoding))
    assert inspect("-", "--json") == inspect("A menu “Crème\nbrûlée”", "--json")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param("Crème".encode("cp1252"), "not UTF-8", id="legacy"),
        pytest.param(b"a" * 500_000, "limit of 100,000", id="long"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(pipe, capsys, data, message):
    pipe(data)
    assert main(["inspect", "-"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_lettering_prints_on_a_legacy_console(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-m", "glyph_encoder", "inspect", "看板に「営業中」"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert "1. 営業中" in output.decode()
