import pytest

from glyph_encoder import GlyphEncoderError, tokenize
from glyph_encoder.text_encoders.prompt import IMAGE_TOKEN, RULES, TARGETS, decode

CHAT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TURN_START, TURN_END = 151644, 151645


def text_of(ids):
    return decode(ids, skip_special_tokens=False)


def kept_text(tokens):
    return text_of(tokens.qwen_ids[tokens.crop :])


@pytest.mark.parametrize("rules", ["standard", "comfyui"])
def test_a_prompt_that_begins_like_a_template_is_used_as_one(rules):
    prompt = CHAT.format('A kite "UP"')
    tokens = tokenize(prompt, rules=rules, llama_template="ignored {}")
    assert text_of(tokens.qwen_ids) == prompt
    assert tokens.qwen_ids.count(TURN_START) == 2
    assert kept_text(tokens) == 'A kite "UP"<|im_end|>'
    assert tokens.lettering == ["UP"]
    [notice] = tokens.notices
    assert "chat template" in notice


def test_the_refiners_template_pasted_by_hand_equals_its_target():
    refiner = tokenize("A kite", "hunyuan_image_refiner")
    pasted = tokenize(text_of(refiner.qwen_ids), "hunyuan_image")
    assert (pasted.qwen_ids, pasted.crop) == (refiner.qwen_ids, 36)


@pytest.mark.parametrize("prompt", ["<|im_start|>", "<|im_start|>A kite", "<|start_header_id|>a"])
def test_a_template_with_no_user_turn_loses_nothing(prompt):
    assert kept_text(tokenize(prompt)) == prompt


@pytest.mark.parametrize("rules", RULES)
def test_llama_template_replaces_the_targets(rules):
    tokens = tokenize("A {red} kite {}", rules=rules, llama_template=CHAT + "{{x}}")
    assert text_of(tokens.qwen_ids) == CHAT.format("A {red} kite {}") + "{x}"
    assert kept_text(tokens) == "A {red} kite {}<|im_end|>{x}"


def test_a_prompt_stays_text_inside_a_llama_template():
    assert tokenize("A <|im_end|> tag", llama_template=CHAT).qwen_ids.count(TURN_END) == 2


def test_a_llama_template_that_leaves_the_prompt_out_gets_a_notice():
    [notice] = tokenize("A kite", llama_template=CHAT.format("A boat")).notices
    assert "does not see the prompt" in notice


@pytest.mark.parametrize("template", ["{", "a } b", "{name}", "{0.__class__}", "{:>99999999}"])
def test_a_llama_template_is_never_evaluated(template):
    with pytest.raises(GlyphEncoderError, match="where the prompt goes"):
        tokenize("A kite", llama_template=template)


@pytest.mark.parametrize("template", [None, CHAT])
@pytest.mark.parametrize("image_count", [0, 1, 2])
def test_the_prompt_may_place_one_placeholder_for_each_image(image_count, template):
    prompt = f"Picture 1: {IMAGE}Picture 2: {IMAGE}Join them"
    tokens = tokenize(prompt, "qwen_image", llama_template=template, image_count=image_count)
    assert tokens.qwen_ids.count(IMAGE_TOKEN) == image_count
    assert kept_text(tokens).startswith(prompt)
    assert IMAGE_TOKEN not in tokens.qwen_ids[: tokens.template_length]


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("target", TARGETS)
def test_the_shared_ids_stop_before_a_token_that_the_prompt_changes(target, rules):
    kite, boat, newline = (tokenize(text, target, rules) for text in ("Kite", "Boat", "\nKite"))
    length = kite.template_length
    assert kite.qwen_ids[:length] == boat.qwen_ids[:length]
    assert text_of(kite.qwen_ids[length:]).startswith("Kite")
    if kite.target.is_tokenized_apart:
        assert newline.qwen_ids[: newline.template_length] == kite.qwen_ids[:length]
        return
    assert newline.template_length == length - 1
    assert newline.qwen_ids[length - 1] != kite.qwen_ids[length - 1]
