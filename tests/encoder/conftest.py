import functools
import itertools

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders.cpu import compiled, hardware
from glyph_encoder.text_encoders.cpu.compiled.availability import SWITCH
from glyph_encoder.text_encoders.models.decoder import Decoder
from glyph_encoder.text_encoders.models.t5 import T5


@pytest.fixture(scope="session")
def qwen_in(tmp_path_factory):
    """The small stand-in's file in a given storage."""
    folder = tmp_path_factory.mktemp("qwen")
    return functools.cache(lambda storage: standins.write_qwen(folder / storage, storage=storage))


@pytest.fixture(scope="session")
def byt5_file(tmp_path_factory):
    return standins.write_byt5(tmp_path_factory.mktemp("byt5") / "byt5.safetensors")


@pytest.fixture
def load(qwen_in, byt5_file, tmp_path, monkeypatch):
    """Loads the stand-ins, on the CPU unless told otherwise."""
    monkeypatch.setenv("GLYPH_ENCODER_CACHE_DIR", str(tmp_path / "default cache"))

    def load(storage="bf16", qwen=None, byt5=byt5_file, device="cpu", **options):
        return ge.TextEncoder.load(qwen or qwen_in(storage), byt5, device=device, **options)

    return load


@pytest.fixture
def passes(monkeypatch):
    """The rows of each pass that either model makes from now on."""
    seen = {"qwen": [], "byt5": []}

    def watch(name, model, rows_of):
        forward = model.forward

        def counting(self, inputs, *arguments):
            seen[name].append(sum(map(rows_of, inputs)))
            return forward(self, inputs, *arguments)

        monkeypatch.setattr(model, "forward", counting)

    watch("qwen", Decoder, lambda span: len(span.embeddings))
    watch("byt5", T5, len)
    return seen


@pytest.fixture(params=["compiled", "plain torch"])
def kernels(request, monkeypatch):
    """Runs a test on each of the CPU's two sets of kernels."""
    if request.param == "compiled" and not hardware.vector_lanes():
        pytest.skip("the compiled kernels need an x86 CPU with AVX2")
    monkeypatch.setenv(SWITCH, "auto" if request.param == "compiled" else "torch")
    compiled.why_not.cache_clear()
    assert (compiled.why_not() is None) == (request.param == "compiled"), compiled.why_not()
    yield
    compiled.why_not.cache_clear()


@pytest.fixture
def int8(monkeypatch):
    """Lets `fast` run on any CPU. Without VNNI torch's int8 products crawl, so fp64 adds them."""
    if not hardware.torch_multiplies_int8():
        monkeypatch.setattr(hardware, "torch_multiplies_int8", lambda: True)
        monkeypatch.setattr(torch, "_int_mm", lambda a, b, out: out.copy_(a.double() @ b.double()))


@pytest.fixture
def in_mid_pass(monkeypatch):
    """Arranges for something to happen in the middle of some of the passes from now on."""

    def in_mid_pass(model, numbers, event):
        forward, count = model.forward, itertools.count(1)

        def disturbed(self, *arguments):
            if next(count) in numbers:
                event()
            return forward(self, *arguments)

        monkeypatch.setattr(model, "forward", disturbed)

    return in_mid_pass


@pytest.fixture
def small_matrices_take_every_kernel(monkeypatch):
    monkeypatch.setattr(compiled.matmul, "_LEAST_VECTOR_WEIGHTS", 0)


@pytest.fixture(autouse=True)
def no_hidden_gpu_fault(no_gpu_fault):
    pass
