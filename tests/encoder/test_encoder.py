"""`TextEncoder` as a caller sees it, without the cache."""

import dataclasses
import math

import pytest
import safetensors.torch
import torch

import glyph_encoder as ge
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.cpu import compiled

PROMPT = 'A sign that says "OPEN"'
PROMPTS = [PROMPT, "", "\nleading newline", "a fox " * 90, PROMPT, 'two "A" and "B"']


def test_conditioning_is_unpadded_and_has_glyphs_only_with_lettering(load):
    lettered, plain = load().encode([PROMPT, "a cat"])
    [[text, options]] = lettered.conditioning()
    assert text.shape == (1, len(lettered.tokens.qwen_ids) - 34, 256)
    assert options.keys() == {"pooled_output", "conditioning_byt5small"}
    assert options["conditioning_byt5small"].shape == (1, len('Text "OPEN". ') + 1, 1472)
    assert plain.glyphs is None
    assert plain.conditioning()[0][1] == {"pooled_output": None}


def test_files_go_to_their_model_by_content(load, qwen_in, byt5_file):
    [swapped] = load(qwen=byt5_file, byt5=qwen_in("bf16")).encode([PROMPT])
    [expected] = load().encode([PROMPT])
    assert torch.equal(swapped.text, expected.text)
    assert torch.equal(swapped.glyphs, expected.glyphs)


def test_quotes_without_byt5_get_a_notice(load):
    [result] = load(byt5=None).encode([PROMPT])
    assert result.glyphs is None
    assert any("ByT5" in notice for notice in result.notices)


@pytest.mark.parametrize("precision", ["balanced", "exact"])
def test_bits_do_not_depend_on_what_was_encoded_before(load, precision):
    used = load(precision=precision)
    used.encode(PROMPTS)
    for prompt in [*PROMPTS, f"{PROMPT} at night"]:
        [again], [fresh] = used.encode([prompt]), load(precision=precision).encode([prompt])
        assert torch.equal(again.text, fresh.text)


def test_the_template_is_computed_once(load, passes):
    encoder = load()
    lengths = [encoder.encode([prompt])[0].text.shape[1] for prompt in ("a cat", "two dogs")]
    assert passes["qwen"] == [34 + lengths[0], lengths[1]]


def test_writing_into_a_result_changes_no_other(load):
    encoder = load(precision="fast")
    [first] = encoder.encode([PROMPT])
    kept = first.text.clone()
    first.text.zero_()
    assert torch.equal(encoder.encode([PROMPT])[0].text, kept)


@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-4), ("balanced", 0.01)])
def test_a_batch_is_one_unpadded_pass_and_equals_single_encodes(load, passes, precision, tolerance):
    encoder = load(precision=precision)
    prompts = [prompt for prompt in PROMPTS if not prompt.startswith("\n")]
    batch = encoder.encode(prompts)
    distinct = dict(zip(prompts, batch, strict=True)).values()
    assert passes["qwen"] == [34 + sum(result.text.shape[1] for result in distinct)]
    assert len(passes["byt5"]) == 1
    for prompt, together in zip(PROMPTS, encoder.encode(PROMPTS), strict=True):
        [alone] = encoder.encode([prompt])
        assert relative_error(together.text, alone.text) < tolerance
        assert alone.glyphs is None or relative_error(together.glyphs, alone.glyphs) < 1e-4


def test_a_large_batch_is_split_into_bounded_passes(load, passes):
    results = load().encode([f"{number} " + "fox " * 100 for number in range(25)])
    assert len(results) == 25
    assert len(passes["qwen"]) > 2
    assert max(passes["qwen"]) <= 34 + 1024


def saved(path, state):
    safetensors.torch.save_file(state, path)
    return path


def test_what_the_target_does_not_read_is_never_touched(load, tmp_path):
    size = dataclasses.replace(standins.SMALL_QWEN, vision=standins.SMALL_VISION, lm_head=True)
    state = standins.qwen_state(size)
    for key in state:
        if key.startswith(("model.layers.2", "model.layers.3", "model.norm", "visual", "lm_head")):
            state[key].fill_(math.nan)
    [result] = load(qwen=saved(tmp_path / "poisoned", state)).encode([PROMPT])
    assert torch.equal(result.text, load("fp32").encode([PROMPT])[0].text)


@pytest.mark.parametrize("precision", ["balanced", "exact", "fast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_nan_in_qwen_names_the_file_and_is_not_cached(load, int8, tmp_path, precision, dtype):
    state = standins.qwen_state()
    key = "model.layers.1.mlp.up_proj.weight"
    state[key][3, 5] = math.nan
    path = saved(tmp_path / "broken.safetensors", {**state, key: state[key].to(dtype)})
    encoder = load(qwen=path, precision=precision, cache_dir=tmp_path / "cache")
    for _ in range(2):
        with pytest.raises(ge.GlyphEncoderError, match=r"broken\.safetensors gave NaN"):
            encoder.encode([PROMPT])
    assert encoder.combined.cache.store.info().entries == 0


def test_a_nan_in_byt5_names_the_file(load, tmp_path):
    state = standins.byt5_state()
    state["encoder.block.1.layer.1.DenseReluDense.wo.weight"][0, 0] = math.inf
    with pytest.raises(ge.GlyphEncoderError, match="glyphs gave NaN"):
        load(byt5=saved(tmp_path / "glyphs", state)).encode([PROMPT])


@pytest.mark.parametrize("option", ["target", "rules", "precision", "device"])
def test_an_unknown_option_lists_the_choices(load, option):
    with pytest.raises(ge.GlyphEncoderError, match=f"Unknown {option} 'x'. Choose one of"):
        load(**{option: "x"})


def test_misuse_is_explained(load):
    assert load().encode([]) == []
    with pytest.raises(ge.GlyphEncoderError, match=r"encode\(\[prompt\]\)"):
        load().encode(PROMPT)
    with pytest.raises(ge.GlyphEncoderError, match="tokens are for qwen_image"):
        load().encode_tokens([ge.tokenize(PROMPT, "qwen_image")])


@pytest.mark.parametrize("precision", ["balanced", "fast"])
def test_an_encode_changes_no_layer(load, int8, precision):
    def state():
        engines = encoder.combined.text, encoder.combined.glyphs
        modules = [module for engine in engines for module in engine.model.modules()]
        return [
            {key: id(value) for key, value in (vars(m) | m._parameters).items()} for m in modules
        ]

    encoder = load("fp8_scaled", precision=precision)
    before = state()
    encoder.encode(PROMPTS)
    assert state() == before


def test_the_report_names_the_kernels(load, kernels):
    told = "compiled" if compiled.why_not() is None else "plain torch, which is slower"
    assert f"\nKernels: {told}" in load(precision="exact").encode([PROMPT])[0].report()


@pytest.mark.parametrize("kernels", ["compiled"], indirect=True)
def test_the_report_names_formats_that_the_kernels_leave_to_torch(load, kernels):
    assert load("Q5_1").encode([PROMPT])[0].status.kernels == "compiled, but torch's for Q5_1"
