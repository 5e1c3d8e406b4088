"""Placement under ComfyUI's real model management, on a fake card or on a real one."""

import contextlib
import dataclasses
import gc
import sys
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import psutil
import pytest
import torch
from comfy_extras import nodes_multigpu as multigpu

from glyph_encoder.devtools import standins
from glyph_encoder.devtools.fake_driver import finish_node
from glyph_encoder.devtools.fake_gpu import GPU, SECOND_GPU
from glyph_encoder.devtools.fake_streams import Race
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.devices import dynamic
from glyph_encoder.nodes.encode import GlyphTextEncode
from glyph_encoder.text_encoders.engine import placing
from glyph_encoder.text_encoders.errors import WeightFileError
from glyph_encoder.text_encoders.files import read_ahead, working_set
from glyph_encoder.text_encoders.gpu import runner as gpu_runner
from glyph_encoder.text_encoders.gpu.resident import size_of
from glyph_encoder.text_encoders.gpu.runner import GpuRunner
from glyph_encoder.text_encoders.models import runner as plain_runner
from glyph_encoder.text_encoders.placement import Working

GB = 10**9
CODE_BOOKS = 4096  # the bytes of the tables for unpacking GGUF, which stay on a card
PROMPT = 'A shop sign that says "OPEN"'
LORA = {"text_encoders.qwen25_7b.transformer.model.layers.1.mlp.down_proj": (512, 256)}

on_and_off = pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="it changes the card itself")
with_dynamic_vram = pytest.mark.parametrize("driver", ["dynamic"], indirect=True)


@pytest.fixture
def qwen(ours):
    """Qwen alone, in 5.8 MB of matrices."""
    return lambda device, **options: ours("bf16", byt5=None, device=device, **options)


@pytest.fixture(scope="module")
def deep(text_encoders_dir):
    """Enough blocks that two of them are well under half."""
    size = dataclasses.replace(standins.SMALL_QWEN, blocks=10)
    return standins.write_qwen(text_encoders_dir / "deep.safetensors", size)


@pytest.fixture
def diffusion_model(card):
    """32 MB, all on the card. It is dynamic if dynamic VRAM is on."""
    layers = [comfy.ops.manual_cast.Linear(1000, 1000, bias=False) for _ in range(8)]
    for layer in layers:
        layer.weight = torch.nn.Parameter(torch.zeros(1000, 1000), requires_grad=False)
    model = torch.nn.Sequential(*layers)
    patcher = comfy.model_patcher.CoreModelPatcher(model, GPU, torch.device("cpu"))
    management.load_models_gpu([patcher])
    model(torch.zeros(1, 1000, device=GPU))
    finish_node()
    assert patcher.loaded_size() >= patcher.model_size() > 0
    return patcher


def matrix_bytes(clip):
    """Of the blocks that HunyuanImage reads, which are all but the last two."""
    return size_of(list(clip.encoder.engines[0].weights.matrices.values())[:-14])


def in_mid_block(clip, event):
    """Once, between the attention and the feed-forward layer of the second block."""

    def once(*_):
        hook.remove()
        event()

    block = clip.encoder.engines[0].model.blocks[1]
    hook = block.mlp.gate_proj.register_forward_pre_hook(once)


def run(clip, prompt=PROMPT):
    conditioning, report, *_ = GlyphTextEncode.execute(clip, prompt).result
    finish_node()
    return conditioning[0][0], report


@pytest.mark.parametrize(
    ("driver", "storage"),
    [("plain", "bf16"), ("plain", "Q4_K"), ("dynamic", "fp8_scaled"), ("dynamic", "Q4_K")],
    indirect=["driver"],
)
def test_the_gpu_path_computes_what_the_cpu_does(
    ours, encode, write_lora, with_lora, card, storage
):
    name, results = write_lora(LORA), []
    expected = encode(with_lora(ours(storage), name))
    assert card.peak == 0
    for device in ("gpu_streamed", "gpu"):
        clip = with_lora(ours(storage, device=device), name)
        assert card.used <= CODE_BOOKS
        results.append(encode(clip))
        finish_node()
        for found, wanted in zip(results[-1], expected, strict=True):
            assert found.device.type == "cpu" and relative_error(found, wanted) < 1e-4
        assert (clip.patcher.loaded_size() > 0) == (card.used > CODE_BOOKS) == (device == "gpu")
    assert all(map(torch.equal, *results))


@on_and_off
@pytest.mark.parametrize("kind", ["lora", "loha"])
def test_a_resident_encoder_uploads_only_activations(qwen, write_lora, with_lora, card, kind):
    clip, uploads = qwen("auto"), []
    for each in (clip, with_lora(clip, write_lora(LORA, kind=kind))):
        run(each, "a cat")
        card.uploaded = 0
        run(each, "a dog")
        uploads.append(card.uploaded)
    assert uploads[0] == uploads[1] < matrix_bytes(clip) / 10


@on_and_off
def test_auto_keeps_what_is_spare_and_evicts_nothing(
    qwen, driver, card, diffusion_model, monkeypatch, deep
):
    working = 3_000_000
    monkeypatch.setattr(GpuRunner, "working_bytes", lambda *_: Working(working, working))
    monkeypatch.setattr(management, "EXTRA_RESERVED_VRAM", driver.headroom)
    clip, before = qwen("auto", qwen=deep), diffusion_model.loaded_size()
    size, (expected, _) = matrix_bytes(clip), run(qwen("gpu_streamed", qwen=deep))
    card.size = card.used + driver.headroom + working + size // 2
    run(clip, "a cat")
    card.uploaded = 0
    found, report = run(clip)
    assert "Device: gpu_streamed (" in report and torch.equal(found, expected)
    assert 0.3 < card.uploaded / size < 0.7
    assert diffusion_model.loaded_size() == before


@with_dynamic_vram
def test_auto_borrows_only_working_memory_from_a_model_that_fills_the_card(
    qwen, driver, card, diffusion_model
):
    base = card.used
    run(qwen("gpu_streamed"))
    working, before = card.peak - base, diffusion_model.loaded_size()
    card.size = card.used + driver.headroom
    clip = qwen("auto")
    _, report = run(clip)
    assert "Device: gpu_streamed (" in report and "Fell back" not in report
    assert diffusion_model in management.loaded_models()
    assert 0 < before - diffusion_model.loaded_size() <= working + driver.page


@with_dynamic_vram
@pytest.mark.parametrize(("device", "loses_first"), [("auto", True), ("gpu", False)])
def test_under_auto_the_encoder_loses_its_pages_first(
    qwen, driver, card, diffusion_model, device, loses_first
):
    clip, before = qwen(device), diffusion_model.loaded_size()
    assert "Device: gpu (" in run(clip)[1]
    card.size = card.used + driver.headroom
    torch.empty(3_000_000, dtype=torch.uint8, device=GPU)
    assert (diffusion_model.loaded_size() == before) == loses_first


@with_dynamic_vram
def test_auto_unloads_no_ordinary_model_beside_dynamic_ones(qwen, card):
    model = torch.nn.Sequential(comfy.ops.manual_cast.Linear(8, 8))
    model[0].weight = model[0].bias = torch.nn.Parameter(torch.zeros(1000, 1000))
    patcher = comfy.model_patcher.ModelPatcher(model, GPU, torch.device("cpu"))  # as GGUF's are
    management.load_models_gpu([patcher])
    card.size = card.used + management.extra_reserved_memory() + GB // 5
    assert "Fell back" not in run(qwen("auto"))[1]
    assert patcher.loaded_size() == patcher.model_size()


@on_and_off
def test_on_a_full_card_auto_asks_an_ordinary_model_for_its_working_memory(
    qwen, driver, card, monkeypatch
):
    layers = [comfy.ops.manual_cast.Linear(1, 1, bias=False) for _ in range(32)]
    for layer in layers:
        layer.weight = torch.nn.Parameter(torch.zeros(500, 500), requires_grad=False)
    patcher = comfy.model_patcher.ModelPatcher(
        torch.nn.Sequential(*layers), GPU, torch.device("cpu")
    )
    management.load_models_gpu([patcher])
    monkeypatch.setattr(GpuRunner, "working_bytes", lambda *_: Working(*[9_000_000] * 2))
    monkeypatch.setattr(management, "EXTRA_RESERVED_VRAM", 0)
    card.size = card.used
    report = run(qwen("auto"))[1]
    assert "Device: gpu_streamed (the GPU is full" in report and "Fell back" not in report
    # ComfyUI frees four layers more, as buffers for those that it will stream.
    assert patcher.model_size() - patcher.loaded_size() == 9_000_000 + 4_000_000


@with_dynamic_vram
@pytest.mark.parametrize("storage", ["bf16", "Q4_K"])
def test_comfyuis_threads_read_the_matrices(ours, card, storage):
    assert dynamic.is_on(GPU)
    clip, card.read_by_threads = ours(storage, byt5=None, device="gpu_streamed"), 0
    run(clip)
    assert card.read_by_threads == matrix_bytes(clip)


@pytest.mark.parametrize("device", ["cpu", "gpu", "gpu_streamed"])
def test_a_cold_file_is_read_ahead_of_each_runner(qwen, card, monkeypatch, device):
    clip, reached = qwen(device), []
    monkeypatch.setattr(read_ahead, "is_in_memory", lambda _: False)
    monkeypatch.setattr(
        read_ahead._Reader,
        "reached",
        lambda it, each: reached.append(it._places.get(each.data_ptr())),
    )
    run(clip)
    places = list(dict.fromkeys(each for each in reached if each is not None))
    assert len(places) >= 14 and places[-1] > 0.9 * matrix_bytes(clip)


@on_and_off
def test_weights_cross_from_pinned_memory_without_stopping_the_stream(qwen, card):
    run(qwen("gpu_streamed"))  # with the card's trial
    card.blocking_copies = card.uploaded = 0
    _, report = run(qwen("gpu_streamed"))
    assert ("ComfyUI's dynamic VRAM" in report) == comfy.memory_management.aimdo_enabled
    assert card.blocking_copies <= 4 and card.uploaded > 5_000_000


@on_and_off
@pytest.mark.parametrize("flag", ["disable_pinned_memory", "deterministic"])
def test_flags_against_pinned_memory_are_obeyed(qwen, card, set_flag, flag):
    set_flag(flag)
    clip = qwen("gpu_streamed")
    in_mid_block(clip, lambda: pinned.extend(card.pinned))
    pinned = []
    assert relative_error(run(clip)[0], run(qwen("cpu"))[0]) < 1e-4
    assert not pinned


@with_dynamic_vram
def test_short_of_ram_only_some_weights_are_pinned(qwen, card, monkeypatch):
    expected, _ = run(qwen("gpu_streamed"))
    management.unload_all_models()
    room = 2 * 2**30 + 3_000_000  # ComfyUI leaves 2 GiB
    memory = psutil.virtual_memory()
    monkeypatch.setattr(
        psutil,
        "virtual_memory",
        lambda: memory._replace(available=room - management.TOTAL_PINNED_MEMORY),
    )
    clip = qwen("gpu_streamed")
    assert all(torch.equal(run(clip)[0], expected) for _ in range(2))
    assert 0 < management.TOTAL_PINNED_MEMORY <= 3_000_000


@with_dynamic_vram
def test_without_comfyuis_prefetching_ours_runs_and_takes_no_pins(
    qwen, card, diffusion_model, monkeypatch
):
    monkeypatch.delattr(dynamic.prefetch, "make_prefetch_queue")
    pinned, let_go = diffusion_model.pinned_memory_size(), []
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", pinned)
    monkeypatch.setattr(working_set, "let_go", let_go.extend)
    _, report = run(qwen("gpu"))
    assert "Device: gpu (" in report and "pinned memory and a copy stream" in report
    assert diffusion_model.pinned_memory_size() == pinned > 0
    assert let_go


@with_dynamic_vram
def test_each_block_leaves_the_working_set_before_the_next_is_pinned(qwen, card, monkeypatch):
    assert dynamic.is_on(GPU)
    clip, let_go, so_far = qwen("auto"), [], []
    monkeypatch.setattr(working_set, "let_go", let_go.extend)
    in_mid_block(clip, lambda: so_far.extend(let_go))
    run(clip)
    matrices = clip.encoder.engines[0].model.weights.matrices.values()
    assert list(map(id, so_far)) == [id(each.data) for each in matrices][:14]


@on_and_off
@pytest.mark.parametrize("device", ["auto", "gpu_streamed"])
def test_a_cancel_in_mid_block_leaves_nothing_behind(qwen, driver, card, device):
    expected, _ = run(qwen("gpu_streamed"))
    clip = qwen(device)
    in_mid_block(clip, management.interrupt_current_processing)
    with pytest.raises(management.InterruptProcessingException):
        run(clip)
    assert not any(model.locks for model in driver.models)
    finish_node()
    assert torch.equal(run(clip)[0], expected)
    management.unload_all_models()
    gc.collect()
    assert card.used == 0


@simulated
@on_and_off
def test_after_an_error_no_copy_is_still_reading_the_file(qwen, card):
    clip = qwen("gpu_streamed")
    clip.encoder.engines[0].model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        clip.encode_from_tokens(clip.tokenize(PROMPT))
    assert not card.is_copying


@with_dynamic_vram
def test_a_comfyui_that_knows_fast_disks_is_asked_about_the_file(qwen, qwen_in, card, monkeypatch):
    """It has had the argument and the module since after the releases that can be installed."""
    kind, given = comfy.model_patcher.ModelPatcherDynamic, []

    class Newer(kind):
        def __new__(cls, *arguments, fast_disk=False):
            return kind.__new__(cls, *arguments)

        def __init__(self, *arguments, fast_disk=False):
            given.append(fast_disk)
            super().__init__(*arguments)

    storage = SimpleNamespace(model_fast_disk=lambda paths: paths == [str(qwen_in("bf16"))])
    monkeypatch.setitem(sys.modules, "comfy.storage", storage)
    monkeypatch.setattr(comfy.model_patcher, "ModelPatcherDynamic", Newer)
    assert "dynamic VRAM" in run(qwen("auto"))[1]
    assert given == [False, True]  # the sample, which has no file, and the encoder


@pytest.mark.parametrize("storage", ["fp32", "Q4_K"])
def test_the_estimate_covers_a_tower_and_a_kept_picture(ours, card, monkeypatch, storage):
    placed, shares = GpuRunner.placed, []

    @contextlib.contextmanager
    def measured(self, placement, working, on_read):
        card.peak = before = card.used
        with placed(self, placement, working, on_read):
            yield
        shares.append((card.peak - before) / working.streaming)

    monkeypatch.setattr(GpuRunner, "placed", measured)
    monkeypatch.setattr(GpuRunner, "chunk_rows", 64)
    monkeypatch.setattr(gpu_runner, "_SLACK", 0)
    clip = ours(storage, byt5=None, target="qwen_image", device="gpu_streamed")
    images = [torch.rand(1, 448, 448, 3)] if storage == "fp32" else []  # GGUF has no tower
    clip.encode_from_tokens(clip.tokenize("make it snow" * 20, images=images))
    assert len(shares) == 1 + len(images) and all(0.4 < each <= 1 for each in shares), shares


def test_without_a_fused_kernel_the_tower_holds_few_scores(ours, card, monkeypatch):
    attend, scores = comfy.ops.scaled_dot_product_attention, []

    def counted(queries, keys, *others, **named):
        scores.append(queries.shape[:3].numel() * keys.shape[2])
        return attend(queries, keys, *others, **named)

    def edit(device):
        clip = ours(byt5=None, target="qwen_image", device=device)
        return clip.encode_from_tokens(clip.tokenize("make it snow", images=images))

    images = [torch.rand(1, 112, 112, 3)]
    expected = edit("cpu")
    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", counted)
    monkeypatch.setattr(plain_runner, "MOST_SCORES", 10_000)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert relative_error(edit("gpu"), expected) < 1e-4
    assert 5_000 < max(scores) <= 10_000


@on_and_off
def test_running_out_of_vram_in_mid_block_steps_down(qwen, driver, card):
    def refuse_once(size):
        card.before_allocating = driver.make_room
        raise torch.cuda.OutOfMemoryError

    expected, _ = run(qwen("gpu_streamed"))
    clip = qwen("auto")
    in_mid_block(clip, lambda: setattr(card, "before_allocating", refuse_once))
    found, report = run(clip)
    assert "Fell back to gpu_streamed: gpu ran out of VRAM" in report
    assert torch.equal(found, expected) and card.used == 0


@on_and_off
def test_auto_goes_to_the_cpu_only_when_a_block_does_not_fit(qwen, driver, card):
    card.size = 1_500_000
    found, report = run(qwen("auto"))
    assert "Fell back to cpu: gpu_streamed ran out of VRAM" in report and card.peak > 0
    assert torch.equal(found, run(qwen("cpu"))[0]) and card.used == 0


@with_dynamic_vram
def test_a_block_that_arrives_in_part_leaves_no_page_locked(qwen, driver, card, monkeypatch):
    import comfy_aimdo.model_vbar as vbar

    expected, _ = run(qwen("gpu_streamed"))
    fault, calls = vbar.vbar_fault, iter(range(1000))

    def failing(allocation):
        if next(calls) == 10:
            raise RuntimeError("Fault failed: 2")
        return fault(allocation)

    monkeypatch.setattr(vbar, "vbar_fault", failing)
    clip = qwen("auto")
    found, report = run(clip)
    assert "Fell back to gpu_streamed" in report
    assert torch.equal(found, expected) and card.used == 0


@simulated
@on_and_off
def test_a_second_card_is_waited_for(qwen, card, monkeypatch):
    first = qwen("gpu_streamed")
    clip = multigpu.SelectCLIPDeviceNode.execute(first, "gpu:1").result[0]
    assert clip.patcher.load_device == SECOND_GPU
    assert torch.equal(run(clip)[0], run(first)[0])
    monkeypatch.setattr(placing, "_GPU_ERRORS", ())  # or the encode would step down
    if dynamic.is_on(SECOND_GPU):  # ComfyUI's own wait is on the current device
        for owner, name in ((torch.cuda, "device"), (management, "cuda_device_context")):
            monkeypatch.setattr(owner, name, lambda _: contextlib.nullcontext())
        with contextlib.suppress(Race, WeightFileError):  # which is how NaN is reported
            assert not torch.equal(run(clip, "a cat")[0], run(first, "a cat")[0])


@simulated
@pytest.mark.parametrize(("chip", "kind"), [("gfx1030", "fp32"), ("gfx1100", "bf16")])
def test_comfyui_says_which_products_a_card_has(qwen, card, monkeypatch, chip, kind):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(management, "ENABLE_PYTORCH_ATTENTION", False)
    card.chip.major, card.chip.gcnArchName = 10, chip
    found, report = run(qwen("gpu", precision="balanced"))
    assert f"balanced ({kind})" in report
    assert relative_error(found, run(qwen("cpu"))[0]) < 0.01


def test_an_fp8_file_on_an_apple_gpu_says_what_is_wrong(ours, monkeypatch):
    monkeypatch.setattr(management, "get_torch_device", lambda: torch.device("mps"))
    _, report = run(ours("fp8_scaled", byt5=None, device="gpu"))
    assert "This GPU cannot read this file's number format" in report


def test_gpu_makes_room_for_itself(qwen, card, diffusion_model):
    card.size = card.used + GB // 2
    _, report = run(qwen("gpu"))
    assert "Device: gpu (" in report
    assert diffusion_model.loaded_size() < diffusion_model.model_size()


def test_comfyui_can_evict_a_resident_encoder_in_part_or_whole(qwen, card):
    clip = qwen("gpu")
    first, _ = run(clip)
    size = clip.patcher.loaded_size()
    management.free_memory(card.size - card.used + size // 2, GPU)
    assert 0 < clip.patcher.loaded_size() <= size // 2
    assert torch.equal(run(clip)[0], first)
    assert clip.patcher.loaded_size() == size
    management.unload_all_models()
    assert card.used == 0


@on_and_off
def test_dropping_the_clip_frees_its_vram(qwen, card):
    run(qwen("gpu").clone())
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


@on_and_off
def test_base_and_refiner_share_one_copy(ours, card):
    base, refiner = ours(device="auto"), ours(device="auto", target="hunyuan_image_refiner")
    run(base)
    used = card.used
    assert "Device: gpu (" in run(refiner)[1]
    assert card.used == used > 0
    management.unload_all_models()
    assert card.used == 0


@on_and_off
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
    clip = with_lora(ours(device=loader), write_lora(LORA))
    text, report = run(multigpu.SelectCLIPDeviceNode.execute(clip, choice).result[0])
    assert f"Device: {mode} (" in report
    assert (card.peak > 0) == (mode == "gpu")
    assert relative_error(text, run(clip)[0]) < 1e-4


def test_lowvram_keeps_auto_off_the_gpu(qwen, card, monkeypatch):
    monkeypatch.setattr(management, "vram_state", management.VRAMState.LOW_VRAM)
    assert "Device: cpu (" in run(qwen("auto"))[1]
    assert card.peak == 0
