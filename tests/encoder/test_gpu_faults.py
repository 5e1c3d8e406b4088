"""A GPU that computes wrongly, or fails, must cost time and never a result."""

from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools import quantised_standins, standins
from glyph_encoder.devtools.fake_gpu import FakeGpu
from glyph_encoder.devtools.fake_kitchen import cuda_back_end
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.gpu import matmul, runner, trial, upload
from glyph_encoder.text_encoders.gpu.runner import GpuRunner
from glyph_encoder.text_encoders.models.runner import Runner

PROMPTS = ['A sign that says "OPEN"', "A red fox"]
gpu_fails = pytest.mark.gpu_fails


@pytest.fixture
def card():
    with FakeGpu(24 * 10**9).installed() as card:
        yield card


@pytest.fixture
def encode(load, card):
    """Gives the results of a batch, which are right, and the encoder."""

    def encode(storage="bf16", encoder=None, **options):
        expected = load(storage, precision="exact").encode(PROMPTS)
        encoder = encoder or load(storage, precision="exact", **{"device": "auto", **options})
        found = encoder.encode(PROMPTS)
        assert (
            max(relative_error(a.text, b.text) for a, b in zip(found, expected, strict=True)) < 1e-4
        )
        assert relative_error(found[0].glyphs, expected[0].glyphs) < 1e-4
        return found[0], encoder

    return encode


def fail(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available\nCompile with more advice")


@gpu_fails
@pytest.mark.parametrize(
    ("owner", "name", "broken", "step"),
    [
        (runner, "attend_fused", lambda *given: given[-1].zero_(), "attention"),
        (runner, "attend_fused", lambda *given: given[-1].fill_(torch.nan), "attention"),
        (torch.backends.cuda, "SDPAParams", lambda q, k, v, mask, dropout, causal: 0, "attention"),
        (matmul, "matmul", fail, "multiply by bfloat16"),
        (upload.PinnedUploader, "_copy", lambda _, source, target: target.zero_(), "copy"),
    ],
    ids=["zeros", "NaN", "torch 2.4", "an error", "a lost copy"],
)
def test_a_step_that_fails_gives_way_to_plain_torch(encode, monkeypatch, owner, name, broken, step):
    monkeypatch.setattr(owner, name, broken)
    found, _ = encode()
    assert found.status.placement.mode == "gpu"
    assert any(
        f'"{step}"' in it and f"fake, torch {torch.__version__}" in it for it in found.notices
    )


@gpu_fails
def test_a_kernel_of_comfy_kitchen_with_other_bits_is_left_out(encode, card):
    with cuda_back_end(card) as library:
        library.dequantize_per_tensor_fp8 = lambda *_: None
        found, _ = encode("fp8_scaled")
    assert ["comfy-kitchen" in each for each in found.notices] == [True]


@gpu_fails
@pytest.mark.parametrize("step", ["rms_norm", "rope", "gate"])
def test_a_step_that_is_wrong_in_plain_torch_too_leaves_the_gpu(
    encode, monkeypatch, tmp_path, step
):
    real = getattr(GpuRunner, step)
    monkeypatch.setattr(GpuRunner, step, lambda *given, **named: real(*given, **named).mul_(1.1))
    found, _ = encode(device="gpu", cache_dir=tmp_path)
    assert found.status.placement.mode == "cpu" and "failed a check" in found.notices[0]
    monkeypatch.setattr(GpuRunner, "placed", lambda *_: pytest.fail("It was not remembered."))
    assert encode(device="gpu", cache_dir=tmp_path)[0].cached
    assert "failed a check" in encode()[0].status.placement.reason


@gpu_fails
@pytest.mark.parametrize("storage", ["bf16", "Q4_K"])
@pytest.mark.parametrize("fault", ["error", "NaN"])
@pytest.mark.parametrize("in_plain_torch", [False, True])
def test_a_fault_after_the_trial_steps_down_and_is_remembered(
    encode, monkeypatch, storage, fault, in_plain_torch
):
    faults = []

    def linear(self, *given):
        if self.is_plain and not in_plain_torch:
            return Runner.linear(self, *given)
        faults.append(1)
        return fail() if fault == "error" else Runner.linear(self, *given) * torch.nan

    monkeypatch.setattr(GpuRunner, "linear", linear)
    found, encoder = encode(storage)
    mode, cause = "cpu" if in_plain_torch else "gpu", "no kernel" if fault == "error" else "NaN"
    assert found.status.placement.mode == mode
    assert found.notices[0].startswith(f"Fell back to {mode}") and cause in found.notices[0]
    faults.clear()
    found, _ = encode(storage, encoder)
    assert not faults and cause in found.status.placement.reason


@gpu_fails
def test_a_gpu_that_answers_no_call_any_more(encode):
    with mock.patch.multiple(torch.cuda, synchronize=fail, mem_get_info=fail, empty_cache=fail):
        assert encode(device="gpu")[0].status.placement.mode == "cpu"
        assert encode(device="auto")[0].status.placement.mode == "cpu"


@pytest.mark.parametrize(
    "words", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED in cublasCreate", "MPS backend out of memory"]
)
def test_other_words_for_running_out_of_vram(encode, monkeypatch, words):
    with monkeypatch.context() as patch:
        patch.setattr(matmul, "matmul", mock.Mock(side_effect=RuntimeError(words)))
        found, encoder = encode()
    assert found.notices == ["Fell back to cpu: gpu_streamed ran out of VRAM."]
    assert encode(encoder=encoder)[0].status.placement.mode == "gpu"


@gpu_fails
def test_a_nan_in_the_file_is_not_blamed_on_the_gpu(load, card, tmp_path):
    state = standins.qwen_state()
    state["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    save_file(state, tmp_path / "nan")
    encoder = load(qwen=tmp_path / "nan", device="auto")
    with pytest.raises(GlyphEncoderError, match="nan gave NaN"):
        encoder.encode(PROMPTS)
    assert not encoder.combined.text._gpu_failures
    assert load(device="auto").encode(PROMPTS)[0].status.placement.mode == "gpu"


@pytest.mark.parametrize("storage", quantised_standins.STORAGES)
def test_each_kind_of_step_is_tried_once_and_passes(load, card, tmp_path, monkeypatch, storage):
    size = standins.QwenSize(256, 3, 2, 1, 256)
    path = quantised_standins.write_quantised(tmp_path / "q", standins.qwen_recipes(size), storage)
    monkeypatch.setattr(trial, "_fault", tried := mock.Mock(wraps=trial._fault))
    with cuda_back_end(card):
        for device in ("gpu", "gpu_streamed"):
            assert not load(qwen=path, byt5=None, device=device).encode(["A fox"])[0].notices
    kinds = [each.args[0].kind for each in tried.call_args_list]
    assert len(kinds) == len(set(kinds)) and sum(it.startswith("multiply") for it in kinds) == 1
