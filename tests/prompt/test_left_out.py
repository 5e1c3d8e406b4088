"""Quotes that are not sent to ByT5: their reasons, the user's choices, and the reader's limits."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glyph_encoder import GlyphEncoderError, tokenize
from glyph_encoder.devtools.links import ROOT
from glyph_encoder.text_encoders.prompt import report, report_data
from glyph_encoder.text_encoders.prompt.quotes import Quote, Reason, meaning, read_quotes

PROMPT = 'A sign "OPEN" in the style of "Metropolis", with no "CLOSED" sign'
PASTED = "A wide shot of a harbour at dawn, with gulls"


@pytest.mark.parametrize(
    ("prompt", "text", "reason"),
    [
        ('{"mood": "calm"}', "calm", Reason.JSON),
        ('<p class="lead">', "lead", Reason.HTML),
        (f'"{PASTED}"', PASTED, Reason.PASTED),
        ("A 'vintage' poster \"Nova\"", "vintage", Reason.EMPHASIS),
        ('A door, no "EXIT"', "EXIT", Reason.NEGATED),
        ('A "wet plate" look', "wet plate", Reason.REFERENCE),
        ('She whispers "hush"', "hush", Reason.SPEECH),
    ],
)
def test_what_is_left_out_is_reported_with_its_reason_and_can_be_chosen(prompt, text, reason):
    tokens = tokenize(prompt, "hunyuan_video_15")
    assert tokens.quotes[0] == Quote(text, reason) and text not in tokens.lettering
    assert f"Left out ({reason.value}): {text}" in report(tokens).splitlines()
    assert report_data(tokens)["quotes"][0] == {"text": text, "left_out": reason.name.lower()}
    chosen = tokenize(prompt, "hunyuan_video_15", choices=f"+{text}")
    assert chosen.glyph_text.startswith(f'Text "{text}". ')


def test_the_page_has_the_same_reasons_in_both_languages():
    def reasons(language):
        phrases = json.loads((ROOT / "web" / "words" / f"{language}.json").read_bytes())["phrases"]
        own = (key for key in phrases if key.startswith("left_out_"))
        return {key.removeprefix("left_out_"): phrases[key] for key in own}

    english, chinese = reasons("en"), reasons("zh")
    assert english == {reason.name.lower(): reason.value for reason in Reason}
    assert chinese.keys() == english.keys()


@pytest.mark.parametrize(
    ("choices", "lettering"),
    [
        ("", ["OPEN"]),
        ("+CLOSED\r\n\r\n+Metropolis\n", ["OPEN", "Metropolis", "CLOSED"]),
        ("-OPEN", []),
        ("-OPEN\n+OPEN", ["OPEN"]),
        ("+GONE\n-open", ["OPEN"]),
    ],
)
def test_choices_keep_the_reading_order_and_leave_qwen_alone(choices, lettering):
    tokens = tokenize(PROMPT, choices=choices)
    assert (tokens.lettering, tokens.qwen_ids) == (lettering, tokenize(PROMPT).qwen_ids)
    assert tokens.byt5_ids == tokenize(PROMPT, lettering=lettering).byt5_ids


@pytest.mark.parametrize(
    ("choices", "sent"),
    [("2+A", [1, 1, 1]), ("1-A", [0, 0, 1]), ("-A\n3+A", [0, 0, 1]), ("3+A\n-A", [0, 0, 0])],
)
def test_a_numbered_choice_is_about_one_of_several_equal_entries(choices, sent):
    tokens = tokenize('A sign "A", no "A" flag, and a mug that says "A"', choices=choices)
    assert [not quote.left_out for quote in tokens.quotes] == sent
    assert [quote.left_out for quote in tokens.quotes_as_read] == [None, Reason.NEGATED, None]


@pytest.mark.parametrize("mark", ["\u2028", "\x85", "\x0b", "\r"])
def test_an_entry_with_an_unusual_line_break_can_be_chosen(mark):
    choices = f"-A{mark}B".replace("\r", " ")
    assert tokenize(f'"A{mark}B" "C"', rules="vendor", choices=choices).lettering == ["C"]


def test_choices_leave_given_lettering_alone():
    assert tokenize(PROMPT, lettering="OPEN", choices="-OPEN").lettering == ["OPEN"]


def test_a_choice_without_a_sign_is_refused():
    with pytest.raises(GlyphEncoderError, match=r"'OPEN' has no sign.*\+TEXT"):
        tokenize(PROMPT, choices="OPEN")


@pytest.mark.parametrize("rules", ["vendor", "comfyui"])
def test_the_other_rules_leave_out_only_what_the_user_does(rules):
    assert tokenize(PROMPT, rules=rules).lettering == ["OPEN", "Metropolis", "CLOSED"]
    assert tokenize(PROMPT, rules=rules, choices="-OPEN").lettering == ["Metropolis", "CLOSED"]


def test_a_video_sends_a_text_once_though_it_is_also_spoken():
    prompt = 'A sign reads "Stop". She shouts "Stop". A flag reads "Stop".'
    for choices in ("", "+Stop"):
        assert tokenize(prompt, "hunyuan_video_15", choices=choices).lettering == ["Stop"]


plain = st.text("ab 字,:{}[]\\/\n", max_size=12)
documents = st.recursive(
    plain | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(plain, inner, max_size=3),
    max_leaves=10,
)


@given(documents, documents, st.sampled_from([None, 2]), st.booleans())
def test_any_json_gives_its_title_and_nothing_else(first, last, indent, escaped):
    document = {"a": first, "title": 'Zoë’s 27" TV', "z": last}
    text = json.dumps(document, indent=indent, ensure_ascii=escaped)
    reading = read_quotes(f'A sign "ONE". {text} A mug "TWO".')
    assert (reading.lettering, reading.unpaired) == (["ONE", 'Zoë’s 27" TV', "TWO"], [])


@given(st.lists(st.sampled_from([*"\"'“”{}[]:,\\ \n", '{"a":', "text", "<p a=", ">", "\\ud83d"])))
def test_broken_structure_never_fails(pieces):
    assert all(entry.encode() for entry in tokenize("".join(pieces)).lettering)


def test_cues_see_a_bounded_window_however_long_the_prompt(monkeypatch):
    """That is what keeps judging linear."""
    lengths, first_cue = [], meaning._first_cue

    def measuring(lead, before, text, after, is_video):
        lengths.extend([len(lead), len(before), len(after)])
        return first_cue(lead, before, text, after, is_video)

    monkeypatch.setattr(meaning, "_first_cue", measuring)
    assert read_quotes(("fox " * 5000 + 'a sign "A" ') * 3, True).lettering == ["A"] * 3
    assert max(lengths) == 100


@pytest.mark.parametrize(
    ("prompt", "lettering"),
    [
        ('A sign "ONE" and "TWO", the guard shouts "Stop!"', ["ONE", "TWO"]),
        ('A sign "ONE", "TWO" and "THREE", the guard shouts.', ["ONE", "TWO", "THREE"]),
        ('A wall with "ONE", the guard shouts, "Stop!"', ["ONE"]),
        ('"Stop", the guard shouts. A sign "ONE"', ["ONE"]),
        ('"Wait," the guard shouts, "stop!"', []),
        ('He shouts "Go" and "Run", the guard shouts "Stop!"', []),
    ],
)
def test_a_speaker_takes_only_the_quotes_that_are_spoken(prompt, lettering):
    assert read_quotes(prompt, is_video=True).lettering == lettering


@pytest.mark.parametrize("rules", ["standard", "vendor"])
@pytest.mark.parametrize(
    ("prompt", "choices", "sent"),
    [
        ('"A" Left: "A". Right: "A"', "2/2[Right|]-A", [True, True, False]),
        ('"A" top, "A" left, "A" right', "1/2[|left]-A", [True, False, True]),
        ("“A”左边“A”右边“A”", "2/2[右 边|]-A", [True, True, False]),
        ('West: "A". East: "A"', "2/2[Right|]-A", [True, False]),
        ('Right: "A"', "1/2[Left|Right]-A", [True]),
        ('"A" Left: "A". Right: "A"', "2-A", [True, False, True]),
    ],
)
def test_a_choice_finds_its_entry_by_the_words_beside_it(prompt, choices, sent, rules):
    quotes = tokenize(prompt, rules=rules, choices=choices).quotes
    assert [not quote.left_out for quote in quotes] == sent
