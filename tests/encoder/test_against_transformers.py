import dataclasses

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools import standins, trained
from glyph_encoder.devtools.oracles import (
    hidden_states,
    reference_byt5,
    reference_qwen,
    relative_error,
)
from glyph_encoder.text_encoders.weights import open_encoders

pytestmark = pytest.mark.usefixtures("kernels")

PROMPT = 'A poster headed “夜市” that says "Doors open (7:30)"'
# facts from the makers' code: (hidden state, rows cropped)
TARGETS = {
    "hunyuan_image": (-3, 34),
    "hunyuan_image_refiner": (-3, 36),
    "hunyuan_video_15": (-3, 108),
    "qwen_image": (None, 34),
}


def values_of(weights):
    return {key: stored.dequantize() for key, stored in weights.tensors.items()}


@pytest.fixture(scope="module")
def qwen():
    return reference_qwen(standins.qwen_state(), standins.SMALL_QWEN)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("prompt", [PROMPT, "", "\n\nafter blank lines", "word " * 600], ids=len)
def test_exact_qwen(load, qwen, target, prompt):
    layer, crop = TARGETS[target]
    [result] = load("fp32", target=target, precision="exact").encode([prompt])
    expected = hidden_states(qwen, ge.tokenize(prompt, target).qwen_ids, layer)[:, crop:]
    assert result.text.dtype == torch.float32
    assert relative_error(result.text, expected) < 1e-4


def test_heads_that_share_several_keys(load, tmp_path):
    size = dataclasses.replace(standins.SMALL_QWEN, width=768, heads=6, kv_heads=2, blocks=3)
    encoder = load(qwen=standins.write_qwen(tmp_path / "wide", size), precision="exact")
    [result] = encoder.encode([PROMPT])
    reference = reference_qwen(values_of(encoder.qwen_weights), size)
    expected = hidden_states(reference, result.tokens.qwen_ids, -3)[:, 34:]
    assert relative_error(result.text, expected) < 1e-4


@pytest.mark.parametrize("lettering", ["A", "Doors open (7:30)", "很长的招牌 " * 40], ids=len)
@pytest.mark.parametrize("precision", ["exact", "balanced"])
def test_byt5_is_exact_in_any_precision(load, lettering, precision):
    encoder = load(precision=precision)
    [result] = encoder.encode([f'A sign "{lettering}"'])
    reference = reference_byt5(values_of(encoder.byt5_weights), standins.SMALL_BYT5)
    assert relative_error(result.glyphs, hidden_states(reference, result.tokens.byt5_ids)) < 1e-4


@pytest.mark.parametrize("storage", ["bf16", "fp16", "fp8_scaled", "Q8_0", "Q4_K", "Q5_1", "BF16"])
def test_every_precision_on_every_storage(load, int8, qwen_in, storage):
    weights, _ = open_encoders([qwen_in(storage)])
    reference = reference_qwen(values_of(weights), standins.SMALL_QWEN)
    expected = hidden_states(reference, ge.tokenize(PROMPT).qwen_ids, -3)[:, 34:]
    for precision, tolerance in (("exact", 1e-4), ("balanced", 0.01), ("fast", 0.03)):
        [result] = load(storage, precision=precision).encode([PROMPT])
        assert relative_error(result.text, expected) < tolerance, precision


def downloading(measure):
    try:
        return measure()
    except OSError as error:
        pytest.skip(f"The trained model cannot be downloaded: {error}")


def test_trained_qwen_blocks(int8):
    errors = downloading(trained.qwen_errors)
    assert errors["exact"] < 1e-4
    assert errors["balanced"] <= errors["all bf16"]
    assert errors["fast"] < min(errors["fp8 file"], 0.047)


def test_trained_t5_blocks():
    errors = downloading(trained.byt5_errors)
    assert errors["every precision"] < min(errors["all bf16"], 1e-4)
