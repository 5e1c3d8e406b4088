import contextlib
import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from glyph_encoder.devtools import quantised_standins, standins, trained
from glyph_encoder.devtools.fake_gpu import GPU, FakeGpu
from glyph_encoder.devtools.fake_kitchen import cuda_back_end
from glyph_encoder.devtools.fake_streams import Event, Race, Stream
from glyph_encoder.devtools.metered_gpu import best_card
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders.cpu.compiled import rowwise
from glyph_encoder.text_encoders.engine import placing
from glyph_encoder.text_encoders.engine.host import Host
from glyph_encoder.text_encoders.engine.t5 import T5Request
from glyph_encoder.text_encoders.errors import WeightFileError
from glyph_encoder.text_encoders.families import QWEN3_4B, Taps
from glyph_encoder.text_encoders.files import working_set
from glyph_encoder.text_encoders.gpu import kitchen, matmul, slices, upload
from glyph_encoder.text_encoders.gpu.resident import ResidentWeights, over, parts_to_send, size_of
from glyph_encoder.text_encoders.gpu.runner import GpuRunner
from glyph_encoder.text_encoders.models import runner as plain_runner
from glyph_encoder.text_encoders.models.layers import Model
from glyph_encoder.text_encoders.models.runner import Mask
from glyph_encoder.text_encoders.options import Options
from glyph_encoder.text_encoders.placement import Working
from glyph_encoder.text_encoders.weights import StoredTensor, gguf_blocks, open_encoders

PROMPT = 'A sign that says "OPEN"'
GB = 10**9


@pytest.fixture
def card():
    """The real one, if there is one."""
    with best_card(24 * GB).installed() as card:
        yield card


@pytest.fixture
def simulated():
    with FakeGpu(24 * GB).installed() as card:
        yield card


def test_the_card_refuses_mixed_devices_and_counts_memory(card):
    tensor = torch.ones(1000).to(GPU)
    assert (tensor.device, tensor.cpu().device.type, card.used) == (GPU, "cpu", 4000)
    assert tensor.is_cuda and not (tensor.is_cpu or rowwise.takes_rows(tensor[None], tensor))
    with pytest.raises(RuntimeError, match="two devices"):
        tensor + torch.ones(1000)
    del tensor
    assert card.used == 0


@pytest.mark.parametrize("storage", ["bf16", "fp8_scaled", "Q4_K"])
@pytest.mark.parametrize("device", ["gpu", "gpu_streamed"])
def test_the_gpu_path_computes_what_the_cpu_does(load, card, storage, device):
    [expected] = load(storage, precision="exact").encode([PROMPT])
    assert card.peak == 0
    for precision, tolerance in (("exact", 1e-4), ("balanced", 0.01)):
        encoder = load(storage, precision=precision, device=device)
        [result] = encoder.encode([PROMPT])
        keeps_weights = card.used > 4096  # GGUF's tables stay in any case
        assert (result.status.placement.mode, keeps_weights) == (device, device == "gpu")
        assert relative_error(result.text, expected.text) < tolerance
        assert relative_error(result.glyphs, expected.glyphs) < 1e-4


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("rows", "is_causal", "window"),
    [(70, True, None), (65, True, None), (1, True, None), (9, False, None), (65, True, 8)],
)
def test_attention(load, card, monkeypatch, is_fused, rows, is_causal, window):
    """Without the fused kernel, as on other makers' GPUs, it holds a few scores at a time."""
    runner = GpuRunner(load().combined.text.model, "exact", GPU)
    queries, (keys, values) = torch.randn(rows, 6, 64), torch.randn(2, 2, 70, 64)
    expected = torch.empty_like(queries)
    for row in range(rows):
        end = 70 - rows + row + 1 if is_causal else 70
        seen = slice(max(0, end - (window or end)), end)
        scores = queries[row].view(2, 3, 64) @ keys[:, seen].mT / 8
        expected[row] = (scores.softmax(-1) @ values[:, seen]).flatten(0, 1)
    monkeypatch.setattr(
        runner, "biased_attention", plain := mock.Mock(wraps=runner.biased_attention)
    )
    monkeypatch.setattr(plain_runner, "MOST_SCORES", 6 * 70 * 16)
    monkeypatch.setattr(torch.version, "hip", None if is_fused else "7.0")
    queries, keys, values = (each.to(GPU) for each in (queries, keys, values))
    runner.attention(queries, keys, values, Mask(is_causal, window), queries)
    assert relative_error(queries.cpu(), expected) < 1e-5
    assert plain.call_count == (0 if is_fused else -(-rows // 16))


def test_heads_with_norms_of_their_own_in_bf16(load, card, tmp_path):
    size = replace(standins.narrow(QWEN3_4B, 128), blocks=3)
    options = {"qwen": standins.write_qwen(tmp_path / "qwen3", size), "byt5": None}
    [expected], [held], [streamed] = (
        load(target="z_image", precision=precision, device=device, **options).encode([PROMPT])
        for precision, device in (("exact", "cpu"), ("balanced", "gpu"), ("fast", "gpu_streamed"))
    )
    assert relative_error(held.text, expected.text) < 0.01 and torch.equal(held.text, streamed.text)


def test_vectors_are_sent_in_one_copy_and_aligned_as_lent_ones(simulated):
    kinds = (128, torch.bfloat16), (7, torch.float16), (300, torch.float32)
    vectors = [StoredTensor(torch.randn(length).to(dtype), (length,)) for length, dtype in kinds]
    resident = ResidentWeights(GPU)
    resident.hold(vectors, size_of(vectors), upload.Uploader())
    assert simulated.blocking_copies == 1
    for vector in vectors:
        copy = resident.copies[vector].data
        assert copy.dtype == torch.float32 and torch.equal(copy.cpu(), vector.data.float())
        assert copy.storage_offset() * copy.itemsize % 512 == 0
    del copy
    assert resident.release() == size_of(vectors) and simulated.used == 0


def test_balanced_on_trained_blocks(card):
    try:
        assert 1e-4 < trained.qwen_errors(GPU)["balanced"] <= 0.01
    except OSError as error:
        pytest.skip(f"The trained model cannot be downloaded: {error}")


@pytest.mark.parametrize("storage", ["fp8_scaled", *quantised_standins.STORAGES])
def test_comfy_kitchen_gives_our_bits(simulated, tmp_path, monkeypatch, storage):
    size, path = replace(standins.SMALL_QWEN, blocks=3), tmp_path / "qwen"
    if storage == "fp8_scaled":
        standins.write_qwen(path, size, storage)
    else:
        quantised_standins.write_quantised(path, standins.qwen_recipes(size), storage)
    stored = open_encoders([path])[0].matrices["model.layers.0.mlp.up_proj"]
    weight, x = over(stored, (p.to(GPU) for p in parts_to_send(stored))), torch.randn(5, 256)
    monkeypatch.setattr(matmul, "_TILE_BYTES", 140_000)

    def product():
        kitchen.kernel_for.cache_clear()
        scratch = matmul.Scratch()
        prepared = matmul.prepare_input(x.to(GPU), weight, torch.bfloat16, scratch)
        return matmul.matmul(prepared, weight, scratch).cpu()

    plain = product()
    assert relative_error(plain, x @ stored.dequantize().t()) < 0.005
    with cuda_back_end(simulated) as library:
        kernels = {name: mock.Mock(wraps=each) for name, each in vars(library).items()}
        vars(library).update(kernels)
        assert torch.equal(product(), plain)
        # Two tiles. No kernel serves fp8 with a scale for each row, or W4A8.
        has_kernel = storage != "fp8_by_row" and stored.codebook is None
        assert sum(each.call_count for each in kernels.values()) == 2 * has_kernel


def test_nothing_comes_back_to_the_host_between_blocks(load, card):
    load(device="gpu_streamed", byt5=None).encode([PROMPT])  # with the card's trial
    encoder, counts, card.blocking_copies = load(device="gpu", byt5=None), [], 0
    for block in encoder.combined.text.model.blocks:
        block.register_forward_hook(lambda *_: counts.append(card.blocking_copies))
    encoder.encode([PROMPT])
    assert counts == [0, 0] and card.blocking_copies == 2  # the check's verdict, and the result


def test_a_model_that_runs_out_takes_its_siblings_vram_before_the_cpu(load, card, monkeypatch):
    encoder, request = load(device="auto"), ([T5Request([5, 6, 1])], Taps((2,)))
    text, byt5 = encoder.combined.text, encoder.combined.glyphs
    host = Host(Options("", "", "exact", "gpu_streamed"), GPU)
    byt5.encode(*request, host)
    needed = card.peak
    encoder.encode(["A red fox"])
    card.size = needed
    monkeypatch.setattr(GpuRunner, "working_bytes", lambda *_: Working(0, 0))  # far too little
    [output] = byt5.encode(*request, host)
    assert (output.status.placement.mode, text.gpu.resident.size) == ("gpu_streamed", 0)


def test_a_model_takes_only_the_vram_that_it_lacks_from_a_sibling(load, card, monkeypatch):
    encoder = load(device="auto")
    encoder.encode(["A red fox"])
    text, byt5 = encoder.combined.text, encoder.combined.glyphs
    held, card.size = text.gpu.resident.size, card.used + GB
    monkeypatch.setattr(GpuRunner, "working_bytes", lambda *_: Working(*[GB + held // 4] * 2))
    host = Host(Options("", "", "exact", "auto"), GPU)
    [output] = byt5.encode([T5Request([5, 6, 1])], Taps((2,)), host)
    assert not output.status.notices and 0.5 < text.gpu.resident.size / held <= 0.75


def test_auto_keeps_what_there_is_room_for_and_says_why(load, card, monkeypatch):
    monkeypatch.setattr(GpuRunner, "working_bytes", lambda *_: Working(GB, GB))
    encoder, uploads, results = load(device="auto", byt5=None), [], []
    encoder.encode([PROMPT])
    runner = encoder.combined.text.gpu
    size = size_of(runner.wanted)
    for room, mode in (
        (0, "gpu_streamed"),
        (0.5, "gpu_streamed"),
        (1, "gpu"),
        (0.5, "gpu_streamed"),
    ):
        card.size = GB + int(room * size)
        encoder.encode([PROMPT])
        card.uploaded = 0
        [result] = encoder.encode(["A red fox"])
        assert f"Device: {mode} (" in result.report() and "of VRAM is free" in result.report()
        assert card.used == runner.resident.size == pytest.approx(room * size, abs=0.1 * size)
        uploads.append(card.uploaded / size)
        results.append(result.text)
    assert uploads == pytest.approx([1, 0.5, 0, 0.5], abs=0.15)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.fixture
def small_stages(monkeypatch):
    monkeypatch.setattr(upload, "_STAGE_BYTES", 300 * 512)


def test_streaming_gives_the_bits_of_a_resident_encoder(load, card, small_stages):
    [streamed], [held] = (load(device=each).encode([PROMPT]) for each in ("gpu_streamed", "gpu"))
    assert torch.equal(streamed.text, held.text) and torch.equal(streamed.glyphs, held.glyphs)


@pytest.mark.parametrize(
    ("owner", "wait"),
    [(Stream, "wait_stream"), (Stream, "wait_event"), (Event, "synchronize")],
    ids=["kernels for the copy", "the copy for older kernels", "the CPU for a pinned stage"],
)
def test_the_simulated_card_shows_each_missing_wait(
    load, simulated, small_stages, monkeypatch, owner, wait
):
    monkeypatch.setattr(placing, "_GPU_ERRORS", ())  # or the encode would step down
    encoder = load(device="gpu_streamed", byt5=None, target="qwen_image")  # which reads 4 blocks
    real = getattr(owner, wait)
    [expected] = encoder.encode([PROMPT])

    def unless_the_uploader_asks(*arguments):
        if sys._getframe(1).f_globals is not vars(upload):
            real(*arguments)

    monkeypatch.setattr(owner, wait, unless_the_uploader_asks)
    with contextlib.suppress(Race, WeightFileError):  # which is how NaN is reported
        assert not torch.equal(encoder.encode([PROMPT])[0].text, expected.text)


@pytest.mark.parametrize("storage", gguf_blocks._FORMATS)
def test_a_gpu_unpacks_gguf_to_the_cpus_bits(card, storage):
    values, size = gguf_blocks.block_size(storage)
    blocks = torch.randint(250, (8, 4 * size), generator=torch.Generator().manual_seed(0)).byte()
    blocks[:, 1::2] %= 60  # so that no fp16 scale is infinite
    for dtype in (torch.float32, torch.bfloat16):
        found = gguf_blocks.dequantize(blocks.to(GPU), storage, dtype).cpu()
        assert found.shape == (8, 4 * values)
        assert torch.equal(found, gguf_blocks.dequantize(blocks, storage, dtype))


@pytest.mark.parametrize("storage", ["int8_convrot", "nvfp4_awq", "asym_w4a8_int8"])
def test_a_very_large_matrix_is_sent_in_slices(load, card, tmp_path, monkeypatch, storage):
    size, path = standins.QwenSize(256, 3, 2, 1, 1280), tmp_path / "qwen"
    quantised_standins.write_quantised(path, standins.qwen_recipes(size), storage)
    [weights, _], x = open_encoders([path]), torch.randn(5, 256)
    weight = weights.matrices["model.layers.0.mlp.up_proj"]
    monkeypatch.setattr(slices, "_LARGEST_WHOLE", 100_000)
    monkeypatch.setattr(slices, "_SLICE_BYTES", 50_000)
    runner = GpuRunner(Model(weights), "exact", GPU)
    monkeypatch.setattr(runner, "borrowing", loans := mock.Mock(wraps=runner.borrowing))
    found = runner.linear(x.to(GPU), weight, None).cpu()
    assert relative_error(found, x @ weight.dequantize().t()) < 1e-5
    assert max(size_of(each.args[0]) for each in loans.call_args_list) < size_of([weight]) / 3


def test_a_tiled_product_equals_a_whole_one(monkeypatch):
    weight = StoredTensor(
        torch.randn(700, 64).to(torch.float8_e4m3fn), (700, 64), torch.tensor(0.3)
    )
    x = torch.randn(5, 64)
    monkeypatch.setattr(matmul, "_TILE_BYTES", 70_000)
    assert matmul.dequantizing_bytes(weight, torch.float32) <= 70_000
    assert relative_error(matmul.matmul(x, weight), x @ weight.dequantize().t()) < 1e-5


@pytest.mark.parametrize(
    ("major", "amd", "kind"),
    [(8, None, "bf16"), (7, None, "fp32"), (10, "gfx1030", "fp32"), (11, "gfx1100", "bf16")],
)
def test_products_are_bf16_only_on_cards_with_it(load, simulated, monkeypatch, major, amd, kind):
    simulated.chip.major, simulated.chip.gcnArchName = major, amd
    monkeypatch.setattr(torch.version, "hip", amd and "7.0")
    [result] = load(device="gpu", byt5=None).encode([PROMPT])
    assert result.status.arithmetic == f"balanced ({kind})"


def test_mapped_pages_leave_the_working_set_on_windows(monkeypatch):
    tensor, windll = torch.ones(1000), mock.Mock()
    monkeypatch.setattr(working_set, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    working_set.let_go([tensor])
    arguments = windll.kernel32.VirtualUnlock.call_args.args
    assert [each.value for each in arguments] == [tensor.data_ptr(), 4000]


def test_under_auto_a_result_from_any_placement_is_a_hit(load, card, tmp_path):
    [miss] = load(device="auto", cache_dir=tmp_path).encode([PROMPT])
    card.size = card.uploaded = 0
    [hit] = load(device="auto", cache_dir=tmp_path).encode([PROMPT])
    assert (miss.status.placement.mode, hit.cached, card.uploaded) == ("gpu", True, 0)
    assert torch.equal(hit.text, miss.text)


@pytest.mark.parametrize(("size", "modes"), [(4e6, ["gpu_streamed"]), (1e5, ["cpu"])])
def test_running_out_of_vram_falls_back_a_step_with_a_notice(load, card, size, modes):
    card.size = size
    options = {"byt5": None, "target": "qwen_image"}
    [result] = load(device="gpu", **options).encode([PROMPT])
    assert [notice.split()[3].rstrip(":") for notice in result.notices] == modes
    assert (result.status.placement.mode, card.used) == (modes[-1], 0)
    card.size = GB
    assert torch.equal(result.text, load(device=modes[-1], **options).encode([PROMPT])[0].text)


def test_a_cpu_result_after_running_out_is_not_served_as_the_gpus(load, card, tmp_path):
    card.size = 1e5
    assert load(device="gpu", cache_dir=tmp_path).encode([PROMPT])[0].status.placement.mode == "cpu"
    card.size = GB
    [again] = load(device="gpu", cache_dir=tmp_path).encode([PROMPT])
    assert (again.cached, again.status.placement.mode) == (False, "gpu")


def test_fast_on_a_gpu_runs_as_balanced_and_is_found_again(load, int8, card, tmp_path):
    options = {"device": "auto", "precision": "fast", "cache_dir": tmp_path}
    [miss], [hit] = (load(**options).encode([PROMPT]) for _ in range(2))
    assert miss.notices == ["Precision fast ran as balanced: its int8 kernels are for the CPU."]
    assert (hit.cached, hit.status.placement) == (True, None)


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
