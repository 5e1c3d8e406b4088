"""Greedy text of a trained model, against that of `transformers`."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from glyph_encoder.devtools import trained
from glyph_encoder.text_encoders.cpu import compiled
from glyph_encoder.text_encoders.cpu.runner import CpuRunner
from glyph_encoder.text_encoders.cpu.stepping import StepRunner
from glyph_encoder.text_encoders.engine.decoder import DecoderEngine
from glyph_encoder.text_encoders.engine.request import Request
from glyph_encoder.text_encoders.engine.writing import Job, WritingEngine
from glyph_encoder.text_encoders.families import QWEN25_VL, Rope
from glyph_encoder.text_encoders.models.decoder import Decoder
from glyph_encoder.text_encoders.models.runner import Mask, Overlay
from glyph_encoder.text_encoders.weights import open_encoders

TOKENS = 16


def test_greedy_text_equals_that_of_transformers():
    try:
        reference, [prompt, *_] = trained._load(
            trained.LIKE_QWEN, transformers.AutoModelForCausalLM
        )
    except OSError as error:
        pytest.skip(f"The trained model cannot be downloaded: {error}")
    settings = reference.config
    rope = Rope(settings.head_dim, settings.rope_parameters["rope_theta"], (settings.head_dim,))
    family = replace(QWEN25_VL, rope=rope, epsilon=settings.rms_norm_eps)
    model = Decoder(trained._weights(family, reference.state_dict()))
    engine = WritingEngine(DecoderEngine(model, "exact", Path()), model.embed_tokens.stored)

    def embedded(ids):
        return model.embed_tokens(torch.tensor(ids), Overlay())

    def greedily(text):
        ids = [int(text.logits(text.prefill(Request(embedded(prompt)))).argmax())]
        while len(ids) < TOKENS:
            ids.append(int(text.logits(text.step(embedded(ids[-1:]), None)).argmax()))
        return ids

    found = engine.write(Job(len(prompt), TOKENS, greedily), trained._host(None)).rows.tolist()
    expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=TOKENS)
    assert found == expected[0, len(prompt) :].tolist() and len(set(found)) > TOKENS / 2


@pytest.mark.parametrize("seen", [4, 5, 6, 40])
def test_a_step_sees_only_the_keys_in_its_window(qwen_in, tmp_path, seen):
    if compiled.why_not():
        pytest.skip("Steps need the compiled kernels.")
    runner = StepRunner(CpuRunner(open_encoders([qwen_in("bf16")])[0], "exact", tmp_path))
    queries, out = torch.zeros(1, 2, 128), torch.empty(1, 2, 128)
    keys, values = torch.ones(1, seen, 128), torch.eye(seen, 128)[None]
    runner.attention(queries, keys, values, Mask(is_causal=True, window=5), out)
    # All scores are equal, and each value marks its key's place.
    torch.testing.assert_close(out[0, 1], values[0, -5:].mean(0))
