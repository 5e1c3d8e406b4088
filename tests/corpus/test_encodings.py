import ctypes
import sys
from types import SimpleNamespace

import pytest

from glyph_encoder.corpus.errors import SourceError
from glyph_encoder.corpus.sources import regions


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_recognised(read, encoding):
    reading = read("a.csv", "prompt\r\nCafé 招牌 🎨\r\n".encode(encoding))
    assert (reading.prompts, reading.notices) == (["Café 招牌 🎨"], [])


def test_the_code_page_is_told_with_its_first_foreign_words(read):
    content = "name,price\r\nDuck Pâté,£4.50\r\nHoney,£3.00\r\n".encode("cp1252")
    reading = read("a.csv", content, template="{name} {price}", region="GB")
    assert reading.prompts == ["Duck Pâté £4.50", "Honey £3.00"]
    assert "read as cp1252, which gives: 'Pâté', '£4.50', '£3.00'." in reading.notices[0].message


@pytest.mark.parametrize("content", [b"caf\xe9", "咖啡\n".encode("gbk")])
def test_with_no_region_a_code_page_stops_the_run(read, make_tree, content):
    for source in ("tree/a.txt", make_tree({"a.txt": content, "a.png": b""})):
        with pytest.raises(SourceError, match=r"a\.txt is not Unicode.*no region.*--region"):
            read(source)


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [("cp1254", "Açık"), ("cp949", "간판"), ("gbk", "小说")],  # the last is valid UTF-8 too
)
def test_the_encoding_overrules_the_region(read, encoding, prompt):
    reading = read("a.txt", prompt.encode(encoding), encoding=encoding, region="GB")
    assert reading.prompts == [prompt]
    assert f"read as {encoding}, which gives: {prompt!r}" in reading.notices[0].message


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrules_the_encoding(read, saved_as):
    reading = read("a.csv", "prompt\nPâté\n".encode(saved_as), encoding="cp1252")
    assert (reading.prompts, reading.notices) == (["Pâté"], [])


def test_the_flag_utf8_allows_a_byte_order_mark(read):
    assert read("a.json", '["café"]'.encode("utf-8-sig"), encoding="utf-8").prompts == ["café"]


def test_a_flag_that_cannot_be_right_is_refused(read):
    with pytest.raises(SourceError, match=r"a\.txt is not utf-16.*--encoding"):
        read("a.txt", "A cat.", encoding="utf-16")


def test_a_code_page_that_shows_late_in_a_long_file_is_found(read):
    content = ("A cat on a mat\n" * 20_000 + "A café, 5 €").encode("cp1252")
    reading = read("a.txt", content, region="IE")
    assert (reading.prompts[-1], reading.bad, len(reading.notices)) == ("A café, 5 €", [], 1)


@pytest.mark.parametrize(("mark", "encoding"), [("\ufeff", None), ("", "utf-8")])
def test_a_stray_byte_costs_one_row_of_a_utf8_file(read, mark, encoding):
    content = f"{mark}café\n".encode() + b"caf\xe9\n" + "招牌\n".encode()
    reading = read("a.txt", content, encoding=encoding)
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


def test_half_a_file_in_utf8_is_not_garbled_in_silence(read):
    reading = read("a.txt", "A café\n".encode() + "A jalapeño\n".encode("cp1252"), region="GB")
    assert "'cafÃ©'" in reading.notices[0].message


@pytest.mark.parametrize("name", ["XX", "Britain", "en", "../GB"])
def test_an_unknown_region_is_refused(read, name):
    with pytest.raises(SourceError, match=r"is no region.*--region"):
        read("a.txt", "A cat", region=name)


def test_an_unknown_encoding_is_refused(read):
    with pytest.raises(SourceError, match="no encoding 'base64'"):
        read("a.txt", "A cat", encoding="base64")


LETTERING = {
    "GB cp1252": "£4.50|€3.99|4,50 €|Café|CAFÉ|Größe|jalapeño|“OPEN”|20°C|½ price|9–5|São João"
    "|2 × 3|“Jam”|½lb|12”×8”|£1–£5|Açaí|Mjölk|10µm|Duck Pâté|EXCEÇÕES|TÄYTTÄÄ",
    "PL cp1250": "Zażółć|Otevřeno|Łódź|Piekarnia świeża|Děkujeme|Wyprzedaż|Győr|Mulţumesc|Mąka",
    "sr-Latn-RS cp1250": "Ćevapčići|Šljiva",
    "RS cp1251": "Ћевапчићи|Шљива",
    "RU cp1251": "Открыто|Добро пожаловать|Хлеб|Скидка|Кафе|Да|СЫР",
    "GR cp1253": "Ανοιχτά|Καλώς ήρθατε|Ταβέρνα|Ψωμί",
    "TR cp1254": "Açık|İndirim|Fırın|Kapalı|Yoğurt|Teşekkürler",
    "IL cp1255": "פתוח|ברוכים הבאים|שלום",
    "EG cp1256": "مفتوح|أهلا وسهلا|مقهى",
    "LT cp1257": "Mėsa|Šokolaad|Ačiū",
    "VN cp1258": "Cà phê|Đen|Bơ",
    "TH cp874": "ยินดีต้อนรับ|เปิด|กาแฟ|ลดราคา",
    "CN cp936": "欢迎光临|新年快乐|营业中|咖啡|开业大吉|特价|爱",
    "TW cp950": "歡迎光臨|新年快樂|營業中|咖啡|麵包店|5 €",
    "JP cp932": "営業中|いらっしゃいませ|ありがとう|ようこそ|ラーメン|寿司|セール",
    "KR cp949": "영업중|환영합니다|카페|세일|어서 오세요",
}


@pytest.mark.parametrize("place", LETTERING)
def test_excels_plain_csv_opens_in_its_own_region(read, place):
    (region, code_page), words = place.split(), LETTERING[place].split("|")
    for chosen in [words, *([word] for word in words)]:
        prompts = ["A cat on a sofa", *(f"A shop sign that says {w} at night" for w in chosen)]
        rows = "".join(f'{number},"{prompt}"\r\n' for number, prompt in enumerate(prompts))
        content = f"id,prompt\r\n{rows}".encode(code_page)
        assert read("a.csv", content, region=region).prompts == prompts


def described(region):
    return region and f"{region.locale} {region.code_page}"


@pytest.mark.parametrize(
    ("variables", "region"),
    [
        ({}, None),
        ({"LANG": "C.UTF-8"}, None),
        ({"LANG": "de_DE.UTF-8", "LC_ALL": "POSIX"}, None),
        ({"LANG": "de_AT@euro"}, "de_AT cp1252"),
        ({"LANG": "en_US.UTF-8", "LC_NUMERIC": "cs_CZ.UTF-8"}, "cs_CZ cp1250"),
    ],
)
def test_the_own_region_comes_from_the_environment(monkeypatch, variables, region):
    monkeypatch.setattr(sys, "platform", "linux")
    for name in ("LC_ALL", "LC_NUMERIC", "LANG"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert described(regions.own_region()) == region


@pytest.mark.parametrize(
    ("name", "page", "region"),
    [
        ("en-GB", 936, "en_GB cp936"),
        ("ja-JP", 65001, "ja_JP cp932"),
        ("de-DE_phoneb", 1252, "de_DE cp1252"),
    ],
)
def test_windows_gives_the_formats_and_the_code_page(monkeypatch, name, page, region):
    kernel = SimpleNamespace(
        GetUserDefaultLocaleName=lambda buffer, _: setattr(buffer, "value", name),
        GetACP=lambda: page,
    )
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel), raising=False)
        patch.setattr(regions, "sys", SimpleNamespace(platform="win32"))
        assert described(regions.own_region()) == region
