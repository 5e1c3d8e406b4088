import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glyph_encoder import tokenize
from glyph_encoder.text_encoders.prompt import TARGETS
from glyph_encoder.text_encoders.prompt.quotes import match_quotes, read_quotes

PAIRS = ['""', "“”", "‘’", "「」", "『』", "«»", "„“", "„”", "＂＂", '“"', '"”', "”“", "””"]
DISTRACTIONS = [
    'a 27" monitor',
    "a man 5'10\" tall",
    'an 8" x 10" print',
    "the dancers' shoes",
    "a dog’s bowl",
    "rock 'n' roll",
    "from the '90s",
    "《山水》",
]

entries = st.builds(
    "{}{}{}".format,
    st.sampled_from("AÉ营Я"),
    st.text("ains(:)<!, ", max_size=12),
    st.sampled_from("NSs中!)"),
)
quotes = st.builds(
    lambda pair, entry: (f"a sign {pair[0]}{entry}{pair[1]} nearby", [entry]),
    st.sampled_from(PAIRS),
    entries,
)
clauses = st.lists(quotes | st.sampled_from([(text, []) for text in DISTRACTIONS]), max_size=6)
jumbles = st.text("\"'“”‘’„«»「」\\ \n,.27asné字", max_size=40)


def read(prompt):
    reading = read_quotes(prompt)
    return reading.lettering, reading.unpaired


def test_labelled_prompts(lettering_case):
    tokens = tokenize(lettering_case["prompt"], lettering_case.get("target", "hunyuan_image"))
    assert tokens.lettering == lettering_case["lettering"]


@given(clauses, st.sampled_from([", ", ". ", "\n"]))
def test_quotes_are_found_in_order_among_other_marks(parts, separator):
    prompt = separator.join(text for text, _ in parts)
    assert read(prompt) == ([entry for _, found in parts for entry in found], [])


@given(quotes, clauses, st.sampled_from(['"{}', '{}"', '"{}"', "“{}”", "'{}'"]))
def test_marks_left_from_pasting_change_nothing(first, others, frame):
    parts = [first, *others]
    prompt = frame.format(f"A street, {', '.join(text for text, _ in parts)}, at dusk")
    assert read_quotes(prompt).lettering == [entry for _, found in parts for entry in found]


@given(jumbles)
def test_any_lettering_is_trimmed_text_of_the_prompt_in_order(prompt):
    lettering, unpaired = read(prompt)
    assert all(entry.strip().splitlines() == [entry] for entry in lettering)
    in_order = ".*".join(re.escape(entry.replace("\\", "")) for entry in lettering)
    assert re.search(in_order, prompt.replace("\\", ""), re.DOTALL)
    assert all(prompt[at] in "\"'“”‘’„«»「」," for at in unpaired)


@given(jumbles)
def test_text_as_editors_save_it_gives_the_same_tokens(prompt):
    saved = "\ufeff" + unicodedata.normalize("NFD", prompt).replace("\n", "\r\n")
    assert tokenize(saved) == tokenize(prompt)


@given(jumbles)
def test_the_makers_patterns_equal_regular_expressions(prompt):
    image, video = TARGETS["hunyuan_image"].quotes, TARGETS["hunyuan_video_15"].quotes
    by_pair = [text for a, b in ('""', "‘’", "“”") for text in re.findall(f"{a}(.*?){b}", prompt)]
    in_one_pass = [quote[1:-1] for quote in re.findall('".*?"|“.*?”', prompt)]
    assert match_quotes(prompt, image).lettering == by_pair
    assert match_quotes(prompt, video).lettering == in_one_pass


def test_a_prompt_crowded_with_marks_is_still_read():
    prompt = 'A 27" monitor showing "Room 101" and ‘Joe’s’. ' * 500
    assert read(prompt) == (["Room 101", "Joe’s"] * 500, [])


def test_forty_thousand_unmatched_marks_give_no_lettering():
    lettering, unpaired = read(" “a" * 40_000)
    assert lettering == []
    assert unpaired == list(range(1, 120_000, 3))


@pytest.mark.parametrize("rules", ["standard", "vendor", "comfyui"])
@pytest.mark.parametrize("lettering", ['\ufeff Say "hi" \r\n\r\n2', ['Say "hi"', " ", "2"]])
def test_given_lettering_replaces_the_quotes(lettering, rules):
    prompt = '{"style": "Blade Runner", "size": "27""}'
    tokens = tokenize(prompt, rules=rules, lettering=lettering)
    assert tokens.glyph_text == 'Text "Say "hi"". Text "2". '
    assert tokens.qwen_ids == tokenize(prompt, rules=rules).qwen_ids
    assert tokens.notices == []


@pytest.mark.parametrize("nothing", ["", " \n", []])
def test_empty_lettering_turns_the_quotes_off(nothing):
    tokens = tokenize('In the style of "Blade Runner"', lettering=nothing)
    assert (tokens.lettering, tokens.glyph_text, tokens.byt5_ids) == ([], None, None)
