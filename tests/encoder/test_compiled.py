import ctypes
import math
import mmap
import os
import subprocess
import sys

import gguf
import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.text_encoders import buffers
from glyph_encoder.text_encoders.kernels import compiled, hardware, int8
from glyph_encoder.text_encoders.kernels.compiled.availability import SWITCH
from glyph_encoder.text_encoders.weights import StoredTensor

pytestmark = pytest.mark.parametrize("kernels", ["compiled"], indirect=True)

FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
GGUF_HALVES = {"Q8_0": [0], "Q4_K": [0, 1], "Q5_K": [0, 1], "Q6_K": [104]}
WITHOUT_REQUIREMENTS = "sys.modules.update(llvmlite=None, gguf=None, chardet=None)"
# One token, each width of a panel, and more than a task.
TOKENS = [1, 2, 17, 40, 64, 130, 300]


@pytest.fixture(autouse=True)
def fenced_buffers(kernels, monkeypatch):
    monkeypatch.setattr(buffers, "empty", fenced)


@pytest.fixture(params=[8, 16], ids=["AVX2", "AVX-512"])
def lanes(request, monkeypatch):
    if hardware.vector_lanes() < request.param:
        pytest.skip("this CPU has no AVX-512")
    hardware.has_onednn_linear()  # keeps its answer, so ask before the change
    monkeypatch.setattr(hardware, "vector_lanes", lambda: request.param)
    return request.param


def fenced(*shape, dtype=torch.float32, device=None):
    """All bits set, which is NaN, and ending where a page begins that nothing may touch."""
    size = math.prod(shape) * dtype.itemsize
    room = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8).fill_(255)
    if sys.platform != "win32":
        fence = ctypes.c_void_p(memory.data_ptr() + room)
        assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    return memory[room - size : room].view(dtype).view(shape)


def random(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, out=fenced(*shape))


def weights(storage, rows, columns):
    """Stored data, the scale that it needs, and its values as torch or `gguf` reads them."""
    if storage in FLOATS:
        data = fenced(rows, columns, dtype=getattr(torch, storage)).copy_(random(rows, columns))
        return data, 256 if storage == "float8_e4m3fn" else 1, data.float()
    kind = gguf.GGMLQuantizationType[storage]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = fenced(rows * columns // values, size, dtype=torch.uint8)
    blocks.random_(generator=torch.Generator().manual_seed(0))
    halves = GGUF_HALVES[storage]
    blocks.view(torch.float16)[:, halves] = random(len(blocks), len(halves)).half()
    data = blocks.view(rows, -1)
    return data, 1, torch.from_numpy(gguf.dequantize(data.numpy(), kind))


def check_products(storage, dtype):
    data, gain, values = weights(storage, 400, 2304)  # several tasks and slices, the last ragged
    picked = compiled.multiply(torch.eye(2304)[::7], data, storage, dtype, gain)
    assert torch.equal(picked, values.to(dtype).float().t()[::7])
    for tokens in TOKENS:
        x, rounding = random(tokens, 2304), dtype if tokens > 1 else torch.float32
        expected = x.to(rounding).double() @ values.to(rounding).double().t() * 0.37
        found = compiled.multiply(x, data, storage, dtype, gain * 0.37)
        assert relative_error(found, expected) < 2e-6, tokens


@pytest.mark.parametrize("storage", [*FLOATS, *GGUF_HALVES])
def test_fp32_products(storage, lanes):
    check_products(storage, torch.float32)


@pytest.mark.skipif(not hardware.cpu_has_bf16() or hardware.cpu_has_amx(), reason="not in use")
@pytest.mark.parametrize("storage", [*FLOATS, *GGUF_HALVES])
def test_bf16_products(storage):
    check_products(storage, torch.bfloat16)


@pytest.mark.skipif(bool(hardware.why_no_int8()) or hardware.cpu_has_amx(), reason="not in use")
def test_int8_products_are_those_of_plain_torch(monkeypatch):
    matrix = int8.Int8Matrix.prepare(StoredTensor(random(400, 4416), (400, 4416)))
    inputs = [random(tokens, 4416) for tokens in TOKENS]
    inputs[-1][3], inputs[-1][4, 9], inputs[-1][5, 9] = 0, math.nan, math.inf
    found = [compiled.multiply(x, matrix.values, "int8", torch.int8, matrix.scales) for x in inputs]
    assert not found[-1][3].any() and not found[-1][4:6].isfinite().any()
    found[-1], inputs[-1] = found[-1][6:], inputs[-1][6:]
    monkeypatch.setattr(compiled, "suits", lambda *_: False)
    for ours, x in zip(found, inputs, strict=True):
        assert relative_error(ours, matrix.multiply(x)) < 1e-3  # a few ties round the other way


def test_a_product_has_the_same_bits_on_any_number_of_threads():
    data, x, before = random(2000, 1280), random(300, 1280), torch.get_num_threads()
    found = []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            found.append(compiled.multiply(x, data, "float32", torch.float32, 1))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


@pytest.mark.parametrize(
    ("x", "data"),
    [
        (torch.ones(2, 128), torch.ones(16, 64)),
        (torch.ones(2, 64), torch.ones(15, 64)),
        (torch.ones(0, 64), torch.ones(16, 64)),
        (torch.ones(2, 64), torch.ones(64, 16).t()),
        (torch.ones(2, 64), torch.ones(16, 64).half()),
        (torch.ones(2, 64, device="meta"), torch.ones(16, 64)),
    ],
)
def test_tensors_that_do_not_fit_never_reach_a_kernel(x, data):
    with pytest.raises(ValueError, match="Cannot multiply"):
        compiled.multiply(x, data, "float32", torch.float32, 1)


@pytest.mark.parametrize(("rows", "seen", "size"), [(1, 1, 64), (7, 35, 128), (100, 129, 64)])
@pytest.mark.parametrize("mask_heads", [1, 3])
@pytest.mark.parametrize("sharpness", [1, 60])
def test_attention(rows, seen, size, mask_heads, sharpness, lanes, monkeypatch):
    queries, keys = random(1, 3, rows, size) * sharpness, random(1, 3, seen + 1, size)[:, :, 1:]
    values = random(1, seen, 3, size).transpose(1, 2)
    mask = random(1, mask_heads, rows, seen) + torch.full((rows, seen), -math.inf).triu(20)
    scores = queries.double() @ keys.double().mT / math.sqrt(size) + mask
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    found = compiled.attend(queries, keys, values, mask)
    assert relative_error(found, scores.softmax(-1) @ values.double()) < 1e-6 * sharpness
    keys[0, 0, 0, 0] = math.nan
    assert compiled.attend(queries, keys, values, mask)[0, 0].isnan().all()


@pytest.mark.parametrize("split", [1, 35, 64, 99])
def test_attention_gives_a_row_the_same_bits_whatever_follows_it(split):
    """This is what the kernel is kept for."""
    queries, keys, values = random(3, 1, 2, 100, 128)
    mask = torch.full((1, 1, 100, 100), -math.inf).triu(1)
    whole = compiled.attend(queries, keys, values, mask)
    head, tail = slice(split), slice(split, None)
    beginning = (each[:, :, head] for each in (queries, keys, values, mask[..., head]))
    assert torch.equal(compiled.attend(*beginning), whole[:, :, head])
    rest = compiled.attend(queries[:, :, tail], keys, values, mask[:, :, tail])
    assert torch.equal(rest, whole[:, :, tail])


def encode_elsewhere(qwen, cache, first_line):
    script = (
        f"import sys; {first_line}\n"
        "import glyph_encoder as ge\n"
        "encoder = ge.TextEncoder.load(sys.argv[1], device='cpu', cache_dir=sys.argv[2])\n"
        "print(encoder.encode(['a cat'])[0].report())\n"
        "print('llvmlite.binding' in sys.modules)"
    )
    command = [sys.executable, "-c", script, qwen, cache]
    return subprocess.check_output(command, env=os.environ, cwd=qwen.parent, text=True)


def test_without_llvmlite_it_says_so_and_a_cache_hit_never_loads_it(qwen_in, tmp_path):
    told = encode_elsewhere(qwen_in("bf16"), tmp_path, WITHOUT_REQUIREMENTS)
    assert "Kernels: plain torch, which is slower" in told
    assert told.count(f'"{sys.executable}" -m pip install llvmlite') == 1
    assert encode_elsewhere(qwen_in("bf16"), tmp_path, "").split()[-1] == "False"


def test_a_broken_llvmlite_is_passed_over(qwen_in, tmp_path):
    breaking = "import llvmlite.ir; del llvmlite.ir.IRBuilder"
    assert "this llvmlite does not work" in encode_elsewhere(qwen_in("bf16"), tmp_path, breaking)


def test_a_misspelt_switch_is_refused(load, monkeypatch):
    monkeypatch.setenv(SWITCH, "off")
    compiled.why_not.cache_clear()
    with pytest.raises(ge.GlyphEncoderError, match=f"{SWITCH} 'off'.*auto, torch"):
        load().encode(["a cat"])
