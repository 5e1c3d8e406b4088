"""Which files the twin loaders compute, which they leave to ComfyUI, and which they refuse."""

import gguf
import pytest
import safetensors.torch
import torch

from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.errors import WeightFileError
from glyph_encoder.text_encoders.weights import is_computed, open_for_host

OURS = """gemma_3_12B_it_fp4_mixed gemma-3-12b-it-Q4_K_M gemma_2_2b_it_elm_bf16 umt5_xxl_fp16
t5xxl_fp16 t5-v1_1-xxl-encoder-Q8_0 mistral_3_small_flux2_bf16 ministral-3-3b ovis_2.5 qwen_3_4b
ernie-image-prompt-enhancer llava_llama3_fp8_scaled qwen_3_06b_base byt5_small_glyphxl_fp16"""
OTHERS = """gemma4-12b-with-proj-ltx-2.5 gemma4_e2b_it t5gemma_b_b_ul2 t5-base qwen3.5_2b_bf16
qwen_4b_ace15 gpt_oss_20b_nvfp4 mmproj-qwen minimax_music3_text_encoder wan/clip_l qwen/clip_l"""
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


def test_a_file_that_is_not_there_goes_by_its_name():
    names = (OURS + " " + OTHERS).split()
    assert [name for name in names if is_computed(f"{name}.safetensors", None)] == OURS.split()


@pytest.mark.parametrize("name", ["T5", "UMT5", "GEMMA2", "GEMMA3", "LLAMA"])
def test_each_family_is_known_by_its_content_and_must_be_whole(write, name):
    family = getattr(families, name)
    assert open_for_host(write(family)).family == family and is_computed("clip_l", write(family))
    last = f"{family.architecture.stem}.1.{family.architecture.block[-1].name}.weight"
    with pytest.raises(WeightFileError, match="is incomplete: 1 tensor is missing"):
        open_for_host(write(family, without=last))
    assert not is_computed("umt5", write(family, without=last))


@pytest.mark.parametrize(
    ("family", "without", "extra"),
    [
        (families.GEMMA3, "model.layers.1.self_attn.v_proj.weight", "model.layers.0.layer_scalar"),
        (families.T5, None, "encoder.block.0.layer.1.DenseReluDense.wi.weight"),
        (families.LLAMA, None, "model.layers.1.self_attn.sinks"),
    ],
)
def test_a_relative_with_other_blocks_is_left_to_comfyui(write, family, without, extra):
    assert extra in open_for_host(write(family, without, extra))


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
