"""A click flips the entry that was clicked, and a second click restores it."""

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
    expect(panel.locator(".glyph-choices")).to_contain_text(
        "which do not apply now: leave out “SALE” · include “GONE”"
    )
    expect(panel.locator(".glyph-in-charge")).to_contain_text("the advanced input “lettering”")
    user.set("GlyphTextEncode", text='A cat "SALE"', lettering="")
    expect(panel.locator(".glyph-choices")).to_contain_text(
        "Your choices: leave out “SALE” · include “GONE” (not in the prompt now)"
    )
    expect(panel.locator(".glyph-in-charge")).to_have_count(0)
    panel.get_by_role("button", name="Clear").click()
    expect(panel.locator(".glyph-choices")).to_have_count(0)
    assert [node["inputs"]["choices"] for node in user.graph().values()] == [""]


def test_a_choice_stays_with_its_entry_while_equal_ones_come_and_go(user, server):
    user.build(NODE)
    user.set(NODE, text='Left: "SALE". Right: "SALE"')
    expect_sent(user, [True, True])
    entries(user).last.click()
    for text, sent in (
        ('"SALE" Left: "SALE". Right: "SALE"', [True, True, False]),
        ('Right: "SALE". Left: "SALE". Right: "SALE"', [True, True, False]),
        ('Right: "SALE". Left: "SALE"', [False, True]),
        ('West: "SALE". East: "SALE"', [True, False]),
        ('Left: "SALE"', [True]),
        ('Top: "SALE". Left: "SALE". Right: "SALE". Below: "SALE"', [True, True, False, True]),
    ):
        user.set(NODE, text=text)
        expect_sent(user, sent)
        answer = server.post("/glyph_encoder/preview", inputs(user))
        assert [not quote["left_out"] for quote in answer["quotes"]] == sent
    expect(user.panel(NODE).locator(".glyph-choices")).to_contain_text("leave out “SALE” number 3")


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
def test_a_redraw_loses_no_click_and_no_focus_and_moves_no_entry(page, user):
    def boxes():
        return [each.bounding_box() for each in entries(user).all()]

    user.build(NODE)
    user.script("find(values).setSize([320, 330])", NODE)
    user.set(NODE, text='Signs "OPEN ALL DAY", "FRESH BREAD" and "COFFEE", but no "CLOSED" sign')
    sent = [True, True, True, False]
    expect_sent(user, sent)
    page.wait_for_timeout(400)  # two ticks, in which the panel finds its size
    before = boxes()
    for index in (0, 1, 2, 3):
        entries(user).nth(index).hover()
        page.mouse.down()
        page.mouse.up()
        page.mouse.down()
        expect_sent(user, [each != (at == index) for at, each in enumerate(sent)])
        page.mouse.up()
        expect_sent(user, sent)
    for index in (3, 0, 1, 2, 3):  # down to no lettering at all
        entries(user).nth(index).click()
        sent[index] = not sent[index]
        expect_sent(user, sent)
        page.wait_for_timeout(200)
        assert boxes() == before
    for _ in range(2):
        page.keyboard.press("Enter")
        sent[3] = not sent[3]
        expect_sent(user, sent)
        expect(entries(user).last).to_be_focused()


def test_the_label_follows_a_click_on_a_computed_prompt(user):
    user.build(NODE, "StringConcatenate", links=[(1, 0, "text")])
    user.set("StringConcatenate", string_a='A door with no "CLOSED" sign')
    user.run()
    label = user.panel(NODE).locator(".glyph-label")
    expect(label).to_have_text("No lettering")
    entries(user).click()
    expect(label).to_have_text("Lettering")
