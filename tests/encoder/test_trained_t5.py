"""Each precision on a trained T5, whose activations have the outliers that random ones lack."""

from pathlib import Path

import pytest
import torch
import transformers

from glyph_encoder.devtools.oracles import hidden_states, relative_error
from glyph_encoder.devtools.trained import LIKE_BYT5, PROMPTS
from glyph_encoder.text_encoders.engine.host import Host
from glyph_encoder.text_encoders.engine.t5 import T5Engine, T5Request
from glyph_encoder.text_encoders.families import Taps
from glyph_encoder.text_encoders.models.t5 import T5
from glyph_encoder.text_encoders.options import Options
from glyph_encoder.text_encoders.weights import open_for_host

TOLERANCES = {torch.float32: 1e-4, torch.int16: 2e-3, torch.bfloat16: 0.01, torch.int8: 0.04}


@pytest.fixture(scope="module")
def trained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(LIKE_BYT5)
        model = transformers.T5EncoderModel.from_pretrained(LIKE_BYT5).eval()
    except OSError as error:
        pytest.skip(f"The trained model cannot be downloaded: {error}")
    sequences = [tokenizer(prompt).input_ids for prompt in PROMPTS]
    path = transformers.utils.cached_file(LIKE_BYT5, "model.safetensors")
    expected = torch.cat([hidden_states(model, ids)[0] for ids in sequences])
    return open_for_host(Path(path)).known, sequences, expected


@pytest.mark.parametrize("precision", ["exact", "balanced", "fast"])
def test_it_stays_near_transformers(trained, precision, tmp_path):
    weights, sequences, expected = trained
    engine = T5Engine(T5(weights), precision, tmp_path)
    requests, whole = list(map(T5Request, sequences)), Taps((8,), normed=True)
    found = engine.encode(requests, whole, Host(Options("", "", precision, "cpu"), None))
    error = relative_error(torch.cat([each.rows for each in found]), expected)
    assert error < TOLERANCES[engine.cpu.matmul_dtype]
