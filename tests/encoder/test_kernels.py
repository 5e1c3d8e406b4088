import os
import subprocess
import sys

import pytest
import torch

from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders import buffers
from glyph_encoder.text_encoders.cpu import hardware, tiled
from glyph_encoder.text_encoders.cpu.compiled.availability import SWITCH
from glyph_encoder.text_encoders.cpu.int8_matrix import Int8Matrix
from glyph_encoder.text_encoders.cpu.tiled import TiledMatrix
from glyph_encoder.text_encoders.cpu.widen import Widener
from glyph_encoder.text_encoders.gpu import matmul
from glyph_encoder.text_encoders.weights import StoredTensor

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
PRODUCTS = [torch.float32, torch.bfloat16]


def stored(data, scale=None):
    return StoredTensor(data, tuple(data.shape), scale and torch.tensor(scale))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("others", [0x38, 0x01], ids=["few subnormals", "many"])
def test_each_of_the_256_fp8_codes_has_its_exact_value(fp8, product, others, kernels):
    for code in range(256):
        data = torch.full((32, 64), others, dtype=torch.uint8)
        data[5, 7] = code
        value = data.view(fp8)[5, 7].float()
        found = TiledMatrix(stored(data.view(fp8)), product).multiply(torch.eye(64))[7, 5]
        assert found == value if value.isfinite() else not found.isfinite(), hex(code)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("dtype", [*FP8, torch.float16, *PRODUCTS])
@pytest.mark.parametrize("rows", [1, 17, 130])
@pytest.mark.parametrize("onednn", [True, False], ids=["tuned", "plain torch"])
def test_tiles_with_a_ragged_end(rows, dtype, product, onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr(tiled, "has_onednn_linear", lambda *_: False)
    weights = stored(random(4777, 1000).mul(10).to(dtype), 0.37)
    x = random(1000, rows).t() if rows == 17 else random(rows, 1000)
    expected = x @ weights.dequantize().t()
    as_on_a_gpu = matmul.matmul(matmul.prepare_input(x, weights, product), weights)
    tolerance = 1e-5 if product == torch.float32 else 5e-3
    assert relative_error(TiledMatrix(weights, product).multiply(x), expected) < tolerance
    assert relative_error(as_on_a_gpu, expected) < tolerance


@pytest.mark.parametrize("deviation", [0.02, 3, 50])
def test_fp8_tiles_are_exact_however_many_subnormals_they_hold(deviation):
    data = random(700, 512).mul(deviation).to(torch.float8_e4m3fn)
    widener = Widener(stored(data), torch.bfloat16)
    found = torch.cat([tile.float() for tile in widener.tiles(192)])
    assert torch.equal(found * widener.gain, data.float())


def test_memory_is_recycled_only_when_its_last_view_is_gone():
    with buffers.recycling():
        view = buffers.empty(100, 800).t()[2:]
        address, other = view.untyped_storage().data_ptr(), buffers.empty(100, 800)
        assert other.data_ptr() != address
        del view
        assert buffers.empty(90, 800).data_ptr() == address


def test_buffers_that_keep_growing_take_a_multiple_of_the_largest():
    with buffers.recycling():
        addresses = {buffers.empty(rows, 128).data_ptr() for rows in range(128, 8193, 128)}
    assert len(addresses) == 7  # one for each doubling


@pytest.mark.parametrize("rows", [1, 17, 130])
def test_int8_survives_an_outlying_channel_and_rows_of_zeros(rows, kernels, int8):
    weights, x = random(304, 1024), random(rows + 1, 1024)
    weights[3], x[-1], x[:-1, 9] = 0, 0, 100
    found = Int8Matrix.prepare(stored(weights, 0.5)).multiply(x)
    assert relative_error(found, x @ weights.t() * 0.5) < 0.015
    assert not found[-1].any() and not found[:, 3].any()


def output_when_held_to_avx2(script, *arguments):
    held = {
        **os.environ,
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
    command = [sys.executable, "-P" if sys.version_info >= (3, 11) else "-B", "-c", script]
    return subprocess.check_output([*command, *arguments], env=held, text=True)


@pytest.mark.skipif(not hardware.vector_lanes(), reason="needs an x86 CPU")
def test_bf16_tiles_are_not_repacked_where_onednn_lacks_bf16():
    script = (
        "import torch\n"
        "from glyph_encoder.text_encoders.cpu.tiled import TiledMatrix\n"
        "from glyph_encoder.text_encoders.weights import StoredTensor\n"
        "ones = StoredTensor(torch.ones(4777, 10, dtype=torch.bfloat16), (4777, 10))\n"
        "print(TiledMatrix(ones, torch.bfloat16).multiply(torch.ones(2, 10)).unique().tolist())"
    )
    assert output_when_held_to_avx2(script).strip() == "[10.0]"


@pytest.mark.skipif(not hardware.vector_lanes(), reason="needs an x86 CPU")
def test_a_cpu_held_to_avx2_multiplies_integers_only_with_the_compiled_kernels(
    qwen_in, tmp_path, monkeypatch
):
    script = (
        "import os, sys, glyph_encoder as ge\n"
        "from glyph_encoder.text_encoders.cpu import compiled\n"
        f"for os.environ['{SWITCH}'] in ('auto', 'torch'):\n"
        "    compiled.why_not.cache_clear()\n"
        "    for precision in ('fast', 'balanced'):\n"
        "        encoder = ge.TextEncoder.load(sys.argv[1], precision=precision, device='cpu')\n"
        "        print(encoder.encode(['a cat'])[0].report(), end='\\f')"
    )
    monkeypatch.setenv("GLYPH_ENCODER_CACHE_DIR", str(tmp_path))
    reports = output_when_held_to_avx2(script, qwen_in("fp8_scaled"))
    fast, balanced, plain_fast, plain_balanced, _ = reports.split("\f")
    assert "fast (int8)" in fast
    assert "balanced (int16)" in balanced
    assert "balanced (fp32)" in plain_fast and "balanced (fp32)" in plain_balanced
    assert "ran as balanced: on this CPU int8 needs the compiled kernels" in plain_fast
