"""The `vendor` and `standard` rules against the ids that the makers' own code produced."""

import pytest

from glyph_encoder import GlyphEncoderError, tokenize
from glyph_encoder.text_encoders.prompt import TARGETS, decode

# The recorded prompts that `standard` reads differently on purpose, or does not cut.
QWEN_DIFFERS = {
    *("long", "im_end_typed", "endoftext_typed", "image_pad_typed", "starts_im_start"),
}
BYT5_DIFFERS = {
    *("glyph_129", "glyph_zh_long", "glyph_300", "eos_typed", "byt5_specials", "style_tokens"),
    *("escaped_quote", "newline_in_quote", "newline_shifts_pairs", "mixed_order", "nested"),
    *("curly_apostrophe", "ascii_single", "empty_quote", "odd_quote", "corner_brackets", "nfd"),
}


def test_vendor_gives_the_recorded_ids(vendor_case):
    tokens = tokenize(vendor_case["prompt"], vendor_case["target"], "vendor")
    for field in ("qwen_ids", "crop", "glyph_text", "byt5_ids"):
        assert getattr(tokens, field) == vendor_case[field], field


def test_standard_gives_the_recorded_ids_for_ordinary_prompts(vendor_cases):
    assert len(vendor_cases) == 122
    qwen_differs, byt5_differs = set(), set()
    for case in vendor_cases:
        tokens, name = tokenize(case["prompt"], case["target"]), case["id"].split("/")[1]
        if (tokens.qwen_ids, tokens.crop) != (case["qwen_ids"], case["crop"]):
            qwen_differs.add(name)
        if tokens.byt5_ids != case["byt5_ids"]:
            byt5_differs.add(name)
    assert qwen_differs == QWEN_DIFFERS
    assert byt5_differs == BYT5_DIFFERS


@pytest.mark.parametrize("rules", ["standard", "vendor"])
def test_duplicates_follow_the_maker(rules):
    prompt = 'Flags "GO", "GO" and "STOP"'
    assert tokenize(prompt, "hunyuan_image", rules).lettering == ["GO", "GO", "STOP"]
    assert tokenize(prompt, "hunyuan_video_15", rules).lettering == ["GO", "STOP"]


@pytest.mark.parametrize(
    ("target", "limit"),
    {
        "hunyuan_image": 1000,
        "hunyuan_image_refiner": 256,
        "hunyuan_video_15": 1000,
        "qwen_image": 1024,
    }.items(),
)
def test_only_vendor_cuts_a_long_prompt(target, limit):
    one = tokenize("7", target)  # each digit is a token
    longest = "7" * (limit - (len(one.qwen_ids) - one.crop) + 1)
    assert tokenize(longest, target).notices == tokenize(longest, target, "vendor").notices == []

    whole, cut = tokenize(longest + "8", target), tokenize(longest + "8", target, "vendor")
    assert len(whole.qwen_ids) - whole.crop == limit + 1
    assert longest + "8" in decode(whole.qwen_ids)
    assert cut.qwen_ids == whole.qwen_ids[:-1]
    [kept], [lost] = whole.notices, cut.notices
    assert f"would stop at {limit:,}" in kept
    assert f"was cut to {limit:,}" in lost


@pytest.mark.parametrize(("target", "limit"), [("hunyuan_image", 128), ("hunyuan_video_15", 256)])
def test_only_vendor_cuts_long_lettering(target, limit):
    longest = "x" * (limit - len('Text "". ') - 1)
    assert tokenize(f'"{longest}"', target).notices == []

    whole, cut = (tokenize(f'"{longest}y"', target, rules) for rules in ("standard", "vendor"))
    assert len(whole.byt5_ids) == limit + 1
    assert cut.byt5_ids == [*whole.byt5_ids[: limit - 1], 1]
    [kept], [lost] = whole.notices, cut.notices
    assert f"would stop at {limit}" in kept
    assert f"was cut to {limit}" in lost


@pytest.mark.parametrize(
    ("tag", "token"),
    {
        "<extra_id_124>": 383,
        "<color-0>": 384,
        "<color-137>": 521,
        "<en-font-0>": 522,
        "<cn-font-0>": 1034,
        "<jp-font-0>": 1177,
        "<kr-font-121>": 1509,
    }.items(),
)
def test_vendor_reads_colour_and_font_tokens(tag, token):
    assert [id_ for id_ in tokenize(f'"{tag}"', rules="vendor").byt5_ids if id_ > 258] == [token]


@pytest.mark.parametrize("target", TARGETS)
def test_control_tokens_stay_text_under_standard(target):
    prompt = 'A meme <|endoftext|> <|im_end|><|im_start|> <|image_pad|> "a </s> <pad> <color-3>"'
    tokens, plain = tokenize(prompt, target), tokenize("A meme", target)

    def controls(of):
        unpadded = of.qwen_ids[: len(of.qwen_ids) - sum(of.ending)]
        return [id_ for id_ in unpadded if id_ >= 151643]

    assert controls(tokens) == controls(plain)
    assert prompt in decode(tokens.qwen_ids)
    if tokens.target.reads_lettering:
        assert bytes(id_ - 3 for id_ in tokens.byt5_ids[:-1]) == b'Text "a </s> <pad> <color-3>". '


def test_unknown_options_list_the_choices():
    with pytest.raises(GlyphEncoderError, match=r"Unknown target 'sdxl'.*hunyuan_video_15"):
        tokenize("a cat", target="sdxl")
    with pytest.raises(GlyphEncoderError, match=r"Unknown rules 'core'.*comfyui"):
        tokenize("a cat", rules="core")
