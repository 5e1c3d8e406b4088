"""A click flips the entry that was clicked, and a second click restores it."""

import re

import pytest
from playwright.sync_api import expect

NODE = "GlyphInspectPrompt"


def entries(user):
    return user.panel(NODE).locator(".glyph-lettering button")


def expect_sent(user, sent):
    roles = ["glyph-entry" if each else "glyph-left-out" for each in sent]
    expect(entries(user)).to_have_class(roles)


def inputs(user):
    [node] = [each for each in user.graph().values() if each["class_type"] == NODE]
    return node["inputs"]


@pytest.mark.parametrize(
    ("values", "sent"),
    [
        ({"text": 'A door with a "CLOSED" sign', "choices": "+CLOSED"}, [True]),
        ({"text": 'A sign "A", no "A" flag', "choices": "-A"}, [False, False]),
        ({"text": 'A sign "A". She shouts "A".', "target": "hunyuan_video_15"}, [True, False]),
        ({"text": '"A\u2028B" and "C"', "rules": "vendor"}, [True, True]),
    ],
    ids=["reworded", "equal entries", "video", "line separator"],
)
def test_each_click_flips_one_entry_here_and_on_the_server(user, server, values, sent):
    user.build(NODE)
    user.set(NODE, **values)
    sent = list(sent)
    expect_sent(user, sent)
    for index in sorted(2 * [*range(len(sent))]):
        entries(user).nth(index).click()
        sent[index] = not sent[index]
        expect_sent(user, sent)
        answer = server.post("/glyph_encoder/preview", inputs(user))
        assert [not quote["left_out"] for quote in answer["quotes"]] == sent


def test_two_clicks_on_a_computed_prompt_store_nothing(user):
    user.build(NODE, "StringConcatenate", links=[(1, 0, "text")])
    user.set("StringConcatenate", string_a='A banner "SALE"')
    user.run()
    for sent, choices in ((False, "-SALE"), (True, "")):
        entries(user).click()
        expect_sent(user, [sent])
        assert inputs(user)["choices"] == choices


def test_old_choices_are_shown_and_can_be_cleared_and_spare_typed_lettering(user):
    user.build("GlyphTextEncode")
    user.set("GlyphTextEncode", text="A cat", lettering="SALE", choices="-SALE\n+GONE")
    panel = user.panel("GlyphTextEncode")
    expect(panel.locator("span.glyph-entry")).to_have_text(["SALE"])
    expect(panel.locator(".glyph-choices")).to_have_text(re.compile(r"-SALE · \+GONE"))
    panel.get_by_role("button", name="Clear").click()
    expect(panel.locator(".glyph-choices")).to_have_count(0)
    assert [node["inputs"]["choices"] for node in user.graph().values()] == [""]
