"""`rules=comfyui` against ComfyUI's own tokenizers, which have their own vocabulary files."""

import json
from pathlib import Path

import pytest
import torch
from comfy import sd1_clip
from comfy.text_encoders import hunyuan_image, hunyuan_video, qwen_image
from hypothesis import given
from hypothesis import strategies as st

from glyph_encoder import tokenize
from glyph_encoder.text_encoders.prompt import IMAGE_TOKEN, TARGETS

CASES = Path(__file__).parent.parent / "prompt" / "cases"
PROMPTS = dict.fromkeys(
    json.loads(line)["prompt"]
    for name in ("vendor_tokens", "lettering")
    for line in (CASES / f"{name}.jsonl").read_bytes().splitlines()
)
FIRST_TARGETS = ("hunyuan_image", "hunyuan_image_refiner", "hunyuan_video_15", "qwen_image")
CHAT = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def core():
    image, video = hunyuan_image.HunyuanImageTokenizer(), hunyuan_video.HunyuanVideo15Tokenizer()
    # The one thing that the rules leave out on purpose.
    image.byt5.disable_weights = video.byt5.disable_weights = True
    return {
        "hunyuan_image": image,
        "hunyuan_image_refiner": image,
        "hunyuan_video_15": video,
        "qwen_image": qwen_image.QwenImageTokenizer(),
    }


def ids_of(pairs, key):
    if key not in pairs:
        return None
    [section] = pairs[key]
    return [IMAGE_TOKEN if isinstance(item, dict) else item for item, _ in section]


def assert_same_ids(core, target, prompt, llama_template=None, image_count=0):
    ours = tokenize(
        prompt, target, "comfyui", llama_template=llama_template, image_count=image_count
    )
    images = [torch.zeros(1, 28, 28, 3)] * image_count
    theirs = core[target].tokenize_with_weights(
        prompt, llama_template=llama_template, images=images
    )
    assert ours.qwen_ids == ids_of(theirs, "qwen25_7b"), prompt
    # The refiner's diffusion model has no use for the ByT5 ids that core makes.
    if target == "hunyuan_image_refiner":
        assert ours.byt5_ids is None
        return
    assert ours.byt5_ids == ids_of(theirs, "byt5"), prompt


@pytest.mark.parametrize("target", FIRST_TARGETS)
def test_recorded_prompts(core, target):
    for prompt in PROMPTS:
        if "embedding:" not in prompt:
            assert_same_ids(core, target, prompt)


@given(
    target=st.sampled_from(FIRST_TARGETS),
    pieces=st.lists(
        st.sampled_from([*'"“”‘’\\(){} \n\0\1', "<|im_start|>", "</s>", "<pad>", "e\u0301"])
        | st.text(max_size=5),
        max_size=12,
    ),
)
def test_any_text(core, target, pieces):
    assert_same_ids(core, target, "".join(pieces))


@pytest.mark.parametrize("target", FIRST_TARGETS)
def test_templates_and_images(core, target):
    assert_same_ids(core, target, 'A kite "UP"', llama_template=CHAT)
    assert_same_ids(core, target, f"Picture 1: {IMAGE}Picture 2: {IMAGE}Join them", CHAT, 2)


def test_an_embedding_that_is_not_there_is_text(core):
    assert_same_ids(core, "hunyuan_image", "A slide about embedding:vectors")


def test_times_in_lettering_are_not_weights(core, monkeypatch):
    monkeypatch.setattr(core["hunyuan_image"].byt5, "disable_weights", False)
    prompt = 'A door marked "Doors open (7:30)"'
    [theirs] = core["hunyuan_image"].tokenize_with_weights(prompt)["byt5"]
    assert 30 in {weight for _, weight in theirs}
    assert tokenize(prompt, rules="comfyui").glyph_text == 'Text "Doors open (7:30)". '


class RowNumbers(torch.nn.Module):
    """Takes Qwen's place under core's cropping code: each output row holds its own number."""

    def encode_token_weights(self, pairs):
        rows = torch.arange(len(pairs[0]))[None]
        return rows, None, {"attention_mask": torch.ones_like(rows)}


@pytest.mark.parametrize("target", FIRST_TARGETS)
def test_the_crop_is_cores(core, target):
    is_hunyuan = target != "qwen_image"
    model_class = hunyuan_image.HunyuanImageTEModel if is_hunyuan else qwen_image.QwenImageTEModel
    model = model_class.__new__(model_class)  # its constructor would build seven billion weights
    sd1_clip.SD1ClipModel.__init__(model, name="qwen25_7b", clip_model=lambda **_: RowNumbers())
    model.byt5_small = None
    refiner = TARGETS["hunyuan_image_refiner"].template.format("A kite")
    odd = ["<|im_start|>A kite", "<|start_header_id|>A kite", "A <|im_start|>user\nkite"]
    for prompt in ["A kite", "", "\nA kite", CHAT.format("A kite"), refiner, *odd]:
        rows, _, _ = model.encode_token_weights(core[target].tokenize_with_weights(prompt))
        assert tokenize(prompt, target, "comfyui").crop == rows[0, 0], prompt
