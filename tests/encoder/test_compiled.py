import contextlib
import ctypes
import functools
import heapq
import math
import mmap
import os
import re
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools.emulation import emulate
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.quantised_standins import quantised_layer
from glyph_encoder.text_encoders import buffers
from glyph_encoder.text_encoders.cpu import compiled, hardware, tiled
from glyph_encoder.text_encoders.cpu.compiled.availability import SWITCH
from glyph_encoder.text_encoders.cpu.compiled.layout import Arithmetic
from glyph_encoder.text_encoders.cpu.compiled.matmul import task_bounds
from glyph_encoder.text_encoders.cpu.int8_matrix import Int8Matrix
from glyph_encoder.text_encoders.cpu.tiled import TiledMatrix
from glyph_encoder.text_encoders.weights import StoredTensor
from glyph_encoder.text_encoders.weights.contents import entries_of
from glyph_encoder.text_encoders.weights.quantisation import join_weights
from glyph_encoder.text_encoders.weights.rotation import GROUP_SIZES, rotate

pytestmark = [
    pytest.mark.usefixtures("small_matrices_take_every_kernel"),
    pytest.mark.parametrize("kernels", ["compiled"], indirect=True),
]

FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
GGUF_HALVES = {"Q8_0": [0], "Q4_K": [0, 1], "Q5_K": [0, 1], "Q6_K": [104]}
GGUF_HALVES |= {"IQ4_NL": [0], "IQ4_XS": [0]}
COMFY = ["int8_convrot", "fp8_by_row", "nvfp4_awq", "asym_w4a8_int8"]
EVERY_FORMAT = [*FLOATS, *GGUF_HALVES, *COMFY]
WITHOUT_REQUIREMENTS = "sys.modules.update(llvmlite=None, gguf=None, chardet=None)"
# A few tokens, each width of a panel, and a little and much more than a task.
TOKENS = [3, 15, 17, 30, 40, 64, 130, 259, 300]


@pytest.fixture(autouse=True)
def fenced_buffers(kernels, monkeypatch):
    monkeypatch.setattr(buffers, "empty", fenced)


@pytest.fixture(params=[8, 16], ids=["AVX2", "AVX-512"])
def lanes(request, monkeypatch):
    if hardware.vector_lanes() < request.param:
        emulate(monkeypatch)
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
    """A stored matrix, and its stored numbers as torch or `gguf` reads them."""
    shape, scale = (rows, columns), torch.tensor(0.37)
    if storage in COMFY:
        state = {f"x.{k}": v for k, v in quantised_layer(random(*shape), storage).items()}
        stored = join_weights("", entries_of(state), {})["x.weight"].load()
        copies = (fenced(*part.shape, dtype=part.dtype).copy_(part) for part in stored.parts)
        return stored.with_parts(copies), stored.dequantize(scaled=False)
    if storage in FLOATS:
        data = fenced(*shape, dtype=getattr(torch, storage)).copy_(random(*shape))
        return StoredTensor(data, shape, scale), data.float()
    kind = gguf.GGMLQuantizationType[storage]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = fenced(rows * columns // values, size, dtype=torch.uint8)
    blocks.random_(generator=torch.Generator().manual_seed(0))
    halves = GGUF_HALVES[storage]
    blocks.view(torch.float16)[:, halves] = random(len(blocks), len(halves)).half()
    data = blocks.view(rows, -1)
    numbers = torch.from_numpy(gguf.dequantize(data.numpy(), kind))
    return StoredTensor(data, shape, scale, storage), numbers


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_rows_stand_alone(matrix, x):
    """Returns the product, in which no row's bits depend on its company or on the threads."""
    assert matrix.is_compiled
    whole = matrix.multiply(x)
    for index, tokens in enumerate(TOKENS):
        chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(index))[:tokens]
        with threads((3, 1, 2)[index % 3]):
            assert torch.equal(matrix.multiply(x[chosen]), whole[chosen]), tokens
    return whole


def check_products(storage, dtype, rows=160):
    stored, numbers = weights(storage, rows, 2304)  # several tasks and slices, the last ragged
    numbers, bare = numbers.to(dtype), replace(stored, scale=None, smoothing=None, rotation=0)
    picked = TiledMatrix(bare, dtype).multiply(torch.eye(2304)[::37])
    assert torch.equal(picked, numbers.float().t()[::37])
    x = random(TOKENS[-1], 2304)
    expected = stored.prepare_input(x).to(dtype).double() @ numbers.double().t() * stored.scale
    found = check_rows_stand_alone(TiledMatrix(stored, dtype), x)
    # torch rotates in another order, after which a few numbers round to another bf16.
    is_loose = stored.rotation and dtype == torch.bfloat16
    assert relative_error(found, expected) < (1e-4 if is_loose else 2e-6)


@pytest.mark.parametrize("storage", EVERY_FORMAT)
def test_fp32_products(storage, lanes):
    check_products(storage, torch.float32)


@pytest.mark.parametrize("storage", EVERY_FORMAT)
def test_a_written_tokens_products(storage, lanes):
    stored, numbers = weights(storage, 160, 768)
    matrix, x = TiledMatrix(stored, torch.float32), random(1, 768)
    expected = stored.prepare_input(x).double() @ numbers.double().t() * stored.scale
    for may_round in {False, storage in GGUF_HALVES}:
        found = (multiply := matrix.for_one_token(may_round))(x)
        if may_round and storage.endswith("_K"):  # each 32 numbers of the token become int8
            assert relative_error(found, expected) < 0.01
            steps = x.view(-1, 32).abs().amax(1, keepdim=True) / 127
            near = ((x.view(-1, 32) / steps).round() * steps).view(1, -1)
            assert relative_error(found, near.double() @ numbers.double().t() * stored.scale) < 1e-4
        else:
            assert relative_error(found, expected) < (1e-4 if may_round else 2e-6)
        with threads(3):
            assert torch.equal(matrix.for_one_token(may_round)(x), found)
        assert not multiply(x * 0).any()
        assert multiply(x.where(x < 2, math.nan)).isnan().all()


@pytest.mark.parametrize("seen", [1, 16, 75])
def test_a_written_tokens_attention(seen, lanes):
    query, (keys, values) = random(1, 6, 128), random(2, 2, 75, 128)[:, :, -seen:]
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.transpose(0, 1), keys, values, enable_gqa=True
    )
    with threads(3):
        found = compiled.attend_one(query, keys, values)
    assert relative_error(found, expected.transpose(0, 1)) < 2e-6
    assert torch.equal(compiled.attend_one(query, keys, values), found)


@pytest.mark.skipif(hardware.cpu_has_amx(), reason="not in use")
@pytest.mark.parametrize("lanes", [16], indirect=True)
@pytest.mark.parametrize("storage", EVERY_FORMAT)
def test_bf16_products(storage, lanes, monkeypatch):
    if hardware.cpu_has_bf16():
        check_products(storage, torch.bfloat16)
    elif storage in ("bfloat16", "Q4_K", *COMFY):
        emulate(monkeypatch)
        monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
        check_products(storage, torch.bfloat16, rows=48)
    else:
        pytest.skip("this CPU has no bf16, and only some formats are emulated")


def test_a_few_tokens_are_not_padded_and_keep_their_bits(lanes, monkeypatch):
    from glyph_encoder.text_encoders.cpu.compiled import compiler

    matrix, x = TiledMatrix(weights("float8_e4m3fn", 48, 320)[0], torch.float32), random(40, 320)
    whole, kernel, unpadded = matrix.multiply(x), compiler.kernel, []

    def watched(name, *options):
        if name == "vector matmul":
            unpadded.append(options[-1])
        return kernel(name, *options)

    monkeypatch.setattr(compiler, "kernel", watched)
    for tokens in range(1, len(x)):
        assert torch.equal(matrix.multiply(x[-tokens:]), whole[-tokens:]), tokens
    assert unpadded == ([*range(1, 14), *range(17, 25)] if lanes == 16 else [1, 2, 3, 4])


@pytest.mark.parametrize("group", GROUP_SIZES)
def test_each_size_of_rotation(group):
    x, identity = random(3, 1024), torch.eye(1024)
    found = compiled.Matrix(identity, 1024, "float32", torch.float32, 1, rotation=group).multiply(x)
    assert relative_error(found, rotate(x, group)) < 1e-6


def test_each_block_scale_of_nvfp4_has_its_exact_value(lanes):
    stored, _ = weights("nvfp4_awq", 128, 64)
    stored.block_scales.view(-1).copy_(torch.arange(512) % 256)
    expected = stored.dequantize(scaled=False).sum(1)  # exact, but for the order of four blocks
    bare = TiledMatrix(replace(stored, scale=None, smoothing=None), torch.float32)
    assert expected.isnan().sum() == 4
    torch.testing.assert_close(bare.multiply(torch.ones(1, 64))[0], expected, equal_nan=True)


@pytest.fixture(params=["", "avx512vnni", "avxvnni"], ids=lambda name: name or "no VNNI")
def vnni(request, lanes, monkeypatch):
    """Each form of the integer kernels. An instruction that this CPU lacks is emulated."""
    if hardware.cpu_has_amx() or (lanes, request.param) == (16, "avxvnni"):
        pytest.skip("not in use")
    if request.param not in ("", hardware.vnni(lanes)):
        if (lanes, request.param) == (8, "avx512vnni"):
            pytest.skip("emulated, it is the same as AVX-VNNI")
        emulate(monkeypatch)
    monkeypatch.setattr(hardware, "vnni", lambda _: request.param)
    return request.param


def check_int16_products(storage, rows):
    stored, numbers = weights(storage, rows, 2304)
    x = random(TOKENS[-1], 2304)
    errors = (
        check_rows_stand_alone(TiledMatrix(stored, torch.int16), x) - x @ stored.dequantize().t()
    )
    lengths = stored.prepare_input(x).norm(dim=1)[:, None] * numbers.norm(dim=1) * stored.scale
    # A step is a row's length / 46,000, and rounding each side adds a variance of step**2 / 12.
    assert (errors / lengths).square().mean().sqrt() * 46000 == pytest.approx(6**-0.5, rel=0.05)


@pytest.mark.parametrize("storage", EVERY_FORMAT)
def test_int16_products(storage):
    check_int16_products(storage, 160)


def test_each_form_of_the_int16_kernels(vnni):
    check_int16_products("bfloat16", 48)


@pytest.mark.parametrize("columns", [64, 25600])
def test_int16_sums_never_overflow(columns, vnni):
    """A row times itself is the largest sum. Its numbers are spread out, or nearly all in one."""
    rows = random(16, columns)
    rows[0], rows[1], rows[2, 5], rows[3, 5], rows[4, :2] = 1, -1, 1e6, -1e6, 1e6
    rows[5, 2:], rows[5, :2] = 0.51, 32500  # nearly every level is rounded up
    rows[6:8] *= torch.tensor([[1e-9], [1e9]])
    matrix = TiledMatrix(StoredTensor(rows.bfloat16().float(), tuple(rows.shape)), torch.int16)
    x = rows.bfloat16().double()
    lengths = x.norm(dim=1)[:, None] * x.norm(dim=1)
    for found in (matrix.multiply(x), torch.cat([matrix.multiply(each[None]) for each in x])):
        assert ((found - x @ x.t()).abs() / lengths).max() < 4e-3


def test_int16_keeps_zeros_and_hides_no_nan():
    odd = random(16, 128)
    odd[0], odd[1, 9], odd[2, 9] = 0, math.nan, math.inf
    found = TiledMatrix(StoredTensor(odd, tuple(odd.shape)), torch.int16).multiply(odd)
    for each in (found, found.t()):
        assert not each[0, 3:].any() and not each[1:3].isfinite().any()
        assert each[3:, 3:].isfinite().all()


@pytest.mark.parametrize("storage", ["bfloat16", "float8_e4m3fn", "fp8_by_row"])
@pytest.mark.parametrize("shape", [(3420, 128), (64, 4304), (7, 9)])
def test_int16_pads_the_sizes_of_vision_towers(storage, shape, monkeypatch):
    stored, x = weights(storage, *shape)[0], random(20, shape[1])
    expected = x @ stored.dequantize().t()
    monkeypatch.delattr(tiled, "linear")
    assert relative_error(TiledMatrix(stored, torch.int16).multiply(x), expected) < 1e-3


@pytest.mark.parametrize("storage", ["float32", "int8_convrot"])
def test_int8_products_are_those_of_plain_torch(storage, vnni, int8, monkeypatch):
    stored, _ = weights(storage, 64, 4416 if storage == "float32" else 4352)
    matrix = Int8Matrix.as_stored(stored) or Int8Matrix.prepare(stored)
    x = random(TOKENS[-1], stored.shape[1])
    found = check_rows_stand_alone(matrix, x)
    odd = x[:3].clone()
    odd[0], odd[1, 9], odd[2, 9] = 0, math.nan, math.inf
    assert not matrix.multiply(odd)[0].any() and not matrix.multiply(odd)[1:].isfinite().any()
    assert relative_error(found, x @ stored.dequantize().t()) < (0.013 if vnni else 0.016)
    if vnni:  # without it, tokens are rounded more coarsely than plain torch does
        monkeypatch.setattr(compiled, "suits", lambda *_: False)
        plain = replace(matrix)
        assert not plain.is_compiled
        assert relative_error(found, plain.multiply(x)) < 1e-3  # a few ties round the other way


def test_int8_sums_are_exact_where_16_bits_would_saturate(vnni):
    """The largest weights meet neighbouring levels that are as large as they can be."""
    pairs = [
        (127, 127),
        (-127, -127),
        (127, -127),
        (127, 0),
        (0, -127),
        (63.5, 63.5),
        (-63.5, -63.5),
    ]
    rotated = torch.tensor(pairs).repeat(1, 128)
    values = torch.tensor([(127, 127), (-128, -128), (127, -128), (-128, 127)] * 4).repeat(1, 128)
    values = torch.cat([values, torch.eye(256)[:16]]).to(torch.int8)
    found = Int8Matrix(values, torch.ones(32), 256).multiply(rotate(rotated, 256)).double()
    seen = found[:, 16:18]  # the identity's rows show what each token was rounded to
    assert ((seen - rotated[:, :2]).abs() < 1.01).all()
    expected = seen.repeat(1, 128) @ values.double().t()
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("lanes", "extension", "instruction"),
    [
        (16, "avx512vnni", r"NAME\s+%zmm"),
        (8, "avx512vnni", r"NAME\s+%ymm"),
        (8, "avxvnni", r"\{vex\}\s+NAME\s+%ymm"),
    ],
)
@pytest.mark.parametrize(("dtype", "name"), [(torch.int8, "vpdpbusd"), (torch.int16, "vpdpwssd")])
def test_vnni_forms_are_assembled_for_cpus_that_have_them(
    lanes, extension, instruction, dtype, name
):
    from glyph_encoder.text_encoders.cpu.compiled.compiler import translate

    module, machine = translate("matmul", Arithmetic(dtype, lanes, extension), "int8")
    assembly = machine.emit_assembly(module)
    assert len(re.findall(instruction.replace("NAME", name), assembly)) == assembly.count(name) > 0
    if extension == "avxvnni":
        assert not re.search(r"%zmm|%k[0-7]|mm(1[6-9]|[23][0-9])", assembly)


@pytest.mark.parametrize(("quick", "slow"), [(2, 0), (8, 0), (8, 8), (8, 16)])
def test_threads_of_unequal_speed_are_all_kept_busy(quick, slow):
    """Simulated, on the matrices of a block of Qwen3-4B. A slow thread has half the speed."""
    shapes = [(4096, 2560), (2560, 4096), (2560, 9728), *[(1024, 2560), (9728, 2560)] * 2]
    speeds, elapsed = [0.5] * slow + [1] * quick, 0
    for rows, columns in shapes:
        bounds, free = task_bounds(rows, len(speeds)), [(0, speed) for speed in speeds]
        assert bounds[-1] == rows and not (bounds % 16).any()
        for count in bounds.diff().tolist():
            since, speed = free[0]
            heapq.heapreplace(free, (since + math.ceil(count / 6) * 6 * columns / speed, speed))
        elapsed += max(free)[0]
    busy = sum(map(math.prod, shapes)) / sum(speeds) / elapsed
    assert busy > 0.93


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
        compiled.Matrix(data, x.shape[1], "float32", torch.float32, 1).multiply(x)


def test_a_kept_matrix_checks_the_width_of_each_input():
    matrix = compiled.Matrix(torch.ones(16, 64), 64, "float32", torch.float32, 1)
    assert matrix.multiply(torch.ones(2, 64)).eq(64).all()
    with pytest.raises(ValueError, match="Cannot multiply"):
        matrix.multiply(torch.ones(2, 128))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.int8])
@pytest.mark.parametrize("tokens", [3, 40])
def test_matrices_share_an_input_only_if_they_want_it_alike(dtype, tokens, monkeypatch):
    if not compiled.takes((16, 256), "int8", dtype):
        pytest.skip("not in use")
    data = [(random(rows, 256) * 30).to(torch.int8) for rows in (16, 32, 48)]
    matrices = [
        compiled.Matrix(each, 256, "int8", dtype, 1, rotation=rotation)
        for each, rotation in zip(data, (0, 256, 0), strict=True)
    ]
    x, made, real = random(tokens, 256), [], compiled.operands.Tokens
    alone = [matrix.multiply(x) for matrix in matrices]
    monkeypatch.setattr(compiled.operands, "Tokens", lambda *a: made.append(a[-1]) or real(*a))
    with compiled.sharing(x):
        assert all(map(torch.equal, (matrix.multiply(x) for matrix in matrices), alone))
        assert made == [0, 256]
        assert torch.equal(matrices[0].multiply(x * 2), alone[0] * 2)
    assert torch.equal(matrices[0].multiply(x.mul_(4)), alone[0] * 4)


@pytest.mark.parametrize("shape", [(1, 16), (37, 2560), (5, 3, 128)])
def test_rms_norm(shape, lanes, monkeypatch):
    x, weight = random(*shape).mul_(1e-3), random(shape[-1])  # so small that epsilon matters
    expected = torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-6)
    monkeypatch.delattr(torch, "rsqrt")
    assert relative_error(compiled.rms_norm(x, weight, 1e-6), expected) < 2e-7
    x.view(-1)[3] = math.nan
    assert compiled.rms_norm(x, weight, 1e-6).isnan().sum() == shape[-1]


def test_rope_turns_each_pair_and_writes_nowhere_else(lanes, monkeypatch):
    heads, angles, room = random(7, 3, 128), random(7, 1, 64), fenced(3, 9, 128)
    turned = torch.complex(*heads.chunk(2, dim=-1)) * (1j * angles).exp()
    monkeypatch.delattr(torch, "mul")
    cos, sin = angles.cos(), angles.sin()
    rotations = torch.stack([cos, sin, -sin, cos], dim=2).view(7, 1, 2, 2, 64)
    compiled.rope(heads, rotations, room[:, 2:].transpose(0, 1))
    expected = torch.cat([turned.real, turned.imag], dim=-1).transpose(0, 1)
    assert relative_error(room[:, 2:], expected) < 2e-7 and room[:, :2].isnan().all()


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_gates(activation, lanes, monkeypatch):
    gates, values = random(33, 80).mul_(5), random(33, 80)
    gates[0, :8] = torch.tensor([0, 1e-30, 90, -90, 1e20, -1e20, math.inf, math.nan])
    gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh")
    expected = (gelu if activation == "gelu" else torch.nn.functional.silu)(gates.double()) * values
    monkeypatch.delattr(torch, "ops")
    found = compiled.gate(gates, values, activation)
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-7, equal_nan=True)


def test_rows_that_no_kernel_takes_are_left_to_torch(load):
    runner = load().combined.text.cpu
    for x in (random(4, 20), random(32, 32).t()):
        ones = StoredTensor(torch.ones(x.shape[1]), x.shape[1:])
        expected = torch.nn.functional.rms_norm(x, ones.shape, ones.data, 1e-6)
        torch.testing.assert_close(runner.rms_norm(x, ones, 1e-6), expected)
        expected = torch.nn.functional.silu(x) * x
        torch.testing.assert_close(runner.gate(x.clone(), x, "silu"), expected)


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


@pytest.mark.parametrize("group", [16, 32, 64])
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_every_code_and_scale_of_w4a8_and_its_relatives(lanes, bits, group):
    generator = torch.Generator().manual_seed(bits)
    data = fenced(64, 32 * bits, dtype=torch.uint8).random_(generator=generator)
    scales = fenced(64, 256 // group, dtype=torch.uint8)
    scales.view(-1).copy_(torch.arange(scales.numel())).masked_fill_(
        scales.view(-1) % 128 == 127, 0
    )
    stored = StoredTensor(
        data, (64, 256), torch.ones(64), block_scales=scales, codebook=random(2**bits)
    )
    matrix = TiledMatrix(stored, torch.float32)
    assert matrix.is_compiled and torch.equal(
        matrix.multiply(torch.eye(256)).T, stored.dequantize()
    )
    scales[3, 1] = 0x7F
    assert TiledMatrix(stored, torch.float32).multiply(torch.eye(256)).isnan().any()
