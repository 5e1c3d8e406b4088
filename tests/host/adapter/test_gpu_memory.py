"""Placement under ComfyUI's real model management, on a fake card or on a real one."""

import gc

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import pytest
import torch

from glyph_encoder.devtools.fake_gpu import GPU, FakeGpu
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.encode import GlyphTextEncode

GB = 10**9
PROMPT = 'A shop sign that says "OPEN"'
LORA = {"text_encoders.qwen25_7b.transformer.model.layers.1.mlp.down_proj": (512, 256)}


@pytest.fixture
def card(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("ComfyUI has already opened the real GPU.")
    with monkeypatch.context() as patch, FakeGpu(24 * GB).installed() as card:
        patch.setattr(management, "cpu_state", management.CPUState.GPU)
        patch.setattr(management, "vram_state", management.VRAMState.NORMAL_VRAM)
        patch.setattr(management.args, "force_fp16", True)  # spares ComfyUI's look at the chip
        yield card
        management.unload_all_models()


@pytest.fixture
def diffusion_model(card):
    model = torch.nn.Sequential(comfy.ops.manual_cast.Linear(2000, 2000))
    patcher = comfy.model_patcher.ModelPatcher(model, GPU, torch.device("cpu"))
    management.load_models_gpu([patcher])
    assert patcher.loaded_size() == patcher.model_size() > 0
    return patcher


def run(clip, prompt=PROMPT):
    conditioning, report, *_ = GlyphTextEncode.execute(clip, prompt).result
    return conditioning[0][0], report


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
@pytest.mark.parametrize("device", ["gpu", "gpu_streamed"])
def test_the_gpu_path_computes_what_the_cpu_does(
    ours, encode, write_lora, with_lora, card, storage, device
):
    name = write_lora(LORA)
    expected = encode(with_lora(ours(storage), name))
    assert card.peak == 0
    clip = with_lora(ours(storage, device=device), name)
    assert card.peak == 0
    for found, wanted in zip(encode(clip), expected, strict=True):
        assert found.device.type == "cpu" and relative_error(found, wanted) < 1e-4
    assert card.peak > 0
    assert (clip.patcher.loaded_size() > 0) == (card.used > 0) == (device == "gpu")


@pytest.mark.parametrize(("free", "mode"), [(9, "gpu"), (1.28, "gpu_streamed"), (0.5, "cpu")])
def test_auto_never_evicts_the_diffusion_model(ours, card, diffusion_model, free, mode):
    clip = ours(device="auto")
    card.size = card.used + int(free * GB)
    _, report = run(clip)
    assert f"Device: {mode} (" in report
    assert diffusion_model in management.loaded_models()
    assert diffusion_model.loaded_size() == diffusion_model.model_size()


def test_gpu_makes_room_for_itself(ours, card, diffusion_model):
    card.size = card.used + int(1.27 * GB)
    _, report = run(ours(device="gpu"))
    assert "Device: gpu (" in report
    assert diffusion_model.loaded_size() < diffusion_model.model_size()


def test_comfyui_can_evict_a_resident_encoder_in_part_or_whole(ours, card):
    clip = ours(device="gpu")
    first, _ = run(clip)
    size = clip.patcher.loaded_size()
    management.free_memory(card.size - card.used + size // 2, GPU)
    assert 0 < clip.patcher.loaded_size() <= size // 2
    assert torch.equal(run(clip)[0], first)
    assert clip.patcher.loaded_size() == size
    management.unload_all_models()
    assert card.used == 0


def test_dropping_the_clip_frees_its_vram(ours, card):
    run(ours(device="gpu").clone())
    gc.collect()
    management.cleanup_models()
    assert card.used == 0 < card.peak
    assert not management.loaded_models()


def test_a_hit_moves_nothing(ours, encode, card):
    encode(ours(device="gpu", cache=True))
    management.unload_all_models()
    card.uploaded = 0
    encode(ours(device="gpu", cache=True))
    assert card.uploaded == 0


def test_running_out_of_vram_falls_back_with_a_notice(ours, card):
    card.size, card.free_as_reported = 8_000_000, 20 * GB
    _, report = run(ours(device="auto"))
    assert "Fell back to gpu_streamed: gpu ran out of VRAM" in report
    assert card.used == 0


def test_base_and_refiner_share_one_copy(ours, card):
    base, refiner = ours(device="auto"), ours(device="auto", target="hunyuan_image_refiner")
    run(base)
    used = card.used
    assert "Device: gpu (" in run(refiner)[1]
    assert card.used == used
    management.unload_all_models()
    assert card.used == 0


@pytest.mark.parametrize("device", ["gpu", "gpu_streamed"])
def test_images_on_the_gpu(ours, card, device):
    image = torch.rand(1, 56, 84, 3)
    found, expected = (
        clip.encode_from_tokens(clip.tokenize("make it snow", images=[image]))
        for clip in (ours(target="qwen_image", device=each) for each in (device, "cpu"))
    )
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("loader", "choice", "mode"), [("auto", "cpu", "cpu"), ("cpu", "gpu:0", "gpu")]
)
def test_select_clip_device(ours, card, write_lora, with_lora, loader, choice, mode):
    multigpu = pytest.importorskip("comfy_extras.nodes_multigpu", reason="an older ComfyUI")
    clip = with_lora(ours(device=loader), write_lora(LORA))
    text, report = run(multigpu.SelectCLIPDeviceNode.execute(clip, choice).result[0])
    assert f"Device: {mode} (" in report
    assert (card.peak > 0) == (mode == "gpu")
    assert relative_error(text, run(clip)[0]) < 1e-4


def test_lowvram_keeps_auto_off_the_gpu(ours, card, monkeypatch):
    monkeypatch.setattr(management, "vram_state", management.VRAMState.LOW_VRAM)
    assert "Device: cpu (" in run(ours(device="auto"))[1]
    assert card.peak == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
@pytest.mark.parametrize("device", ["auto", "gpu", "gpu_streamed"])
def test_on_a_real_gpu(ours, write_lora, with_lora, storage, device):
    name = write_lora(LORA)
    expected, _ = run(with_lora(ours(storage), name))
    found, report = run(with_lora(ours(storage, device=device, precision="balanced"), name))
    assert "Device: gpu" in report
    assert relative_error(found, expected) < 0.01
