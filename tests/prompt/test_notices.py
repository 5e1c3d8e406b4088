import copy
import json
import pickle

import pytest

from glyph_encoder import tokenize
from glyph_encoder.text_encoders.prompt import without_byt5
from glyph_encoder.text_encoders.prompt.notices import coded


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ('A banner that says "WELCOME', {}, 'unpaired quotation mark " at character 20'),
        ("A “street, a “road", {}, "has 2 such marks"),
        ('A 27" monitor', {"rules": "vendor"}, "unpaired quotation mark"),
        ("A (golden:1.3) retriever", {}, "(golden:1.3) are read as plain text"),
        ("A (golden: .5) retriever", {"target": "qwen_image"}, "(golden: .5)"),
        ("A cat, embedding:fluffy", {}, "embedding:fluffy is read as plain text"),
        ('{"sign": "OPEN"}', {"rules": "vendor"}, "looks like JSON"),
        ("A {red|blue} car", {}, "Choices such as {red|blue}"),
        ("A __animals/pets__ at home", {}, "Wildcards such as __animals/pets__"),
        ("A cat <lora:ink v2:0.8>", {}, "<lora:ink v2:0.8> is read as plain text"),
        ("a cat BREAK a dog", {}, "BREAK is read as plain text"),
        ("A cat\n// and a dog", {}, "Comments such as // and a dog"),
        ("A cat /* old\nidea */ asleep", {}, "Comments such as /* old"),
        ('A sign "OPEN\\n24 HOURS"', {}, "typed \\n in lettering"),
        ("A sign", {"lettering": "A\\nB"}, "typed \\n in lettering"),
        ('A sign "Hi <color-3>"', {}, "<color-3> is spelled out"),
        ("A tag <|endoftext|>", {"rules": "vendor"}, "<|endoftext|> is a control token"),
        ('A tag "</s>"', {"rules": "comfyui"}, "</s> is a control token"),
        ("A tag", {"target": "qwen_image", "lettering": "Hi"}, "Qwen-Image has no ByT5"),
    ],
)
def test_a_surprise_gets_one_notice(prompt, options, expected):
    [notice] = tokenize(prompt, **options).notices
    assert expected in notice


@pytest.mark.parametrize(
    "prompt",
    [
        "",
        'A 27" monitor showing "HELLO" to a man 5\'10" tall',
        "rock 'n' roll in the '90s, the dancers' shoes, a dog’s bowl",
        'A door marked "Doors open (7:30)" at dusk (about 19:45), wide (16:9)',
        'A slide titled "(SALE:1.3) embedding:vectors"',
        '"A shop sign reads "BOOKS" at dusk."',
        '{"sign": "OPEN\\n24 HOURS", "ratio": "16|9"}',
        'A slide "{a|b} __init__ <lora:x:1> // hi /* x */" and a mug "BREAK"',
        'A SPRING BREAK poster from https://example.com/a, a blank ____, a screen "C:\\new"',
        "A meme about <|endoftext|>",
    ],
)
def test_ordinary_prompts_get_none(prompt):
    assert tokenize(prompt).notices == []


def test_quotes_without_byt5_get_a_notice():
    tokens = without_byt5(tokenize('A sign "OPEN"'))
    assert (tokens.lettering, tokens.glyph_text, tokens.byt5_ids) == (["OPEN"], None, None)
    [notice] = tokens.notices
    assert "no ByT5 model is loaded" in notice
    assert without_byt5(tokenize("A sign")).notices == []


def test_a_notice_is_english_text_that_keeps_its_code_and_values():
    [notice] = tokenize("A “{street}, a “road").notices
    assert json.loads(json.dumps(notice)) == notice
    for kept in (
        notice,
        copy.copy(notice),
        copy.deepcopy(notice),
        pickle.loads(pickle.dumps(notice)),
    ):
        data = json.loads(json.dumps(coded(kept)))
        assert (data["code"], data["values"]["position"]) == ("unpaired", 3)
        assert "(near: A “{street}, a “road)" in kept and data["text"] == kept
        assert data["values"]["more"]["values"] == {"count": 2}
