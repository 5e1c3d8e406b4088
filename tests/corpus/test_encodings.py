import random
import re

import pytest

from glyph_encoder.corpus.errors import SourceError
from glyph_encoder.corpus.sources import encodings

WRITING = [
    ("cp1252", "A café sign that says “OPEN” – it’s 5 €"),
    ("cp1252", "Größe, crème brûlée à la española"),
    ("cp1252", "A “SALE” banner"),
    ("cp1253", "Μια πινακίδα που γράφει ανοιχτά"),
    ("cp1254", 'Kapının üstünde "Açık" yazan bir tabela, dağların ardında sabah ışığı'),
    ("cp1255", "שלט שכתוב עליו פתוח"),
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
    [notice] = reading.notices
    told = re.search(r"read as (\w+): .*--encoding", notice.message)[1]
    assert prompt.encode(code_page).decode(told) == prompt


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1254", 'Bir tabela: "Açık", dağ ışığı'),  # too short to be guessed right
        ("cp949", "간판"),
        ("gbk", 'A sign that says "小说"'),  # these bytes happen to be valid UTF-8
    ],
)
def test_the_flag_always_wins(read, encoding, prompt):
    reading = read("a.txt", prompt.encode(encoding), encoding=encoding)
    assert (reading.prompts, reading.notices) == ([prompt], [])


def test_the_flag_utf8_allows_a_byte_order_mark(read):
    assert read("a.json", '["café"]'.encode("utf-8-sig"), encoding="utf-8").prompts == ["café"]


def test_a_flag_that_cannot_be_right_is_refused(read):
    with pytest.raises(SourceError, match=r"a\.txt is not utf-16.*--encoding"):
        read("a.txt", "A cat.", encoding="utf-16")


def test_a_code_page_that_shows_late_in_a_long_file_is_found(read):
    reading = read("a.txt", ("A cat on a mat\n" * 20_000 + "A café, 5 €").encode("cp1252"))
    assert (reading.prompts[-1], reading.bad, len(reading.notices)) == ("A café, 5 €", [], 1)


def test_a_stray_byte_costs_one_row_of_a_utf8_file(read):
    reading = read("a.txt", "café\n".encode() + b"caf\xe9\n" + "招牌\n".encode())
    assert reading.prompts == ["café", "招牌"]
    assert [bad.where for bad in reading.bad] == ["a.txt, line 2"]
    assert "--encoding" in reading.bad[0].message


def test_only_line_ends_end_a_line(read):
    assert read("a.txt", "a\u2028b\x0cc\r\n#1 fan\n").prompts == ["a\u2028b\x0cc", "#1 fan"]


def test_a_workbook_is_named_as_one(read):
    with pytest.raises(SourceError, match="workbook"):
        read("a.csv", b"PK\x03\x04\x14\x00")


def test_a_file_that_a_nul_makes_look_like_utf_16_is_not_misread_in_silence(read):
    reading = read("a.txt", 'Un café crème à Paris\0\nA sign "OPEN"\n')
    assert len(reading.prompts) == 2 or "--encoding" in reading.notices[0].message


def test_half_a_file_in_utf8_is_not_garbled_by_the_other_half(read):
    with pytest.raises(SourceError, match="--encoding"):
        read("a.txt", "A café\n".encode() + "A jalapeño\n".encode("cp1252"))


def test_an_unknown_encoding_is_refused(read):
    with pytest.raises(SourceError, match="no encoding 'base64'"):
        read("a.txt", "A cat", encoding="base64")


LETTERING = {
    "cp1252": "£4.50|€3.99|4,50 €|Café|CAFÉ|Größe|jalapeño|“OPEN”|20°C|½ price|9–5|São João|2 × 3"
    "|“Jam”|½lb|12”×8”|£1–£5|Açaí|Mjölk|10µm",
    "cp1250": "Zażółć|Otevřeno|Łódź|Piekarnia świeża|Děkujeme|Wyprzedaż|Győr|Mulţumesc",
    "cp1251": "Открыто|Добро пожаловать|Хлеб|Скидка|Кафе|Да",
    "cp1253": "Ανοιχτά|Καλώς ήρθατε|Ταβέρνα|Ψωμί",
    "cp1254": "Açık|İndirim|Fırın|Kapalı|Yoğurt|Teşekkürler",
    "cp1255": "פתוח|ברוכים הבאים|שלום",
    "cp1256": "مفتوح|أهلا وسهلا|مقهى",
    "cp874": "ยินดีต้อนรับ|เปิด|กาแฟ|ลดราคา",
    "cp936": "欢迎光临|新年快乐|营业中|咖啡|开业大吉|特价|爱",
    "cp950": "歡迎光臨|新年快樂|營業中|咖啡|麵包店",
    "cp932": "営業中|いらっしゃいませ|ありがとう|ようこそ|ラーメン|寿司|セール",
    "cp949": "영업중|환영합니다|카페|세일|어서 오세요",
}


def english_with(words):
    return ["A cat on a sofa", *(f"A shop sign that says {word} at night" for word in words)]


def as_csv(prompts, code_page):
    rows = "".join(f'{number},"{prompt}"\r\n' for number, prompt in enumerate(prompts))
    return f"id,prompt\r\n{rows}".encode(code_page)


@pytest.mark.parametrize("code_page", LETTERING)
def test_excels_plain_csv_opens_on_the_pc_that_saved_it(read, monkeypatch, code_page):
    monkeypatch.setattr(encodings, "own_code_page", lambda: code_page)
    words = LETTERING[code_page].split("|")
    for chosen in [
        words[:1],
        words[1:2],
        words,
        *([word] for word in words if code_page == "cp1252"),
    ]:
        prompts = english_with(chosen)
        assert read("a.csv", as_csv(prompts, code_page)).prompts == prompts


@pytest.mark.parametrize("code_page", LETTERING)
def test_another_pcs_csv_is_read_rightly_or_asks_for_its_encoding(read, monkeypatch, code_page):
    monkeypatch.setattr(encodings, "own_code_page", lambda: "cp1252")
    words, chance = LETTERING[code_page].split("|"), random.Random(0)
    for chosen in [*([word] for word in words), *(chance.sample(words, 3) for _ in range(5))]:
        prompts = english_with(chosen)
        try:
            assert read("a.csv", as_csv(prompts, code_page)).prompts == prompts
        except SourceError as error:
            assert re.search("not UTF-8.*--encoding", str(error))
            assert read("a.csv", encoding=code_page).prompts == prompts
