import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from glyph_encoder.corpus.errors import SourceError

PROMPTS = ['A sign that says "OPEN", at night', "A café; red door", '"SALE"', "Two\nlines", "A cat"]


def spreadsheet(prompts=PROMPTS, header=("id", "prompt", "label"), **dialect):
    text = io.StringIO()
    rows = [(number, prompt, "poster") for number, prompt in enumerate(prompts, 1)]
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "clean": spreadsheet(),
    "semicolons": spreadsheet(delimiter=";"),
    "tabs": spreadsheet(delimiter="\t"),
    "pipes": spreadsheet(delimiter="|"),
    "all quoted": spreadsheet(quoting=csv.QUOTE_ALL),
    "all quoted tabs": spreadsheet(quoting=csv.QUOTE_ALL, delimiter="\t"),
    "old Mac line ends": spreadsheet(lineterminator="\n").replace("\n", "\r"),
    "header in capitals": spreadsheet(header=(" ID", "Prompt ", "LABEL")),
    "title": "Prompts,,\n,,\n" + spreadsheet(),
    "title with commas": "Posters, spring, final\n" + spreadsheet(delimiter=";"),
    "export details": "Exported,2025\nBy,design\n" + spreadsheet(),
    "separator hint": "sep=;\n" + spreadsheet(delimiter=";"),
    "blank rows": spreadsheet().replace("poster\r\n", "poster\r\n\r\n  \r\n,,\r\n"),
    "trailing delimiters": spreadsheet().replace("poster\r", "poster,\r"),
    "code fence": f"```csv\n{spreadsheet()}```\n",
    "decomposed accents": spreadsheet().replace("é", "e\u0301"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_saved_table_reads_like_a_clean_one(read, content):
    reading = read("prompts.CSV", content)
    assert [(r.id, r.prompt, r.label) for r in reading.rows] == [
        (str(number), prompt, "poster") for number, prompt in enumerate(PROMPTS, 1)
    ]
    assert not reading.bad


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab ",;\n\\', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_wrote_comes_back(read, prompts, delimiter, quoting):
    content = spreadsheet(prompts, delimiter=delimiter, quoting=quoting)
    assert read("prompts.csv", content).prompts == prompts


TYPED = [
    '"OPEN" on a door',
    'A sign that says "Hello, world" in red',
    '"SALE"',
    '"An unclosed mark',
    'A 27" monitor',
    '"YES" and "NO"',
    '"Yes, please" on a mug',
]


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.tsv", "id\tprompt\tlabel\n", "{}\t{}\tx\n"),
        ("a.csv", "id,prompt,label\n", "{},{},x\n"),
        ("a.csv", "id;prompt\n", "{};{}\n"),
        ("a.csv", "prompt\n", "{1}\n"),
        ("metadata.csv", "", "{}|{}\n"),
        ("metadata.csv", "", "{}|raw text|{}\n"),
        ("a.txt", "", "{1}\n"),
    ],
)
def test_typed_quotation_marks_are_lettering(read, name, header, row):
    reading = read(name, header + "".join(row.format(*pair) for pair in enumerate(TYPED)))
    assert reading.prompts == TYPED
    assert not reading.bad


def test_an_unclosed_mark_does_not_pair_with_one_in_a_later_row(read):
    assert read("a.tsv", 'id\ttext\n1\t"Open\n2\tA 12"\n').prompts == ['"Open', 'A 12"']


@pytest.mark.parametrize("cell", ['"A sign: "OPEN", at night"', r'"A sign: \"OPEN\", at night"'])
def test_a_cell_wrapped_by_hand_loses_only_its_wrapping(read, cell):
    assert read("a.csv", f"id,prompt,label\n1,{cell},x\n").prompts == ['A sign: "OPEN", at night']


def test_doubtful_marks_are_reported_and_a_flag_decides(read):
    content = 'id\tprompt\n1\t"OPEN"\n2\tA cat\n'
    reading = read("a.tsv", content)
    assert reading.prompts[0] == '"OPEN"'
    assert "--quoting csv" in reading.notices[0].message
    assert read("a.tsv", content, quoting="csv").prompts[0] == "OPEN"
    assert read("a.csv", content.replace("\t", ","), quoting="none").prompts[0] == '"OPEN"'


def test_excel_quotes_commas_in_its_unicode_text(read):
    content = 'ID\tPrompt\r\n1\t"A cat, asleep"\r\n2\t"A dog, awake"\r\n3\tA fox\r\n'
    assert read("a.txt", content.encode("utf-16")).prompts == [
        "A cat, asleep",
        "A dog, awake",
        "A fox",
    ]


def test_a_tag_named_text_is_no_header(read):
    reading = read("metadata.csv", "a|1girl, text, image\nb|text\nc|sky, caption\n")
    assert [row.id for row in reading.rows] == ["a", "b", "c"]
    with pytest.raises(SourceError, match="--no-header"):
        read("tags.csv", "a,sky\nb,text\nc,sea\n")


def test_a_pipe_in_every_prompt_does_not_make_a_pipe_file(read):
    assert read("a.csv", "id,prompt\n1,a | b\n2,c | d\n3,e | f\n").prompts[0] == "a | b"


def test_bad_rows_name_their_line_and_the_rest_go_on(read):
    reading = read("a.csv", 'id,prompt,label\n1,"a\nb",x\n2,c, d,x\n3\n4,,x\n5,e\n')
    assert reading.prompts == ["a\nb", "e"]
    assert [bad.where for bad in reading.bad] == [f"a.csv, line {n}" for n in (4, 5, 6)]


def test_bare_commas_stay_in_a_last_column_with_a_notice(read):
    reading = read("a.csv", "id,prompt\n1,A cat, asleep\n")
    assert reading.prompts == ["A cat, asleep"]
    assert reading.notices[0].where == "a.csv, line 2"


@pytest.mark.parametrize("header", ["id,prompt,caption", "id,english,french"])
def test_a_doubtful_column_lists_the_columns(read, header):
    content = f"{header}\n1,first,second\n"
    names = header.split(",")
    with pytest.raises(SourceError, match="--column.*" + ".*".join(names)):
        read("a.csv", content)
    assert read("a.csv", content, column=names[2].upper()).prompts == ["second"]
    assert read("a.csv", content, column="2").prompts == ["first"]


def test_a_negative_prompt_is_no_rival(read):
    assert read("a.csv", "Negative Prompt,Prompt\nblurry,A cat\n").prompts == ["A cat"]


def test_tables_without_a_header(read):
    [row] = read("a.csv", "7;A cat, asleep\n", has_header=False).rows
    assert (row.id, row.prompt) == ("7", "A cat, asleep")
    prompts = ["A cat, asleep", "A dog"]
    assert read("a.csv", "\n".join(prompts), has_header=False).prompts == prompts
    assert read("a.csv", "A cat,7\n", has_header=False, column="1").prompts == ["A cat"]


def test_ids_lose_a_point_only_if_all_have_one(read):
    assert [r.id for r in read("a.csv", "id,text\n1.0,a\n2.0,b\n").rows] == ["1", "2"]
    assert [r.id for r in read("a.csv", "id,text\n1.0,a\n1.1,b\n").rows] == ["1.0", "1.1"]


def test_marks_that_no_csv_writer_would_add_are_not_removed_in_silence(read):
    assert "--quoting none" in read("a.csv", 'id,prompt\n1,"OPEN"\n2,A cat\n').notices[0].message
    assert not read("a.csv", 'id,prompt\n1,"A dog"\n2,"A cat"\n').notices


def test_a_pipe_at_the_end_of_every_row_adds_no_column(read):
    content = "".join(f"{n}|raw|Cat {n}|\n" for n in range(100)) + "x|raw|A dog\ny|A fox\n"
    assert read("metadata.csv", content).prompts[-3:] == ["Cat 99", "A dog", "A fox"]
    reading = read("metadata.csv", "a|raw|A cat\nb|raw|\n")
    assert (reading.prompts, reading.bad[0].where) == (["A cat"], "metadata.csv, line 2")
