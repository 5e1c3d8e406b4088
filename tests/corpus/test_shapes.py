"""Files as people and programs really save them lose no prompt."""

import datetime
import json
import sys
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from glyph_encoder.corpus.errors import SourceError
from glyph_encoder.corpus.sources import Row, SourceOptions, cells, json_values, read_pasted

CASES = Path(__file__).parent.joinpath("data", "prompt_files.jsonl").read_text(encoding="utf-8")
TWO = ["a red fox", 'A sign, "OPEN"']
FRAME = pd.DataFrame({"id": ["a", "b"], "prompt": TWO})
RECORDS = [{"caption": text} for text in TWO]


@pytest.mark.parametrize("case", [*map(json.loads, CASES.splitlines())], ids=lambda c: c["name"])
def test_each_kind_gives_its_prompts_or_is_refused(command, tmp_path, case):
    (path := tmp_path / case["name"]).write_bytes(case["content"].encode(case["encoding"]))
    run = command("encode", path, "--dry-run", "--list", *case["flags"])
    assert run.status == (0 if case["prompts"] else 2)
    assert [entry["prompt"] for entry in run.listed] == (case["prompts"] or [])


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "values",
    [
        [{"name": "Set", "description": "My posters", "items": TWO}],
        [{"description": "My posters", "tags": ["red fox"], "prompts": TWO}],
        [{"info": {"description": "x"}, "images": [{"id": 1}], "annotations": RECORDS}],
        [{"text": "About this set", "prompts": TWO}],
        [{"caption": "About this set", "data": RECORDS}],
        [{"result": {"rows": RECORDS}}],
        [{"train": RECORDS[:1], "test": RECORDS[1:]}],
        [{"description": "One", "prompts": TWO[:1]}, {"description": "Two", "prompts": TWO[1:]}],
        [RECORDS[:1], RECORDS[1:]],
        [TWO[:1], [], TWO[1:]],
        [{"fox": RECORDS[0], "sign": RECORDS[1]}],
        [{"fox.png": TWO[0], "sign.png": TWO[1]}],
        [{"fox.png": TWO}],
        [{"1.png": RECORDS[0]}, {"2.png": RECORDS[1]}],
        [{"image": "a.png", "captions": TWO}],
        [FRAME.to_dict("list")],
        *([json.loads(FRAME.to_json(orient=o))] for o in ("columns", "index", "split", "table")),
    ],
    ids=lambda values: json.dumps(values)[:40],
)
def test_json_shapes(read, name, indent, values):
    reading = read(name, "\n".join(json.dumps(value, indent=indent) for value in values))
    assert (reading.prompts, reading.bad) == (TWO, [])


def test_what_stands_beside_a_list_is_told(read):
    [notice] = read("a.json", json.dumps({"description": "Mine", "prompts": TWO})).notices
    assert "'description'" in notice.message
    [notice] = read("a.json", '{"1.png": "a", "2.png": "b", "1.png": "c"}').notices
    assert "'1.png'" in notice.message


def test_keys_become_ids_and_media(read):
    rows = read("a.json", json.dumps({"a/1.png": RECORDS[0], "2": RECORDS[1]})).rows
    assert [(row.id, row.media) for row in rows] == [("a/1.png", "a/1.png"), ("2", None)]


def test_a_record_with_a_list_in_it_stays_one_record(read):
    line = json.dumps({"description": "A street", "words": [{"text": "STOP"}]})
    assert read("a.jsonl", f"{line}\n{line}\n").prompts == ["A street"] * 2
    reading = read("a.json", json.dumps({"prompt": "A", "texts": TWO}))
    assert (reading.prompts, "'texts'" in reading.notices[0].message) == (["A"], True)
    assert read("a.json", json.dumps({"captions": TWO}), column="captions.1").prompts == TWO[1:]


@pytest.mark.parametrize("line", ["[fox:cat:0.5] in snow", '["A", "B"] on doors', "{red|blue} car"])
def test_a_prompt_may_begin_with_a_bracket(read, line):
    assert read("a.txt", f"{line}\n---\nA cat\n").prompts == [line, "A cat"]


def test_values_are_whole_across_the_ends_of_chunks(read, monkeypatch):
    content = "```json\n[\n" + "".join(f'"cat {n}", // no. {n}\n' for n in range(40)) + "]\n```\n"
    for size in range(16, 32):
        monkeypatch.setattr(json_values, "_CHUNK_CHARACTERS", size)
        rows = read("a.json", content).rows
        assert [(r.where, r.prompt) for r in rows] == [
            (f"a.json, line {n + 3}", f"cat {n}") for n in range(40)
        ]


def test_joined_tables_may_order_their_columns_differently(read):
    reading = read("a.csv", "id,prompt\n1,A cat\n\ufeffPrompt,ID\nA dog,2\n")
    assert [(row.id, row.prompt) for row in reading.rows] == [("1", "A cat"), ("2", "A dog")]
    assert [notice.where for notice in reading.notices] == ["a.csv, line 3"]


def test_pipes_cut_a_row_only_after_ids(read):
    with pytest.raises(SourceError, match="--format text"):
        read("a.csv", "1girl | solo | 8k\nred_hair | portrait | 4k\n")
    assert read("a.csv", format="pipe").prompts == ["8k", "4k"]
    assert read("a.csv", "LJ001-0001|A cat\nb.png|A dog\n").prompts == ["A cat", "A dog"]


def test_a_name_before_a_phrase_is_an_id(read):
    assert read("a.csv", "red_fox|A red fox\ncat|A cat\n").prompts == ["A red fox", "A cat"]


def test_a_markdown_table_under_a_heading(read):
    content = "# Posters\n\n| id | prompt |\n|:--|--:|\n| 1 | A fox |\n"
    assert read("a.md", content).prompts == ["A fox"]


def test_a_broken_first_line_costs_one_row(read):
    reading = read("a.jsonl", '{"text": "a",\n{"text": "b"}\n')
    assert (reading.prompts, len(reading.bad)) == (["b"], 1)


def test_two_languages_are_a_choice(read):
    with pytest.raises(SourceError, match="'prompt_en' or 'prompt_zh'"):
        read("a.csv", "prompt_en,prompt_zh\nA cat,猫\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,control_path\n" + "A cat,\n" * 200 + "Make it red,c.png\n"),
        ("a.jsonl", '{"text": "A cat"}\n' * 200 + '{"text": "Red", "control_path_0": "c.png"}'),
        ("a.jsonl", '{"text": "A cat"}\n' * 200 + '{"text": "Red", "edit_image": ["c.png"]}'),
    ],
    ids=["csv", "musubi", "list"],
)
def test_a_row_with_a_control_image_is_refused(read, name, content):
    reading = read(name, content)
    assert reading.prompts == ["A cat"] * 200
    assert "control image ('c.png')" in reading.bad[0].message


def test_unclosed_marks_are_followed_a_bounded_number_of_times(monkeypatch):
    calls = []
    follow = cells._prose_end
    monkeypatch.setattr(cells, "_prose_end", lambda *a: calls.append(1) or follow(*a))
    [record] = cells.split_records([(1, 'a "b,' * 2000)], ",", "auto")
    assert len(record.cells) == 2001
    assert len(calls) < 10


def test_control_characters_never_reach_the_terminal(command, tmp_path):
    evil = "\x1b[2J\x9b\x07\u202e"
    row = json.dumps({"id": evil, "prompt": f'A sign "{evil}', "split": evil})
    (path := tmp_path / "a.jsonl").write_text(f"{row}\n{row}\n")
    listing = command("encode", path, "--dry-run", "--list")
    runs = [listing, command("inspect", f'A sign "A{evil}B"'), command("check", tmp_path / evil)]
    assert not set("\x1b\x9b\x07\u202e") & set("".join(run.out + run.err for run in runs))
    assert listing.listed[0]["id"] == evil


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("id\tprompt\r\n1\tA cat, grey\r\n", ["A cat, grey"]),
        ("id, prompt\n1, A cat\n", ["A cat"]),
        ("prompt\nA cat\n", ["A cat"]),
        ("a sign, text, 8k\nA cat", ["a sign, text, 8k", "A cat"]),
    ],
)
def test_pasted_text(text, prompts):
    events = read_pasted(text, SourceOptions())
    assert [event.prompt for event in events if isinstance(event, Row)] == prompts


def test_a_workbook_gives_every_sheet_or_says_why_not(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Autumn posters"])
    sheets = {
        "Sheet": [[], ["ID", "Prompt"], [1.0, '"OPEN"'], [], [2, "Two_x000D_\nlines"], [3, "=A1"]],
        "Notes": [["To do"]],
        "More": [["prompt"], [datetime.date(2026, 5, 1)], [0.1 + 0.2]],
        "Old": [["prompt"], ["hidden"]],
    }
    for title, rows in sheets.items():
        sheet = book[title] if title in book else book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    reading = read("a.xlsx", region="US")
    assert reading.prompts == ['"OPEN"', "Two\nlines", "2026-05-01", "0.3"]
    assert [row.id for row in reading.rows] == ["1", "2", None, None]
    assert [bad.where for bad in reading.bad] == ["a.xlsx, Sheet, row 7"]
    places = [notice.where for notice in reading.notices]
    assert places == ["a.xlsx", "a.xlsx, Notes", "a.xlsx, Old", "a.xlsx, Sheet, row 3"]


def test_a_header_pasted_again_in_another_order_is_followed(read, tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "prompt"], ["a", "A cat"], ["Prompt", "ID"], ["A dog", "b"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [(row.id, row.prompt) for row in read("a.xlsx").rows] == [("a", "A cat"), ("b", "A dog")]


def test_a_workbook_that_states_too_small_a_size_is_read_whole(read, tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as old,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new,
    ):
        assert b'ref="A1:B3"' in old.read("xl/worksheets/sheet1.xml")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:B3"', b'ref="A1:B2"'))
    assert read("b.xlsx").prompts == TWO


def test_parquet_with_pictures_in_it(read, tmp_path):
    FRAME.assign(image=[b"\x89PNG", b"\xff"]).to_parquet(tmp_path / "a.parquet")
    rows = read("a.parquet").rows
    assert [(r.id, r.prompt, r.media) for r in rows] == [("a", TWO[0], None), ("b", TWO[1], None)]


@pytest.mark.parametrize(
    ("name", "module"), [("a.xlsx", "openpyxl"), ("a.parquet", "pyarrow.parquet")]
)
def test_a_damaged_file_and_a_missing_library_are_explained(read, monkeypatch, name, module):
    with pytest.raises(SourceError, match="is damaged"):
        read(name, "id,prompt\n")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SourceError, match=f"pip install {module.partition('.')[0]}$"):
        read(name)


def test_a_windows_csv_names_the_library_that_is_missing(read, monkeypatch, tmp_path):
    (tmp_path / "a.csv").write_bytes("prompt\na café\n".encode("cp1252"))
    monkeypatch.setitem(sys.modules, "chardet", None)
    with pytest.raises(SourceError, match=r"pip install chardet$"):
        read("a.csv")
