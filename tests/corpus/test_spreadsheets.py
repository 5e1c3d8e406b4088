"""A shop's spreadsheet is lettered as it is shown."""

import csv
import datetime
import io
import json
import re
import zipfile

import openpyxl
import pytest

from glyph_encoder.corpus.errors import SourceError
from glyph_encoder.corpus.ids import file_stem

LABEL = "{name}: {price}"
HEADER, JAM, FIG = ["name", "price"], ["Jam", "4"], ["Fig", "5"]
EVENING = datetime.datetime(2027, 3, 5, 19, 30)


def workbook(**tables):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in tables.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, old=b"", new=b""):
    """With `old` replaced in its XML, for what openpyxl cannot write."""
    book.save(first := io.BytesIO())
    with zipfile.ZipFile(first) as source, zipfile.ZipFile(edited := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(old, new))
    return edited.getvalue()


@pytest.fixture(params=["csv", "xlsx"])
def read_rows(request, read):
    def read_rows(rows, **options):
        if request.param == "xlsx":
            return read("a.xlsx", saved(workbook(Labels=rows)), **options)
        csv.writer(text := io.StringIO()).writerows(rows)
        return read("a.csv", text.getvalue(), **options)

    return read_rows


@pytest.mark.parametrize(
    ("place", "value", "code", "text"),
    [
        ("en_US", 4.5, '"$"#,##0.00', "$4.50"),
        ("en_US", 4.5, r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)', "$4.50"),
        ("en_US", 4.5, "[$£-809]#,##0.00", "£4.50"),
        ("en_US", 4.5, "[$-409]0.00", "4.50"),
        ("en_US", 0.25, "0%", "25%"),
        ("en_US", 420, "00000", "00420"),
        ("en_US", 250, '0" g"', "250 g"),
        ("en_US", True, "General", "TRUE"),
        ("en_US", 5012345678900, "General", "5012345678900"),
        ("en_US", EVENING, "d mmm yyyy", "5 Mar 2027"),
        ("en_US", EVENING.time(), r"[$-409]h:mm\ AM/PM;@", "7:30 PM"),
        ("en_US", EVENING, "dd.mm.yyyy", "05.03.2027"),
        ("en_US", EVENING, r"[$-407]d\.\ mmmm\ yyyy;@", "5. März 2027"),
        ("en_US", EVENING, r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy", "Friday, March 5, 2027"),
        ("en_US", datetime.timedelta(hours=26), "[h]:mm", "26:00"),
        ("en_US", EVENING, "mm-dd-yy", "3/5/2027"),  # openpyxl's name for the PC's short date
        ("en_GB", EVENING, "mm-dd-yy", "05/03/2027"),
        ("de_DE", EVENING, "m/d/yy h:mm", "05.03.2027 19:30"),
        ("de_DE", 1234.5, '#,##0.00" Fr."', "1.234,50 Fr."),
        ("GB", EVENING, r"[$-F400]h:mm:ss\ AM/PM", "19:30:00"),
        ("fr-CA", 1234.5, "#,##0.00", "1 234,50"),
        ("CH", 4, r'"Fr. "#,##0.\-', "Fr. 4.-"),
        ("DE", 1234, r'#,##0."-- €"', "1.234,-- €"),
        # These are the same everywhere, so they need no region.
        (None, 4, r'"Fr. "0\.\-', "Fr. 4.-"),
        (None, EVENING, "[$-14809]dd/mm/yyyy;@", "05/03/2027"),
        (None, EVENING, "[$-1010409]d mmm yyyy", "5 Mar 2027"),
        (None, EVENING, "[$-10C0A]d mmmm", "5 marzo"),
        (None, EVENING, "[$-fr-FR,1]d mmmm", "5 mars"),
        (None, EVENING, "[$-415]d mmmm", "5 marca"),
        (None, EVENING, "[$-415]mmmm yyyy", "marzec 2027"),
    ],
)
def test_a_cell_and_an_id_are_what_the_sheet_shows(read, place, value, code, text):
    book = workbook(Labels=[["id", "price"], [value, value]])
    for cell in book["Labels"][2]:
        cell.number_format = code
    [row] = read("a.xlsx", saved(book), template="{price}", region=place).rows
    assert (row.id, row.prompt) == (text, text)


def jam_at(value, code):
    book = workbook(Labels=[HEADER, ["Jam", value]])
    book["Labels"]["B2"].number_format = code
    return saved(book)


@pytest.mark.parametrize(
    "code",
    [
        '[$-411]ggge"年"m"月"d"日"',
        "[$-107041E]d/m/yyyy",  # the Buddhist calendar
        "[$-60401]d/m/yyyy",  # the Hijri calendar
        "[$-2010000]d/m/yyyy",  # Arabic digits
        "[$-th-TH,107]d/m/yyyy",
        "[$-7777]d mmmm",
        "[$-404]e/m/d",  # Taiwan's years
        "00.000.000-0",
    ],
)
def test_a_format_that_cannot_be_shown_is_a_bad_row(read, code):
    [bad] = read("a.xlsx", jam_at(EVENING, code), template=LABEL, region="GB").bad
    assert "Store it as text" in bad.message


@pytest.mark.parametrize(
    ("value", "code"),
    [(EVENING, "mm-dd-yy"), (EVENING, "d mmmm"), (EVENING, "[$-F800]dddd"), (4.5, '"£"0.00')],
)
def test_with_no_region_a_cell_that_depends_on_it_stops_the_run(command, tmp_path, value, code):
    (path := tmp_path / "a.xlsx").write_bytes(jam_at(value, code))
    run = command("encode", path, "--dry-run", "--template", LABEL)
    assert run.status == 2
    assert re.search("row 2: The cell under 'price'.*no region.*--region", run.err)
    assert command("encode", path, "--dry-run", "--template", LABEL, "--region", "gb").status == 0
    assert command("encode", path, "--dry-run", "--template", "{name}").status == 0


def test_a_label_that_depends_on_the_region_is_not_dropped(read):
    content = saved(workbook(Labels=[["prompt", "label"], ["A cat", 0.5]]))
    with pytest.raises(SourceError, match=r"'label'.*--region"):
        read("a.xlsx", content)
    assert read("a.xlsx", region="DE").rows[0].label == "0,5"


def test_hidden_rows_are_left_out_and_counted(read):
    book = workbook(Labels=[HEADER, JAM, FIG, ["Plum", "6"]])
    for number in (2, 4, 9):
        book["Labels"].row_dimensions[number].hidden = True
    reading = read("a.xlsx", saved(book), template=LABEL)
    assert reading.prompts == ["Fig: 5"]
    assert reading.notices[1].message.endswith("hidden or filtered out: 2.")


def test_an_error_spoils_only_a_row_that_uses_it(read_rows):
    rows = [[*HEADER, "margin"], ["Jam", "#N/A"], ["#DIV/0!", "1"], [*FIG, "#REF!"], ["#1", "2"]]
    reading = read_rows(rows, template=LABEL)
    assert reading.prompts == ["Fig: 5", "#1: 2"]
    assert [bad.message.partition(". ")[0] for bad in reading.bad] == [
        "The cell under 'price' shows the error #N/A",
        "The cell under 'name' shows the error #DIV/0!",
    ]


@pytest.mark.parametrize(
    ("result", "prompts"), [(b"<v />", []), (b"<v>0</v>", []), (b"<v>7</v>", ["7"])]
)
def test_a_formula_needs_its_saved_result(read, result, prompts):
    """XlsxWriter saves 0 for each, and asks Excel to calculate on loading, as openpyxl does."""
    reading = read("a.xlsx", saved(workbook(Labels=[["prompt"], ["=3+4"]]), b"<v />", result))
    assert reading.prompts == prompts
    assert ["no saved result" in bad.message for bad in reading.bad] == [True] * (not prompts)


def test_a_merged_cell_is_in_each_of_its_rows(read):
    book = workbook(Labels=[["Spring"], HEADER, JAM, ["Fig"], ["Plum", "6"], [], ["Pear", "7"]])
    for cells in ("A1:B1", "B3:B4", "A5:A6", "B5:B6"):
        book["Labels"].merge_cells(cells)
    prompts = read("a.xlsx", saved(book), template=LABEL).prompts
    assert prompts == ["Jam: 4", "Fig: 4", "Plum: 6", "Pear: 7"]


def test_only_the_sheets_that_are_meant_are_read(read, command, tmp_path):
    suppliers = [["name", "phone"], ["Acme", "555"]]
    book = workbook(Suppliers=suppliers, Labels=[HEADER, JAM], More=[HEADER, FIG])
    reading = read("a.xlsx", saved(book), template=LABEL)
    assert reading.prompts == ["Jam: 4", "Fig: 5"]
    assert reading.notices[0].message == "Sheets read: 'Labels', 'More'."
    assert reading.notices[1].where == "a.xlsx, Suppliers"
    with pytest.raises(SourceError, match=r"'Suppliers', 'Labels'.*--sheet"):
        read("a.xlsx", template="{name}")
    with pytest.raises(SourceError, match=r"no sheet 'Lables'.*'Labels'"):
        read("a.xlsx", template="{name}", sheet="Lables")
    flags = ("--template", "{name}", "--sheet", "labels", "--dry-run", "--list")
    assert [e["prompt"] for e in command("encode", tmp_path / "a.xlsx", *flags).listed] == ["Jam"]


@pytest.mark.parametrize("template", [None, "{description}"])
@pytest.mark.parametrize(
    "above",
    [
        [["Description", "Our spring range"]],
        [["Description", "Spring"], []],
        [["Shop", "Corner"], ["Description:", "Our spring range"], ["Date", "2027"]],
        [["Prompt", "One label for each jar"]],
        [["Description"]],
    ],
    ids=str,
)
def test_lines_about_the_table_are_not_its_header(read_rows, above, template):
    rows = [*above, ["name", "description"], ["Jam", "Sweet"], ["Fig", "Soft"]]
    reading = read_rows(rows, template=template)
    assert reading.prompts == ["Sweet", "Soft"]
    assert "taken for a title" in reading.notices[-1].message


def test_a_header_in_doubt_is_refused_and_a_row_of_short_words_is_not(read_rows):
    with pytest.raises(SourceError, match="could be line 1 or line 2"):
        read_rows([["Description", "Spring"], ["fruit", "description"], ["Fig", "Soft"]])
    for header in (["prompt", "type"], ["prompt", "genre"]):
        assert read_rows([header, ["A red fox", "text"]]).prompts == ["A red fox"]
    assert read_rows([["prompt", "genre"], ["Poster", "product"]]).prompts == ["Poster"]


@pytest.mark.parametrize("template", [LABEL, "{name}"])
@pytest.mark.parametrize("under", [[["* With VAT"]], [[], ["Note: with VAT"], ["† Ask us"]]])
def test_a_footnote_is_named_and_left_out(read_rows, template, under):
    reading = read_rows([HEADER, JAM, *under], template=template)
    assert (len(reading.rows), reading.bad) == (1, [])
    assert repr(under[-1][0]) in reading.notices[-1].message


@pytest.mark.parametrize("above", [[], [[]], [["* With VAT"]]], ids=str)
def test_a_last_product_with_no_price_is_a_row(read_rows, above):
    reading = read_rows([HEADER, JAM, *above, ["Best Lemon Curd", ""]], template=LABEL)
    assert (reading.prompts, reading.bad) == (["Jam: 4", "Best Lemon Curd:"], [])
    assert "nothing to put in for {price}" in reading.notices[-1].message


@pytest.mark.parametrize("template", [LABEL, "{name} {vegan} {organic}"])
@pytest.mark.parametrize("row", [["Tea", "2"], ["Name", "2"], ["", ""]], ids=str)
def test_a_row_may_hold_its_columns_names(read_rows, template, row):
    rows = [[*HEADER, "Vegan", "Organic"], [*row, "Vegan", "Organic"], [*JAM, "Vegan", ""]]
    reading = read_rows(rows, template=template)
    assert len(reading.rows) + len(reading.bad) == 2
    assert reading.rows[-1].values["name"] == "Jam"


@pytest.mark.parametrize("name", ["Price", "price"])
def test_the_exact_name_wins(read_rows, read, name):
    template = f"{{{name}}} {{price %}}"
    assert read_rows([["Price %", "Price"], ["25", "4"]], template=template).prompts == ["4 25"]
    record = json.dumps({"Price": 4, "Price %": 25})
    assert read("a.jsonl", record, template=template).prompts == ["4 25"]


@pytest.mark.parametrize("title", [["Spring range"], ["Exported", "5 March"]])
def test_a_mistyped_name_lists_the_real_columns(read_rows, title):
    with pytest.raises(SourceError, match=r"'friut'.*columns are: 'fruit', 'cost'"):
        read_rows([title, ["fruit", "cost"], JAM, FIG], template="{friut}")


@pytest.mark.parametrize(
    "again",
    [
        [["Price", "Name"], ["5", "Fig"]],
        [["price", "", "name"], ["5", "", "Fig"]],
    ],
    ids=["reordered", "with a gap"],
)
def test_a_repeated_header_is_no_prompt(read_rows, again):
    assert read_rows([HEADER, JAM, *again], template=LABEL).prompts == ["Jam: 4", "Fig: 5"]


def test_a_joined_table_may_lack_a_column(read_rows):
    rows = [["id", "prompt", "label"], ["1", "A cat"], ["prompt", "id"], ["A dog"]]
    assert read_rows(rows).prompts == ["A cat", "A dog"]


@pytest.mark.parametrize("name", ["हिंदी", "น้ำผึ้ง"])
def test_a_files_name_keeps_its_vowel_marks(name):
    assert file_stem(name).startswith(f"{name}+")
