import pytest

from glyph_encoder.corpus.errors import SourceError

WRITING = [
    ("cp1252", "A café sign that says “OPEN” – it’s 5 €"),
    ("cp1252", "Größe, crème brûlée à la española"),
    ("cp1252", "A “SALE” banner"),
    ("cp1250", 'Szyld z napisem "Zażółć gęślą jaźń"'),
    ("cp1250", 'Cedule "Otevřeno", žluťoučký kůň'),
    ("cp1254", 'Bir tabela: "Açık", dağ ışığı'),
    ("cp1251", "Вывеска с надписью «Открыто» на стене"),
    ("cp936", "一张海报，上面写着“新年快乐”，红色背景"),
    ("cp950", "一張海報，上面寫著「新年快樂」，紅色背景"),
    ("cp932", "「営業中」と書かれた看板"),
    ("cp949", '"영업중"이라고 적힌 간판이 있는 가게'),
]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_recognised(read, encoding):
    reading = read("a.csv", "prompt\r\nCafé 招牌 🎨\r\n".encode(encoding))
    assert (reading.prompts, reading.notices) == (["Café 招牌 🎨"], [])


@pytest.mark.parametrize(("code_page", "prompt"), WRITING)
def test_a_code_page_is_guessed_and_the_guess_is_told(read, code_page, prompt):
    reading = read("a.txt", ("A cat\n" * 3 + prompt).encode(code_page))
    assert reading.prompts[-1] == prompt
    assert code_page in reading.notices[0].message


@pytest.mark.parametrize(
    ("code_page", "prompt"),
    [
        ("cp1253", "Μια πινακίδα που γράφει ανοιχτά"),
        ("cp1255", "שלט שכתוב עליו פתוח"),
        ("cp949", "간판"),
    ],
)
def test_a_doubtful_code_page_needs_the_flag(read, code_page, prompt):
    with pytest.raises(SourceError, match="--encoding"):
        read("a.txt", prompt.encode(code_page))
    assert read("a.txt", encoding=code_page).prompts == [prompt]


def test_a_stray_byte_costs_one_row_of_a_utf8_file(read):
    reading = read("a.txt", "café\n".encode() + b"caf\xe9\n" + "招牌\n".encode())
    assert reading.prompts == ["café", "招牌"]
    assert [bad.where for bad in reading.bad] == ["a.txt, line 2"]


def test_only_line_ends_end_a_line(read):
    assert read("a.txt", "a\u2028b\x0cc\r\n#1 fan\n").prompts == ["a\u2028b\x0cc", "#1 fan"]


def test_a_workbook_is_named_as_one(read):
    with pytest.raises(SourceError, match="workbook"):
        read("a.csv", b"PK\x03\x04\x14\x00")
