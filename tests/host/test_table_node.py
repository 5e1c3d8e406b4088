"""Glyph Prompts From Table, in a real server."""

import re

import openpyxl
import pytest

from glyph_encoder import GlyphEncoderError
from glyph_encoder.corpus.sources import records
from glyph_encoder.devtools.graphs import encoding, node
from glyph_encoder.nodes.table import GlyphPromptsFromTable, preview
from glyph_encoder.nodes.table_rows import MAX_ROWS

TEMPLATE = 'A box labelled "{name}" under a sign "SALE"'


def shown(server, graph, source):
    run = server.run({**graph, "show": node("PreviewAny", source=source)})
    assert run.error is None
    return run.outputs["show"]["text"]


@pytest.fixture
def graph(qwen_file, byt5_file):
    graph = encoding(qwen_file.name, byt5_file.name, "")
    graph["table"] = node("GlyphPromptsFromTable", text='name\n27" TV\n{x}\n', template=TEMPLATE)
    graph["batch"] = node("GlyphTextEncodeBatch", clip=["clip", 0], text=["table", 0])
    graph["each"] = node("GlyphTextEncode", clip=["clip", 0], text=["table", 0])
    return graph


def test_values_reach_either_encode_node_as_text(server, graph):
    assert shown(server, graph, ["each", 3]) == ['27" TV\nSALE', "{x}\nSALE"]
    prompts = [TEMPLATE.replace("{name}", name) for name in ('27" TV', "{x}")]
    assert shown(server, graph, ["batch", 1]) == prompts
    [report] = shown(server, graph, ["batch", 2])
    assert f"Prompt 2: {prompts[1]}" in report
    assert 'Text "27" TV". Text "SALE". ' in report


def test_one_row_of_two_lines_is_one_prompt(server, graph):
    graph["table"] = node("GlyphPromptsFromTable", text='id,prompt\n1,"Two\nlines"\n')
    assert shown(server, graph, ["batch", 1]) == ["Two\nlines"]


@pytest.mark.parametrize(
    ("kind", "inputs", "text_input"),
    [
        ("StringConcatenate", {"string_b": "", "delimiter": " "}, "string_a"),
        ("StringReplace", {"find": "Two", "replace": "2"}, "string"),
        ("StringTrim", {"mode": "Both"}, "string"),
    ],
)
def test_a_rewritten_row_stays_one_prompt_with_its_lettering(
    server, graph, kind, inputs, text_input
):
    text = 'prompt,words\n"Two\nlines, ""NO""",YES\n'
    graph["table"] = node("GlyphPromptsFromTable", text=text, lettering_column="words")
    graph["edit"] = node(kind, **inputs, **{text_input: ["table", 0]})
    graph["batch"]["inputs"]["text"] = graph["each"]["inputs"]["text"] = ["edit", 0]
    assert len(shown(server, graph, ["batch", 1])) == 1
    graph["batch"]["inputs"]["lettering"] = graph["each"]["inputs"]["lettering"] = ["table", 3]
    assert 'Text "YES". ' in shown(server, graph, ["batch", 2])[0]
    assert shown(server, graph, ["each", 3]) == ["YES"]


def test_the_lettering_output_holds_what_the_quotes_would_get_wrong():
    outputs = GlyphPromptsFromTable.execute(text='name\nJam\nThe "Big" One" x\n', template=TEMPLATE)
    assert outputs[3] == ["", 'The "Big" One" x\nSALE']


def test_a_text_is_still_split_beside_an_unused_table(server, graph):
    graph["text"] = node("StringTrim", string="A cat\nA dog", mode="Both")
    graph["switch"] = node(
        "ComfySwitchNode", switch=True, on_true=["text", 0], on_false=["table", 0]
    )
    graph["batch"]["inputs"]["text"] = ["switch", 0]
    assert shown(server, graph, ["batch", 1]) == ["A cat", "A dog"]


def test_lettering_for_another_number_of_prompts_is_refused(server, graph):
    graph["batch"]["inputs"] |= {"text": "a\nb\nc", "lettering": ["table", 3]}
    run = server.run({**graph, "show": node("PreviewAny", source=["batch", 1])})
    assert "3 prompts and `lettering` has 2" in run.error


def test_a_file_names_the_pictures_and_is_read_again_when_it_changes(server):
    path = server.base_dir / "input" / "labels.csv"
    graph = {
        "table": node("GlyphPromptsFromTable", file=path.name, template=TEMPLATE),
        "image": node("EmptyImage", width=8, height=8, batch_size=1, color=0),
        "save": node("SaveImage", images=["image", 0], filename_prefix=["table", 1]),
    }
    assert "There is no" in server.run(graph).error
    for ids in (["Fig"], ["Plum", "Pear"]):
        path.write_text("id;name\n" + "".join(f"{id_};Jam\n" for id_ in ids), encoding="utf-16")
        saved = server.run(graph).outputs["save"]["images"]
        assert [image["filename"] for image in saved] == [f"{id_}_00001_.png" for id_ in ids]
    listed = server.get("/object_info")["GlyphPromptsFromTable"]["input"]["optional"]["file"]
    assert path.name in listed[1]["options"]


def test_names_are_safe_and_distinct():
    values = ["../a", "A", "a-2", "CON", "%width%", "C:\\x", "…", "招牌", "x" * 300]
    names = GlyphPromptsFromTable.execute(text="\n".join(["name", *values]), template=TEMPLATE)[1]
    assert names == ["a", "A-2", "a-2-2", "CON_", "width", "C_x", "prompt", "招牌", "x" * 48]


def test_names_hold_the_product():
    def names(text, template):
        return GlyphPromptsFromTable.execute(text=text, template=template)[1]

    text = "SKU,Description,Price\nA1,Strawberry Jam,£4.50\nA2,Lemon Curd,£4.50\n"
    assert names(text, "{Description} {Price}") == ["Strawberry_Jam_4_50", "Lemon_Curd_4_50"]
    text = f"Scene,Product\n{'a wooden table ' * 9},Strawberry Jam\n"
    assert names(text, "{Scene} {Product}") == ["a_wooden_table_a_wooden_table_a_w_Strawberry_Jam"]


def test_the_panel_and_the_report_have_every_notice(base_dir):
    columns = [f"c{number}" for number in range(12)]
    rows = [["" if place == number % 12 else "x" for place in range(12)] for number in range(24)]
    (base_dir / "input").mkdir(exist_ok=True)
    (base_dir / "input/gaps.csv").write_text("\n".join(map(",".join, [columns, *rows])))
    template = " ".join(f"{{{name}}}" for name in columns)
    inputs = {"file": "gaps.csv", "text": "c0\nJam", "template": template}
    panel = preview(inputs)
    assert (panel["count"], len(panel["prompts"]), len(panel["notices"])) == (24, 3, 13)
    assert panel["notices"][0].startswith("gaps.csv: The pasted text is not used")
    assert panel["notices"][-1] == "gaps.csv, line 13, 25: There is nothing to put in for {c11}."
    assert GlyphPromptsFromTable.execute(**inputs)[2].splitlines()[1:] == panel["notices"]


def test_names_keep_their_vowel_marks_and_a_repeated_id_is_told():
    ids = ["हिंदी", "น้ำผึ้ง", "a", "a"]
    text = "id,name\n" + "".join(f"{id_},Jam\n" for id_ in ids)
    _, names, report, _ = GlyphPromptsFromTable.execute(text=text, template=TEMPLATE).result
    assert names == [*ids[:3], "a-2"]
    assert re.search("Repeated ids.*'a' .*line 4.*line 5", report)


def test_a_sheet_and_a_region_are_asked_for_by_their_inputs(base_dir, monkeypatch):
    monkeypatch.setattr(records, "own_region", lambda: None)
    book = openpyxl.Workbook()
    for title, other in [("Labels", "price"), ("Suppliers", "phone")]:
        sheet = book.create_sheet(title)
        sheet.append(["name", other])
        sheet.append([title, 1])
    (folder := base_dir / "input").mkdir(exist_ok=True)
    book.save(folder / "shop.xlsx")
    (folder / "shop.csv").write_bytes("name\nХлеб\n".encode("cp1251"))
    for file, name, value, prompt in [
        ("shop.xlsx", "sheet", "labels", "Labels"),
        ("shop.csv", "region", "RU", "Хлеб"),
    ]:
        with pytest.raises(GlyphEncoderError, match=f" in `{name}`"):
            GlyphPromptsFromTable.execute(file, template="{name}")
        assert GlyphPromptsFromTable.execute(file, template="{name}", **{name: value})[0] == [
            prompt
        ]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "Choose a file"),
        ({"file": "../a.csv"}, "does not name a file inside"),
        ({"text": "id,prompt\n1,A cat\n2,\n"}, "line 3: The prompt is empty"),
        ({"text": "prompt\tcaption\na\tb\n"}, "Choose one in `column`"),
        ({"text": "A cat\n" * (MAX_ROWS + 1)}, "Split it"),
    ],
    ids=["nothing", "outside", "bad row", "two columns", "too many"],
)
def test_bad_input_says_what_to_do(inputs, message):
    with pytest.raises(GlyphEncoderError, match=message):
        GlyphPromptsFromTable.execute(**inputs)
