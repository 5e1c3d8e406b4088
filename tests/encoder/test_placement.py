import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from glyph_encoder.devtools import standins
from glyph_encoder.devtools.fake_gpu import GPU, FakeGpu
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.standins import QwenSize
from glyph_encoder.text_encoders.backends.gpu import GpuBackend
from glyph_encoder.text_encoders.engine.placement import Vram, choose, working_bytes
from glyph_encoder.text_encoders.families import QWEN25_VL, Taps
from glyph_encoder.text_encoders.models.qwen import Qwen
from glyph_encoder.text_encoders.weights import EncoderWeights, StoredTensor
from glyph_encoder.text_encoders.weights.gguf_blocks import packed_shape

PROMPT = 'A sign that says "OPEN"'
GB = 10**9


@pytest.mark.parametrize(
    ("option", "free", "expected"),
    [
        ("auto", 9, "gpu"),
        ("auto", 8, "gpu_streamed"),
        ("auto", 1, "gpu_streamed"),
        ("auto", 0.9, "cpu"),
        ("gpu", 0, "gpu"),
        ("gpu_streamed", 24, "gpu_streamed"),
        ("cpu", 24, "cpu"),
        *((option, None, "cpu") for option in ("auto", "gpu", "gpu_streamed", "cpu")),
    ],
)
def test_the_policy(option, free, expected):
    vram = None if free is None else Vram(int(free * GB), to_hold=9 * GB, to_stream=GB)
    assert choose(option, vram).mode == expected


@pytest.fixture
def card():
    with FakeGpu(24 * GB).installed() as card:
        yield card


def test_the_fake_card_refuses_mixed_devices_and_counts_memory(card):
    tensor = torch.ones(1000).to(GPU)
    assert (tensor.device, tensor.cpu().device.type, card.used) == (GPU, "cpu", 4000)
    with pytest.raises(RuntimeError, match="two devices"):
        tensor + torch.ones(1000)
    del tensor
    assert card.used == 0


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch is built without CUDA")
def test_both_models_run_on_torchs_own_fake_cuda_tensors(load, storage, held):
    lineup = load(storage).engine.lineup
    qwen, taps = lineup.text, Taps((4,), normed=True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for residence in lineup.residences if held else ():
            residence.hold(GPU)
        backend, other = (GpuBackend(each, GPU, torch.bfloat16) for each in lineup.residences)
        [(_, beginning)] = qwen([qwen.text_span([1, 2, 3], None, backend, True)], taps, backend)
        [result] = qwen([qwen.text_span(range(8), beginning, backend)], taps, backend)
        [glyphs] = lineup.glyphs([[5, 6, 1]], other)
    assert (result.hidden.shape, result.hidden.device.type) == ((8, 256), "cpu")
    assert (glyphs.shape, glyphs.device.type) == ((3, 1472), "cpu")


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
@pytest.mark.parametrize("device", ["gpu", "gpu_streamed"])
def test_the_gpu_path_computes_what_the_cpu_does(load, card, storage, device):
    [expected] = load(storage, precision="exact").encode([PROMPT])
    assert card.peak == 0
    for precision, tolerance in (("exact", 1e-4), ("balanced", 0.01)):
        encoder = load(storage, precision=precision, device=device)
        [result] = encoder.encode([PROMPT])
        assert (result.placement.mode, card.used > 0) == (device, device == "gpu")
        assert relative_error(result.text, expected.text) < tolerance
        assert relative_error(result.glyphs, expected.glyphs) < 1e-4


@pytest.mark.parametrize("ggml_type", [None, "Q4_K"])
def test_streaming_a_block_of_the_published_size_stays_within_its_budget(ggml_type):
    size = QwenSize(3584, 1, 28, 4, 18944, vocabulary=9)
    tensors = {}
    for recipe in standins.qwen_recipes(size):
        packed = ggml_type if len(recipe.shape) == 2 else None
        shape = packed_shape(recipe.shape, packed) if packed else recipe.shape
        data = torch.zeros(shape, dtype=torch.uint8 if packed else torch.bfloat16)
        tensors[recipe.key] = StoredTensor(data, recipe.shape, ggml_type=packed)
    weights = EncoderWeights(QWEN25_VL, QWEN25_VL.architecture, {"blocks": 1}, "zeros", tensors)
    qwen, backend = Qwen(weights), GpuBackend(weights.residence, GPU, torch.float32)
    with FakeGpu(24 * GB).installed() as card:
        qwen([qwen.text_span([1] * 64, None, backend)], Taps((1,)), backend)
    assert 0.1 * GB < card.peak < working_bytes(64) < working_bytes(1000) < 1.5 * GB
    assert card.used == 0


def test_auto_decides_at_each_encode_and_says_why(load, card):
    encoder = load(device="auto")
    for free, mode in ((0.5, "cpu"), (0.81, "gpu_streamed"), (24, "gpu")):
        card.size = int(free * GB)
        [result] = encoder.encode([PROMPT])
        assert f"Device: {mode} (" in result.report()
        assert "GB of VRAM is free" in result.report()


def test_under_auto_a_result_from_any_placement_is_a_hit(load, card, tmp_path):
    [miss] = load(device="auto", cache_dir=tmp_path).encode([PROMPT])
    card.size = card.uploaded = 0
    [hit] = load(device="auto", cache_dir=tmp_path).encode([PROMPT])
    assert (miss.placement.mode, hit.cached, card.uploaded) == ("gpu", True, 0)
    assert torch.equal(hit.text, miss.text)


@pytest.mark.parametrize(
    ("size", "modes"), [(8e6, ["gpu_streamed"]), (1e5, ["gpu_streamed", "cpu"])]
)
def test_running_out_of_vram_falls_back_a_step_with_a_notice(load, card, size, modes):
    card.size = size
    encoder = load(device="gpu")
    [result] = encoder.encode([PROMPT])
    assert [notice.split()[3].rstrip(":") for notice in result.notices] == modes
    assert (result.placement.mode, card.used) == (modes[-1], 0)
    card.size = GB
    assert torch.equal(result.text, load(device=modes[-1]).encode([PROMPT])[0].text)


def test_a_cpu_result_after_running_out_is_not_served_as_the_gpus(load, card, tmp_path):
    card.size = 1e5
    assert load(device="gpu", cache_dir=tmp_path).encode([PROMPT])[0].placement.mode == "cpu"
    card.size = GB
    [again] = load(device="gpu", cache_dir=tmp_path).encode([PROMPT])
    assert (again.cached, again.placement.mode) == (False, "gpu")


def test_fast_on_a_gpu_runs_as_balanced_and_is_found_again(load, int8, card, tmp_path):
    options = {"device": "auto", "precision": "fast", "cache_dir": tmp_path}
    [miss], [hit] = (load(**options).encode([PROMPT]) for _ in range(2))
    assert miss.notices == ["Precision fast ran as balanced: int8 is no gain on a GPU."]
    assert (hit.cached, hit.placement) == (True, None)


def test_two_encoders_on_one_file_share_its_memory(load, card):
    base, refiner = load(device="gpu"), load(device="gpu", target="hunyuan_image_refiner")
    tables = [each.qwen_weights.tensors["model.embed_tokens.weight"] for each in (base, refiner)]
    assert tables[0].data.data_ptr() == tables[1].data.data_ptr()
    base.encode([PROMPT])
    used = card.used
    refiner.encode([PROMPT])
    assert card.used == used > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_missing_gpu_gets_the_cpu_and_a_notice(load):
    [result] = load(device="gpu").encode([PROMPT])
    assert result.notices == ["Device gpu needs a GPU, so the CPU was used."]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("device", ["gpu_streamed", "gpu"])
def test_on_a_real_gpu(load, storage, device):
    [expected] = load(storage, precision="exact").encode([PROMPT])
    for precision, tolerance in (("exact", 1e-4), ("balanced", 0.01), ("fast", 0.01)):
        [result] = load(storage, precision=precision, device=device).encode([PROMPT])
        assert (result.placement.mode, result.text.device.type) == (device, "cpu")
        assert relative_error(result.text, expected.text) < tolerance
        assert relative_error(result.glyphs, expected.glyphs) < 1e-4
