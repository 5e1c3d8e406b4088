"""Our CLIP and core's on the same stand-ins, in this process."""

import dataclasses
import functools
import itertools
import weakref

import comfy.model_management as management
import comfy.ops
import comfy.sd
import comfy.text_encoders.qwen_vl
import comfy.utils
import pytest
import safetensors.torch
import torch
from comfy.cli_args import args as flags
from comfy.text_encoders import llama, qwen3vl
from comfy_extras.nodes_textgen import TextGenerate

import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.fake_driver import comfyui_on
from glyph_encoder.devtools.metered_gpu import best_card
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter import builtin
from glyph_encoder.nodes.adapter.clip import GlyphCLIP
from glyph_encoder.nodes.adapter.devices import dynamic as paging
from glyph_encoder.nodes.adapter.loading import assembly
from glyph_encoder.nodes.adapter.loading.outline import state_of
from glyph_encoder.nodes.adapter.reporting import status
from glyph_encoder.nodes.loader import GlyphCLIPLoader
from glyph_encoder.nodes.twin_loaders import GlyphLoadCLIP
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.weights import EncoderFile

# Core tells Qwen2.5-VL-7B by its four heads of keys.
QWEN = standins.QwenSize(512, 4, 4, 4, 256, vision=standins.SMALL_VISION, lm_head=True)
BYT5 = standins.SMALL_BYT5
CORE_SIZES = {
    "qwen25_7b_model_config": {
        "hidden_size": QWEN.width,
        "num_hidden_layers": QWEN.blocks,
        "num_attention_heads": QWEN.heads,
        "intermediate_size": QWEN.feed_forward,
    },
    "_model_config": {"num_layers": BYT5.blocks, "d_ff": BYT5.feed_forward},  # ByT5 has no name
}
# ComfyUI's name for each Qwen: the family that is built alike, and its depth.
QWENS = {
    "QWEN25_3B": (families.QWEN25_VL, 36),
    "QWEN25_7B": (families.QWEN25_VL, 28),
    "QWEN3_06B": (families.QWEN3_4B, 28),
    "QWEN3_2B": (families.QWEN3_4B, 28),
    "QWEN3_4B": (families.QWEN3_4B, 36),
    "QWEN3_8B": (families.QWEN3_8B, 36),
    "QWEN3VL_4B": (families.QWEN3VL_4B, 36),
    "QWEN3VL_8B": (families.QWEN3VL_8B, 36),
    "QWEN3VL_32B": (families.QWEN3VL_32B, 50),
}
GREEDY = {"sampling_mode": "off"}
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def fresh_host(tmp_path, monkeypatch):
    monkeypatch.setenv("GLYPH_ENCODER_CACHE_DIR", str(tmp_path / "cache"))
    yield
    management.unload_all_models()


@pytest.fixture
def reports(monkeypatch):
    """Those of every encode from now on."""
    seen = []
    monkeypatch.setattr(status, "record", lambda made, _: seen.extend(made))
    return seen


@pytest.fixture(scope="session")
def qwen_size():
    return QWEN


@pytest.fixture(scope="session")
def qwen_in(text_encoders_dir):
    @functools.cache
    def qwen_in(storage):
        suffix = ".gguf" if storage.isupper() else ".safetensors"
        size = QWEN if storage != "fp32" else dataclasses.replace(QWEN, lm_head=False)
        return standins.write_qwen(text_encoders_dir / f"like_7b_{storage}{suffix}", size, storage)

    return qwen_in


@pytest.fixture
def ours(qwen_in, byt5_file):
    """The loader node. It is exact, uncached and on the CPU unless told otherwise."""

    def ours(storage="fp32", qwen=None, byt5=byt5_file, target="hunyuan_image", **options):
        names = (qwen or qwen_in(storage)).name, byt5.name if byt5 else "none"
        options = {"precision": "exact", "cache": False, "device": "cpu", **options}
        return GlyphCLIPLoader.execute(*names, target, **options).result[0]

    return ours


@pytest.fixture
def core(qwen_in, byt5_file, monkeypatch):
    """ComfyUI's built-in encoder, told the stand-ins' sizes."""
    tower = comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer
    small = {"hidden_size": QWEN.vision.width, "num_layers": QWEN.vision.blocks}
    small["intermediate_size"] = QWEN.vision.feed_forward

    def core(storage="fp32", qwen=None, byt5=byt5_file, kind="HUNYUAN_IMAGE"):
        paths = [str(path) for path in (qwen or qwen_in(storage), byt5) if path]
        options = {**CORE_SIZES, "load_device": torch.device("cpu")}
        with monkeypatch.context() as patch:
            name = "Qwen2VLVisionTransformer"
            patch.setattr(comfy.text_encoders.qwen_vl, name, lambda **given: tower(**given | small))
            return comfy.sd.load_clip(paths, None, comfy.sd.CLIPType[kind], options)

    return core


@pytest.fixture(scope="session")
def narrow_file(text_encoders_dir):
    """A stand-in of the published depth, and 64 wide, for one of ComfyUI's kinds of Qwen."""

    @functools.cache
    def narrow_file(kind, storage="fp32"):
        family, blocks = QWENS[kind]
        size = dataclasses.replace(standins.narrow(family), blocks=blocks)
        if family == families.QWEN25_VL:
            size = dataclasses.replace(size, vision=standins.SMALL_VISION)
        name = f"narrow_{kind}_{storage}.{'gguf' if storage.isupper() else 'safetensors'}"
        return standins.write_qwen(text_encoders_dir / name, size, storage)

    return narrow_file


@pytest.fixture
def narrow_host(monkeypatch):
    """ComfyUI tells Qwens apart by their published widths, and builds them at those."""
    build, tower = llama.Llama2_.__init__, comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer
    small = {"hidden_size": 128, "intermediate_size": 192, "num_layers": 2}

    def narrowed(self, config, **others):
        if config.hidden_size > 512:
            config.hidden_size = config.intermediate_size = 64
            config.num_attention_heads, config.num_key_value_heads = 2, 1
            config.vocab_size, config.lm_head = 152064 if config.qkv_bias else 151936, False
        build(self, config, **others)

    def tell(kind):
        monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel[kind])
        monkeypatch.setattr(llama.Llama2_, "__init__", narrowed)
        monkeypatch.setattr(assembly, "published_outline", lambda it: state_of(EncoderFile.of(it)))
        name = "Qwen2VLVisionTransformer"
        monkeypatch.setattr(
            comfy.text_encoders.qwen_vl, name, lambda **given: tower(**given | small)
        )
        for name, settings in list(qwen3vl.QWEN3VL_VISION.items()):
            sizes = {"hidden_size": 64, "intermediate_size": 64}
            monkeypatch.setitem(qwen3vl.QWEN3VL_VISION, name, settings | sizes)

    return tell


@pytest.fixture
def twins(narrow_file, narrow_host):
    """The CLIPs of Load CLIP (Glyph) and of Load CLIP, for one kind of Qwen and one type."""

    def twins(kind="QWEN3_4B", type="lumina2", name=None, **options):
        narrow_host(kind)
        name = name or narrow_file(kind).name
        options = {"precision": "exact", "cache": False, "device": "cpu", **options}
        [clip] = GlyphLoadCLIP.execute(name, type=type, **options).result
        assert isinstance(clip, GlyphCLIP), builtin.explanation(clip)
        return clip, nodes.CLIPLoader().load_clip(narrow_file(kind).name, type, "cpu")[0]

    return twins


@pytest.fixture
def assert_same():
    def assert_same(found, expected):
        [[found, found_extras]], [[expected, expected_extras]] = found, expected
        assert relative_error(found, expected) < 1e-4
        if expected[..., -1, :].any():
            assert relative_error(found[..., -1, :], expected[..., -1, :]) < 1e-4
        torch.testing.assert_close(found_extras, expected_extras)

    return assert_same


@pytest.fixture
def encode():
    """Stock CLIPTextEncode, giving Qwen's rows and ByT5's."""

    def encode(clip, prompt='A shop sign that says "OPEN"'):
        [[[text, extras]]] = nodes.CLIPTextEncode().encode(clip, prompt)
        return text, extras.get("conditioning_byt5small")

    return encode


@pytest.fixture
def write_lora(base_dir):
    """Takes each layer's name in the file and its shape, and gives the file's name."""

    def write_lora(layers, seed=0, kind="lora"):
        generator = torch.Generator().manual_seed(seed)
        tensors = {}
        for name, (outputs, inputs) in layers.items():
            shapes = {"lora_up.weight": (outputs, 4), "lora_down.weight": (4, inputs)}
            if kind == "loha":
                shapes = {f"hada_w{n}_a": (outputs, 4) for n in (1, 2)}
                shapes |= {f"hada_w{n}_b": (4, inputs) for n in (1, 2)}
            for part, shape in shapes.items():
                deviation = 0.15 if kind == "lora" else 0.3
                tensors[f"{name}.{part}"] = torch.randn(shape, generator=generator) * deviation
            tensors[f"{name}.alpha"] = torch.tensor(2.0)
        path = base_dir / "models" / "loras" / f"lora{next(_numbers)}.safetensors"
        path.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file(tensors, path)
        return path.name

    return write_lora


@pytest.fixture
def with_lora():
    return lambda clip, name, strength=1.0: nodes.LoraLoader().load_lora(
        None, clip, name, 0, strength
    )[1]


@pytest.fixture
def set_flag(monkeypatch):
    return lambda name: monkeypatch.setattr(flags, name, True)


@pytest.fixture
def driver(request, monkeypatch):
    """ComfyUI on the real card, or a simulated one. "dynamic" turns its dynamic VRAM on."""
    dynamic = getattr(request, "param", None) == "dynamic"
    monkeypatch.setattr(paging, "_paged", weakref.WeakValueDictionary())  # none of other cards
    monkeypatch.setattr(paging, "_passed", {})
    with comfyui_on(best_card(24 * 10**9), dynamic, page=1 << 18) as driver:
        yield driver
        monkeypatch.undo()  # first, or it would put back the simulated functions


@pytest.fixture
def card(driver):
    return driver.card


@pytest.fixture
def write(monkeypatch):
    """Gives the text and the logits, since a random model's likeliest token says little."""
    sample, seen = llama.BaseGenerate.sample_token, []

    def watched(self, logits, *arguments, **options):
        seen.append(logits.cpu().clone())
        return sample(self, logits, *arguments, **options)

    def write(clip, prompt="A cat", length=3, sampling=GREEDY, **options):
        seen.clear()
        return TextGenerate.execute(clip, prompt, length, sampling, **options)[0], torch.cat(seen)

    monkeypatch.setattr(llama.BaseGenerate, "sample_token", watched)
    return write


@pytest.fixture(autouse=True)
def no_hidden_gpu_fault(no_gpu_fault):
    pass
