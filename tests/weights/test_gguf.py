import sys

import gguf
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools.standins import qwen_state, write_projector, write_qwen
from glyph_encoder.text_encoders.cpu.tiled import TiledMatrix
from glyph_encoder.text_encoders.weights import (
    open_encoders,
    open_tower,
    tower_identity,
)
from glyph_encoder.text_encoders.weights.gguf_blocks import dequantize

UP = "model.layers.0.mlp.up_proj.weight"
QUANTISED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
QUANTISED += ["IQ4_NL", "IQ4_XS"]


def reference(blocks, type_name):
    with np.errstate(all="ignore"):
        return torch.from_numpy(
            gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]).copy()
        )


def is_expanded_by_gguf(kind):
    try:
        reference(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), "u1"), kind.name)
    except NotImplementedError:
        return False
    return True


def random_blocks(shape, type_name, seed=0):
    """Random bytes reach every bit of a format, which a quantiser's output need not."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    packed = gguf.quant_shape_to_byte_shape(shape, ggml_type)
    generator, block_bytes = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[ggml_type][1]
    blocks = generator.integers(256, size=(np.prod(packed) // block_bytes, block_bytes), dtype="u1")
    while (bad := ~reference(blocks, type_name).isfinite().all(dim=1).numpy()).any():
        blocks[bad] = generator.integers(256, size=(bad.sum(), block_bytes), dtype="u1")
    return blocks.reshape(packed)


@pytest.mark.parametrize("type_name", QUANTISED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_blocks_expand_as_in_the_gguf_package(type_name, dtype):
    blocks = random_blocks((37, 768), type_name)
    expected, ours = reference(blocks, type_name).to(dtype), torch.from_numpy(blocks.copy())
    for rows in (slice(None), slice(3, 4), slice(1, None, 5), slice(0)):
        assert torch.equal(dequantize(ours[rows], type_name, dtype), expected[rows])
    assert np.array_equal(ours.numpy(), blocks)  # a write into a mapping would kill the process
    assert dequantize(ours.to("meta"), type_name, dtype).device.type == "meta"


@pytest.mark.parametrize("type_name", ["F16", "BF16", *QUANTISED])
def test_files_stay_packed_and_load_beside_safetensors(kit, tmp_path, type_name):
    stored, expected = dict(kit.qwen), dict(kit.qwen)
    for seed, (key, values) in enumerate(kit.qwen.items()):
        if values.ndim == 2 or key == "model.norm.weight":
            stored[key] = (random_blocks(values.shape, type_name, seed), type_name)
            expected[key] = reference(*stored[key])
    path = kit.write_gguf(tmp_path / "qwen.gguf", kit.gguf_names(stored))
    qwen, _ = kit.assert_loads(path, kit.byt5_file, qwen=expected)
    for key in ("model.embed_tokens.weight", "model.layers.1.mlp.down_proj.weight"):
        assert qwen.tensors[key].data.nbytes == stored[key][0].nbytes


def test_a_whole_tokenizer_in_the_header_is_stepped_over(kit, tmp_path):
    def configure(writer):
        writer.add_custom_alignment(256)
        writer.add_token_list([f"Ġ字{number}" for number in range(152064)])
        writer.add_token_types([1] * 152064)
        writer.add_add_bos_token(False)
        writer.add_chat_template("{{ messages }}" * 100)
        writer.add_rope_freq_base(1e6)

    path = kit.write_gguf(tmp_path / "no suffix", kit.gguf_names(kit.qwen), configure=configure)
    kit.assert_loads(path, kit.byt5_file)


def test_split_gguf(kit, tmp_path):
    kit.write_gguf(tmp_path / "qwen.gguf", kit.gguf_names(kit.qwen), split_max_tensors=10)
    kit.assert_loads(tmp_path / "qwen-00002-of-00003.gguf", kit.byt5_file)


def test_byt5_as_gguf_and_qwen_under_its_own_names(kit, tmp_path):
    byt5 = kit.gguf_names(kit.byt5, gguf.MODEL_ARCH.T5ENCODER)
    qwen, _ = kit.assert_loads(
        kit.write_gguf(tmp_path / "qwen.gguf", kit.whole_qwen, "pig"),
        kit.write_gguf(tmp_path / "byt5.gguf", byt5, "t5encoder"),
    )
    kit.assert_values(open_tower(qwen).tensors, kit.tower)


def test_without_the_gguf_package(kit, tmp_path, monkeypatch):
    path = kit.write_gguf(tmp_path / "qwen.gguf", kit.gguf_names(kit.qwen))
    monkeypatch.setitem(sys.modules, "gguf", None)
    kit.assert_refused(path, "not installed", f'"{sys.executable}" -m pip install gguf')
    kit.assert_loads(kit.qwen_file, kit.byt5_file)


def with_one(kit, folder, key, blocks, type_name):
    state = kit.gguf_names(kit.qwen | {key: (blocks, type_name)})
    return kit.write_gguf(folder / f"{type_name} {key}.gguf", state)


def test_every_type_that_the_gguf_package_expands_is_loaded(kit, tmp_path):
    names = {kind.name for kind in gguf.GGML_QUANT_SIZES if is_expanded_by_gguf(kind)}
    assert names > {"IQ1_M", "IQ2_XXS", "IQ3_S", "TQ1_0", "MXFP4"}
    x, picked = torch.eye(256)[:3], torch.tensor([200, 3])
    for name in sorted(names - {"F32", "F16", "BF16", *QUANTISED}):
        blocks = random_blocks((256, 256), name)
        stored = open_encoders([with_one(kit, tmp_path, UP, blocks, name)])[0].tensors[UP]
        expected = reference(blocks, name)
        assert torch.equal(stored.dequantize(picked), expected[picked]), name
        assert torch.equal(TiledMatrix(stored, torch.float32).multiply(x), expected.t()[:3]), name


def test_unsupported_type_is_refused_only_where_it_is_needed(kit, tmp_path):
    blocks = np.zeros((256, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_K][1]), "u1")
    kit.assert_refused(with_one(kit, tmp_path, UP, blocks, "Q8_K"), "Q8_K", "cannot dequantise")
    kit.assert_loads(with_one(kit, tmp_path, "lm_head.weight", blocks[:64], "Q8_K"), kit.byt5_file)


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K"])
def test_the_usual_types_take_few_calls_and_no_upload(type_name):
    """Each call is a kernel launch on a GPU."""

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if not function.is_view:
                calls.append(function)
                assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))
            return function(*arguments, **options or {})

    blocks, calls = torch.from_numpy(random_blocks((4, 512), type_name)).to("meta"), []
    dequantize(blocks, type_name)
    with Counting():
        dequantize(blocks, type_name, torch.bfloat16)
    assert 0 < len(calls) <= 15, calls


@pytest.mark.parametrize(
    ("storage", "error"), [("fp8_scaled", 0.04), ("Q8_0", 0.01), ("Q4_K", 0.1)]
)
def test_stand_ins_round_the_same_numbers(kit, tmp_path, storage, error):
    qwen, _ = open_encoders([write_qwen(tmp_path / "qwen", kit.qwen_size, storage)])
    for key, values in qwen_state(kit.qwen_size).items():
        assert (qwen.tensors[key].dequantize() - values).norm() < error * values.norm(), key


def projector_tensors(kit, fused=False):
    state = {}
    for key, values in kit.tower.items():
        if ".qkv." in key and not fused:
            state |= {key.replace("qkv", p): v for p, v in zip("qkv", values.chunk(3), strict=True)}
        elif values.ndim < 5:
            state[key] = values
    first, second = kit.tower["visual.patch_embed.proj.weight"].unbind(2)
    frames = {"v.patch_embd.weight": first, "v.patch_embd.weight.1": second}
    return kit.gguf_names(state, gguf.MODEL_ARCH.MMPROJ) | frames


@pytest.fixture
def text_only(kit, tmp_path):
    path = kit.write_gguf(tmp_path / "Qwen-Tuned-Q8_0.gguf", kit.gguf_names(kit.qwen))
    return open_encoders([path])[0]


@pytest.mark.parametrize("form", ["usual", "fused", "swapped"])
def test_projector_is_found_by_content(kit, tmp_path, text_only, form):
    tensors = projector_tensors(kit, fused=form == "fused")
    if form == "swapped":
        tensors = {
            key.replace("_up", "_down") if "_up" in key else key.replace("_down", "_up"): value
            for key, value in tensors.items()
        }
    kit.write_gguf(tmp_path / "眼睛.gguf", tensors, "clip")
    write_projector(tmp_path / "mmproj-Qwen-Tuned.gguf", kit.vision_size, text_width=128)
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    kit.assert_values(open_tower(text_only).tensors, kit.tower)


def test_quantised_projector_stays_packed(kit, tmp_path, text_only):
    path = write_projector(tmp_path / "mmproj.gguf", kit.vision_size, storage="Q8_0")
    parts = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    thirds = [reference(parts[f"v.blk.1.attn_{part}.weight"], "Q8_0") for part in "qkv"]
    joined = open_tower(text_only).tensors["visual.blocks.1.attn.qkv.weight"]
    assert joined.ggml_type == "Q8_0"
    assert torch.equal(joined.dequantize(), torch.cat(thirds))


def test_the_projector_with_the_closest_name_wins(kit, tmp_path, text_only):
    write_projector(tmp_path / "mmproj-Qwen-Q8_0.gguf", kit.vision_size, seed=1)
    before = tower_identity(text_only)
    kit.write_gguf(tmp_path / "mmproj-Qwen-Tuned-F32.gguf", projector_tensors(kit), "clip")
    kit.assert_values(open_tower(text_only).tensors, kit.tower)
    assert tower_identity(text_only) != before


def test_missing_or_incomplete_projector(kit, tmp_path, text_only):
    write_projector(tmp_path / "other.gguf", kit.vision_size, text_width=128)
    with pytest.raises(GlyphEncoderError, match=r"Q8_0.gguf has no vision.*other.gguf.*128.*https"):
        open_tower(text_only)
    tensors = projector_tensors(kit)
    del tensors["v.blk.1.attn_k.weight"]
    kit.write_gguf(tmp_path / "mmproj.gguf", tensors, "clip")
    with pytest.raises(GlyphEncoderError, match=r"mmproj.gguf is incomplete.*blocks.1.attn.qkv"):
        open_tower(text_only)
