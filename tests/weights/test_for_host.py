"""Which files hold a model of ours, which only ComfyUI can judge, and which are refused."""

import gguf
import pytest
import safetensors.torch
import torch

from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.errors import WeightFileError
from glyph_encoder.text_encoders.weights import open_for_host

SMALL = {"width": 16, "feed_forward": 16, "vocabulary": 32000, "blocks": 2}
SMALL |= {"query_width": 64, "key_width": 32, "head_size": 32, "heads": 2, "attention_width": 16}


@pytest.fixture
def write(tmp_path):
    def write(family, without=None, extra=None):
        state = {each.key: each.make(0) for each in standins.recipes_of(family, **SMALL)}
        state.pop(without, None)
        state |= {extra: torch.ones(1)} if extra else {}
        safetensors.torch.save_file(state, tmp_path / "file.safetensors")
        return tmp_path / "file.safetensors"

    return write


@pytest.mark.parametrize("name", ["T5", "UMT5", "GEMMA2", "GEMMA3", "LLAMA"])
def test_each_family_is_known_by_its_content_and_must_be_whole(write, name):
    family = getattr(families, name)
    assert open_for_host(write(family)).known.family == family
    last = f"{family.architecture.stem}.1.{family.architecture.block[-1].name}.weight"
    with pytest.raises(WeightFileError, match="is incomplete: 1 tensor is missing"):
        open_for_host(write(family, without=last))


@pytest.mark.parametrize(
    ("family", "without", "extra"),
    [
        (families.GEMMA3, "model.layers.1.self_attn.v_proj.weight", "model.layers.0.layer_scalar"),
        (families.T5, None, "encoder.block.0.layer.1.DenseReluDense.wi.weight"),
        (families.LLAMA, None, "model.layers.1.self_attn.sinks"),
    ],
)
def test_a_relative_with_other_blocks_is_left_to_comfyui(write, family, without, extra):
    file = open_for_host(write(family, without, extra))
    assert file.known is None and extra in file.weights


@pytest.mark.parametrize(("scores", "end"), [(7, 1), (8, 99)])
def test_a_damaged_tokenizer_in_a_gguf_is_named(tmp_path, scores, end):
    writer = gguf.GGUFWriter(tmp_path / "umt5.gguf", "t5encoder")
    writer.add_tokenizer_model("t5")
    writer.add_token_list(list("abcdefgh"))
    writer.add_token_types([1] * 8)
    writer.add_token_scores([0.0] * scores)
    writer.add_eos_token_id(end)
    for recipe in standins.recipes_of(families.UMT5, **SMALL):
        writer.add_tensor(recipe.key, recipe.make(0).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(WeightFileError, match=r"umt5\.gguf is damaged.*its tokenizer"):
        open_for_host(tmp_path / "umt5.gguf")
