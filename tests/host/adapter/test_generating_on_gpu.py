"""Who generates text on a GPU, and what an encode moves afterwards."""

import comfy.model_management as management
import comfy.sd
import pytest
import torch

from glyph_encoder.devtools import quantised_standins, standins
from glyph_encoder.devtools.fake_driver import finish_node
from glyph_encoder.devtools.resizing import resized
from glyph_encoder.nodes.adapter import builtin
from glyph_encoder.nodes.twin_loaders import GlyphLoadCLIP
from glyph_encoder.text_encoders import families

SIZE = standins.QwenSize(256, 3, 2, 1, 256, 151936, family=families.QWEN3_4B)
SETTINGS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3}
SETTINGS |= {"num_attention_heads": 2, "num_key_value_heads": 1}
on_and_off = pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)


@pytest.fixture
def load(text_encoders_dir, card, monkeypatch):
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.QWEN3_4B)

    def load(storage="bf16", device="default"):
        path = text_encoders_dir / f"three_{storage}.{'gguf' if storage.isupper() else 'sft'}"
        if storage == "nvfp4" and not path.exists():
            quantised_standins.write_quantised(path, standins.qwen_recipes(SIZE), storage)
        elif not path.exists():
            standins.write_qwen(path, SIZE, storage)
        return GlyphLoadCLIP.execute(path.name, type="lumina2", device=device, cache=False)[0]

    with resized(SETTINGS, {}):
        yield load


def matrix_bytes(clip):
    return sum(each.data.nbytes for each in clip.encoder.matrices.values())


@on_and_off
@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "nvfp4"])
def test_an_encode_borrows_what_comfyuis_encoder_left(load, write, encode, card, reports, storage):
    clip = load(storage)
    expected, _ = encode(clip, "A dog")
    write(clip, length=1)
    finish_node()
    assert reports[-1].status.placement.mode == "comfyui" and not clip.patcher.loaded_size()
    assert not any(line.startswith("Kernels") for line in reports[-1].status_lines())
    card.uploaded = 0
    assert torch.equal(encode(clip, "A dog")[0], expected)
    assert card.uploaded < matrix_bytes(clip) / 8 and clip.encoder.builtin.patcher.loaded_size()
    management.unload_all_models()
    assert torch.equal(encode(clip, "A dog")[0], expected)


@on_and_off
def test_nothing_is_borrowed_after_a_lora(load, write, encode, write_lora, with_lora):
    clip = load()
    expected, _ = encode(clip, "A dog")
    write(with_lora(clip, write_lora({"lora_te_layers_1_mlp_down_proj": (256, 256)})), length=1)
    finish_node()
    assert torch.equal(encode(clip, "A dog")[0], expected)
    assert not clip.encoder.builtin.patcher.loaded_size()


@pytest.mark.gpu_fails
def test_a_matrix_that_comfyui_has_rearranged_is_noticed(load, write, encode, reports):
    clip = load()
    expected, _ = encode(clip, "A dog")
    write(clip, length=1)
    for name, each in clip.encoder.builtin.cond_stage_model.named_parameters():
        if name.endswith("_proj.weight"):
            each.data.copy_(each.data.flip(0))
    assert (encode(clip, "A dog")[0] - expected).norm() < 0.02 * expected.norm()
    assert "another form" in reports[-1].status.placement.reason


@pytest.mark.parametrize(("storage", "reason"), [("Q8_0", "cannot be used"), ("bf16", "not fit")])
def test_auto_sends_no_weight_for_a_token(load, write, card, reports, storage, reason):
    if storage == "bf16":
        card.size = management.minimum_inference_memory()
    clip, card.uploaded = load(storage), 0
    found = write(clip)
    assert reason in reports[-1].status.placement.reason
    assert card.uploaded < 1.02 * found[1].nbytes  # ComfyUI chooses each token on the GPU
    assert torch.equal(found[1], write(load(storage, "cpu"))[1])


@pytest.mark.parametrize(
    ("error", "is_remembered"),
    [
        (torch.cuda.OutOfMemoryError(), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), False),
        pytest.param(RuntimeError("no"), True, marks=pytest.mark.gpu_fails),
    ],
)
def test_the_cpu_follows_if_comfyuis_encoder_fails(
    load, write, reports, monkeypatch, error, is_remembered
):
    def fail(*_):
        tries.append(1)
        raise error

    monkeypatch.setattr(builtin, "generate", fail)
    clip, tries = load(), []
    assert torch.equal(write(clip)[1], write(load(device="cpu"))[1])
    assert reports[0].notices[0].startswith("Fell back to cpu")
    write(clip)
    assert len(tries) == (1 if is_remembered else 2)


@pytest.mark.parametrize(("kind", "mode"), [("lora", "gpu"), ("loha", "cpu")])
def test_without_comfyuis_encoder_a_loha_goes_to_the_cpu(
    load, write, write_lora, with_lora, reports, monkeypatch, kind, mode
):
    monkeypatch.setattr(builtin, "can_generate", lambda *_: False)
    name = write_lora({"lora_te_layers_1_mlp_down_proj": (256, 256)}, kind=kind)
    write(with_lora(load(), name), length=1)
    assert reports[-1].status.placement.mode == mode
