"""What the server says in English, the page says in Chinese."""

import json
import re

import pytest
from playwright.sync_api import expect

from glyph_encoder.devtools import standins
from glyph_encoder.devtools.messages import CATALOGUE
from glyph_encoder.text_encoders import families

TRANSLATE = """
    const { Catalogue } = await import("/extensions/glyph-encoder/messages.js");
    const catalogue = new Catalogue(values.catalogue);
    return values.messages.map((message) => catalogue.translate(message));
"""
ENGLISH = re.compile(r"\b[a-z]+ [a-z]+\b")


def translated(user, messages):
    catalogue = json.loads(CATALOGUE.read_bytes())
    return user.script(TRANSLATE, {"catalogue": catalogue, "messages": messages})


def test_each_sentence_of_the_catalogue_is_found_and_keeps_its_values(user):
    sentences = json.loads(CATALOGUE.read_bytes())["sentences"]
    english = [text.replace("{}", "V7") for text, chinese in sentences.items() if chinese]
    pairs = zip(english, translated(user, english), strict=True)
    assert [old for old, new in pairs if new == old or ("V7" in old) != ("V7" in new)] == []


def test_the_users_own_words_and_those_of_other_programs_stay(user):
    messages = [
        "The tensor is on another device.",
        "my sheet.csv, line 2: The cell under 'it is hidden' shows the error #N/A.",
    ]
    assert translated(user, messages) == [
        messages[0],
        "my sheet.csv，第 2 行：'it is hidden' 列的单元格 显示错误 #N/A。",
    ]


@pytest.fixture
def bad_files(text_encoders_dir, qwen_file):
    contents = {"cut": qwen_file.read_bytes()[:100_000], "empty": b"", "web": b"<html><body>"}
    paths = [text_encoders_dir / f"{name}.safetensors" for name in (*contents, "qwen3")]
    for path, content in zip(paths, contents.values(), strict=False):
        path.write_bytes(content)
    standins.write_qwen(paths[-1], standins.narrow(families.QWEN3_4B))
    yield paths
    for path in paths:
        path.unlink()


def test_real_refusals_keep_no_english(user, server, bad_files, byt5_file):
    errors = []
    for name in (each.name for each in (*bad_files, byt5_file)):
        for loader, values in {
            "GlyphLoadCLIP": {"clip_name": name, "type": "wan"},
            "GlyphCLIPLoader": {"qwen_name": name, "byt5_name": name, "target": "hunyuan_image"},
        }.items():
            answer = server.post("/glyph_encoder/files", {"loader": loader, "values": values})
            errors.append(answer["error"])
    assert [text for text in translated(user, errors) if ENGLISH.search(text)] == []


def test_a_message_that_stops_a_run_comes_in_chinese(user, bad_files):
    user.choose_language("zh")
    try:
        user.build("GlyphLoadCLIP", "GlyphTextEncode", "PreviewAny")
        user.set("GlyphLoadCLIP", clip_name=bad_files[0].name)
        told = "cut.safetensors 没有下载完整，或被截断了：它有 100,000 字节"
        expect(user.panel("GlyphLoadCLIP")).to_contain_text(told)
        user.run()
        expect(user.toast()).to_contain_text(told)

        user.build("GlyphInspectPrompt")
        user.set("GlyphInspectPrompt", text="a" * 100_001)
        expect(user.panel("GlyphInspectPrompt")).to_contain_text("提示词有 100,001 个字符")
        user.run()
        expect(user.toast()).to_contain_text("提示词有 100,001 个字符，上限是 100,000 个。请缩短。")
    finally:
        user.choose_language("en")
