import pytest
from hypothesis import given
from hypothesis import strategies as st

from glyph_encoder import GlyphEncoderError, tokenize
from glyph_encoder.text_encoders.prompt import RULES, TARGETS, decode


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("name", ["prompt", "lettering", "llama_template"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("a" * 100_001, "100,001 characters, and the limit is 100,000", id="long"),
        pytest.param("ab\ud83d", r"Character 3 .* lone surrogate \(U\+D83D\)", id="surrogate"),
        pytest.param(7, "must be a string, not int", id="number"),
    ],
)
def test_unusable_text_is_refused_by_name(text, message, name, rules):
    with pytest.raises(GlyphEncoderError, match=message) as refusal:
        tokenize(**{"prompt": "A kite", "rules": rules, name: text})
    assert name in str(refusal.value)


def test_the_qwen_limit_is_exact():
    longest = "7" * (8192 - len(tokenize("").qwen_ids))  # each digit is a token
    assert len(tokenize(longest).qwen_ids) == 8192
    with pytest.raises(GlyphEncoderError, match="8,193 Qwen tokens, and the limit is 8,192"):
        tokenize(longest + "7")


def test_the_byt5_limit_is_exact():
    longest = "x" * (4096 - len('Text "". ') - 1)
    assert len(tokenize(f'"{longest}"').byt5_ids) == 4096
    with pytest.raises(GlyphEncoderError, match="4,097 ByT5 tokens, and the limit is 4,096"):
        tokenize(f'"{longest}x"')


def test_a_template_cannot_multiply_the_prompt_past_the_limit():
    with pytest.raises(GlyphEncoderError, match="filled llama_template has 1,000,000 characters"):
        tokenize("a" * 1000, llama_template="{}" * 1000)


def test_vendor_cuts_the_longest_prompt_instead_of_refusing_it():
    assert len(tokenize("(a:".ljust(100_000, "7"), rules="vendor").qwen_ids) == 1034


@pytest.mark.parametrize("rules", ["standard", "vendor"])
@pytest.mark.parametrize(
    "text",
    ["a\0b", "a\0\1b", "(x:nan)", "(x:inf)", pytest.param("(" * 1500 + ")" * 1500, id="deep")],
)
def test_odd_lettering_is_literal(text, rules):
    tokens = tokenize(f'A sign "{text}"', rules=rules)
    assert tokens.lettering == [text]
    assert text in decode(tokens.qwen_ids)


FRAGMENTS = [*"\"'“”‘’\\(){}\0\r\n a7", "<|im_start|>", "<|start_header_id|>", "user", "</s>"]
FRAGMENTS += ["<|vision_start|><|image_pad|><|vision_end|>", "embedding:", "\ufeff", "\u0301"]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.sampled_from(list(TARGETS)),
    st.sampled_from(RULES),
    st.sampled_from([None, "{}"]),
    st.integers(0, 2),
)
def test_any_text_gives_ids_that_the_models_can_take(prompt, target, rules, template, image_count):
    tokens = tokenize(prompt, target, rules, llama_template=template, image_count=image_count)
    assert 0 <= tokens.crop < len(tokens.qwen_ids)
    assert 0 <= tokens.template_length < len(tokens.qwen_ids)
    assert all(0 <= id_ < 152_064 for id_ in tokens.qwen_ids)
    assert (tokens.byt5_ids is None) == (tokens.lettering == [])
    assert all(0 <= id_ < 1510 for id_ in tokens.byt5_ids or ())
