import json
import sys

import pytest

from glyph_encoder.corpus.errors import SourceError

RECORDS = [
    {"ID": n, "Prompt": f'Sign "{n}" ' + "x" * 50, "file_name": f"{n}.png"} for n in range(2000)
]
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        f"// exported\n{LINES}".replace("}", "},"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
    ],
    ids=["lines", "comment and commas", "array", "indented array"],
)
def test_json_in_any_wrapping(read, content):
    reading = read("a.jsonl", content)
    assert [(r.id, r.prompt, r.media) for r in reading.rows] == [
        (str(r["ID"]), r["Prompt"], r["file_name"]) for r in RECORDS
    ]
    assert not reading.bad


def test_bad_json_lines_are_reported_by_line(read):
    lines = ['{"text": "a"}', '{"text": ', "[1]", '{"text": 5}', "{}", r'{"text": "\ud83d"}', '"b"']
    reading = read("a.jsonl", "\n".join(lines))
    assert reading.prompts == ["a", "b"]
    assert [bad.where for bad in reading.bad] == [f"a.jsonl, line {n}" for n in range(2, 7)]


def test_an_array_that_breaks_off_is_refused(read):
    with pytest.raises(SourceError, match="line 3"):
        read("a.json", '[\n{"text": "a"},\n{"text": "b')


def test_nested_fields(read):
    content = '{"meta": {"caption": "inner"}, "tags": ["first", "second"]}'
    assert read("a.jsonl", content).prompts == ["inner"]
    assert read("a.jsonl", column="tags.1").prompts == ["second"]
    with pytest.raises(SourceError, match=r"'meta\.caption', 'tags\.0'"):
        read("a.jsonl", column="tags")


def test_captions_beside_media(read, make_tree):
    files = {
        **{"b/2.JPG": "", "b/2.TXT": 'A sign, "OPEN"\r\nat night\r\n'.encode("utf-16")},
        **{"a.v1.png": "", "a.v1.txt": "\ufeff A cat\n", "c.mp4": "", "c.mp4.txt": "A film"},
        **{"empty.png": "", "empty.txt": "", "lone.png": "", "._a.txt": b"\0\5", ".git/x.txt": "x"},
    }
    reading = read(make_tree(files))
    assert [(r.id, r.prompt, r.media) for r in reading.rows] == [
        ("a.v1", "A cat", "a.v1.png"),
        ("c", "A film", "c.mp4"),
        ("b/2", 'A sign, "OPEN"\nat night', "b/2.JPG"),
    ]
    assert [bad.where for bad in reading.bad] == ["empty.txt"]
    assert [notice.where for notice in reading.notices] == ["lone.png"]


def test_a_field_chooses_sidecars_over_captions(read, make_tree):
    sidecar = json.dumps({"short": "Cat", "long": "A grey cat"})
    tree = make_tree({"a.png": "", "a.txt": "plain", "a.json": sidecar, "b.png": "", "b.json": "{"})
    assert read(tree).prompts == ["plain"]
    reading = read(tree, column="long")
    assert (reading.prompts, reading.bad[0].where) == (["A grey cat"], "b.json")


def test_a_folder_per_class(read, make_tree):
    names = ["zebra/1.png", "sea_lion/deep/2.mp4", "{label}/1.png", "{label}/1.jpg", "README.txt"]
    tree = make_tree(dict.fromkeys(names, "x"))
    rows = read(tree, template='A {words} named "{label}" {sic}').rows
    assert [(r.id, r.class_id, r.prompt) for r in rows] == [
        ("sea_lion/deep/2", 0, 'A sea lion named "sea_lion" {sic}'),
        ("zebra/1", 1, 'A zebra named "zebra" {sic}'),
        ("{label}/1.jpg", 2, 'A {label} named "{label}" {sic}'),
        ("{label}/1.png", 2, 'A {label} named "{label}" {sic}'),
    ]
    assert read(tree).prompts[1] == "a photo of a zebra"
    with pytest.raises(SourceError, match="needs"):
        read(tree, template="a photo")


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")
def test_a_link_back_up_the_tree_is_followed_once(read, make_tree):
    tree = make_tree({"a/1.txt": "A cat"})
    (tree / "a" / "loop").symlink_to(tree)
    assert read(tree).prompts == ["A cat"]


@pytest.mark.parametrize("form", ["```json\n{%s}\n```", "// by hand\n{%s}", "{%s,\n}"])
def test_debris_around_a_sidecar_is_passed_over_but_not_inside_its_text(read, make_tree, form):
    prompt = 'A sign "http://a,]" and ```'
    tree = make_tree({"a.png": "", "a.json": form % f'"caption": {json.dumps(prompt)}'})
    assert read(tree).prompts == [prompt]


def test_padding_is_dropped_and_control_characters_are_reported(read):
    reading = read("a.jsonl", '{"text": " A cat\\u0000"}\n{"text": "\\u001b[32mA dog"}\n')
    assert reading.prompts == ["A cat", "\x1b[32mA dog"]
    assert [notice.where for notice in reading.notices] == ["a.jsonl, line 2"]
