"""What GGUF converters do to shapes and settings, and which projector goes with a file."""

import shutil
from dataclasses import replace

import gguf
import pytest
import torch

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders.families import QWEN3_4B, QWEN3VL_32B
from glyph_encoder.text_encoders.weights import describe, open_encoders, open_tower, saved_entries

KERNEL = "visual.patch_embed.proj.weight"
Q8_0 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def h3():
    size = replace(standins.narrow(QWEN3VL_32B), blocks=1, vocabulary=32)
    return standins.qwen_state(replace(size, vision=standins.VisionSize(48, 25, 64)))


def loaded(path):
    qwen, _ = open_encoders([path], "minimax_h3")
    return qwen, qwen.tensors | open_tower(qwen).tensors


@pytest.mark.parametrize(
    "shape",
    [(48, 3, 2, 16, 16), (144, 2, 16, 16), (48, 6, 16, 16), (48, 3, 2, 256), (48, 1536)],
    ids=str,
)
def test_a_patch_kernel_with_merged_axes(kit, tmp_path, h3, shape):
    path = kit.write_gguf(tmp_path / "h3.gguf", h3 | {KERNEL: h3[KERNEL].reshape(shape)}, "pig")
    kit.assert_values(loaded(path)[1], h3)


def test_a_patch_kernel_with_its_axes_in_another_order_is_refused(kit, tmp_path, h3):
    path = kit.save(tmp_path / "h3", h3 | {KERNEL: h3[KERNEL].permute(0, 2, 3, 4, 1)})
    with pytest.raises(GlyphEncoderError, match=rf"{KERNEL} has the shape \[48, 2, 16, 16, 3\]"):
        loaded(path)


def test_matrices_in_rows_of_256_with_their_shapes_in_the_header(kit, tmp_path, h3):
    """As ComfyUI-GGUF's converter writes them. A row of 48 ends inside a block of 32."""
    tensors, expected = dict(h3), dict(h3)
    reshaped = [key for key, each in h3.items() if each.ndim > 1 and each.numel() % 256 == 0]
    for key in reshaped:
        blocks = gguf.quantize(h3[key].reshape(-1, 256).numpy(), Q8_0)
        tensors[key] = (blocks, "Q8_0")
        expected[key] = torch.from_numpy(gguf.dequantize(blocks, Q8_0)).view(h3[key].shape)

    def configure(writer):
        for key in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{key}", tuple(h3[key].shape))

    qwen, found = loaded(kit.write_gguf(tmp_path / "h3.gguf", tensors, "qwen3vl", configure))
    kit.assert_values(found, expected)
    assert found["model.embed_tokens.weight"].ggml_type == "Q8_0"
    for key in set(reshaped) - {KERNEL}:
        assert torch.equal(found[key].dequantize(slice(1, 3)), expected[key][1:3])
    saved = {}
    for key, stored in (qwen.tensors | qwen.unbuilt).items():
        saved |= saved_entries(key, stored)
    kit.assert_values(loaded(kit.save(tmp_path / "saved", saved))[1], expected)


def test_scalars_and_nested_arrays_are_no_damage(kit, tmp_path):
    tensors = kit.gguf_names(kit.qwen) | {"scaled_fp8": torch.empty(0), "step": torch.tensor(1.0)}
    path = tmp_path / "qwen.gguf"
    kit.write_gguf(path, tensors, configure=lambda w: w.add_array("nested", [[1, 2], ["a"]]))
    kit.assert_loads(path, kit.byt5_file)


@pytest.mark.parametrize("base", [1e6, 5e6])
def test_another_rope_base_gets_a_notice(tmp_path, base):
    family = replace(QWEN3_4B, rope=replace(QWEN3_4B.rope, base=base))
    size = replace(standins.narrow(family), blocks=1, vocabulary=32)
    path = standins.write_qwen(tmp_path / "2507.gguf", size, "F16")
    qwen, _ = open_encoders([path], "z_image")
    assert qwen.family.rope.base == 1e6
    for report in (" ".join(qwen.notices), describe(path)):
        assert ("RoPE base" in report) == (base != 1e6)
        assert ("5,000,000" in report and "runs with 1,000,000" in report) == (base != 1e6)


QWEN = "Qwen2.5-VL-7B-Instruct"


@pytest.fixture
def folder_with(kit, tmp_path):
    """Qwen beside projectors that all differ. Those called F32 or Q8_0 are stored so."""

    def folder_with(*names, qwen=f"{QWEN}-UD-Q4_K_XL"):
        for seed, name in enumerate(names):
            storage = next((each for each in ("F32", "Q8_0") if each in name), "F16")
            standins.write_projector(tmp_path / f"{name}.gguf", kit.vision_size, 256, storage, seed)
        return standins.write_qwen(tmp_path / f"{qwen}.gguf", kit.qwen_size, "Q8_0")

    return folder_with


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (f"{QWEN}.mmproj-Q8_0", f"Acme-{QWEN}-Captioner.mmproj-F32"),
        (f"{QWEN}.mmproj-Q8_0", f"{QWEN}-2511.mmproj-F32"),
        ("qwen_2_5_vl_7b_instruct_mmproj_Q8_0 (1)", "mmproj-F32"),
        ("mmproj-model-f16", f"mmproj-{QWEN}-abliterated-F32"),
        (f"mmproj-{QWEN}-F32", f"mmproj-{QWEN}-Q8_0"),
        ("mmproj-F16", "mmproj-BF16"),
    ],
)
def test_the_projector_is_chosen_by_name_and_reported(folder_with, right, wrong):
    path = folder_with(right, wrong)
    assert open_tower(open_encoders([path])[0]).name == f"{right}.gguf"
    assert f"Images: yes, through the projector {right}.gguf" in describe(path)


@pytest.mark.parametrize(
    "names", [(f"Acme-{QWEN}-mmproj-F32", f"Other-{QWEN}-mmproj"), ("mmproj-F16", "mmproj-F16 (1)")]
)
def test_a_tie_lists_both_and_its_advice_works(folder_with, names):
    path = folder_with(*names)
    qwen, _ = open_encoders([path])
    with pytest.raises(GlyphEncoderError, match=f"Several.* mmproj-{path.name}") as caught:
        open_tower(qwen)
    assert all(f"{name}.gguf" in str(caught.value) for name in names)
    path.with_stem(names[1]).rename(path.with_name(f"mmproj-{path.name}"))
    assert open_tower(qwen).name == f"mmproj-{path.name}"


def test_two_copies_of_a_projector_are_no_tie(folder_with, tmp_path):
    path = folder_with("a-mmproj")
    shutil.copy(tmp_path / "a-mmproj.gguf", tmp_path / "z-mmproj.gguf")
    assert open_tower(open_encoders([path])[0]).name == "a-mmproj.gguf"


def test_no_other_projector_stands_in_for_one_that_is_cut_off(folder_with, tmp_path):
    path, own = folder_with(f"mmproj-{QWEN}", "Acme-mmproj"), tmp_path / f"mmproj-{QWEN}.gguf"
    own.write_bytes(own.read_bytes()[:-100])
    with pytest.raises(GlyphEncoderError, match=f"{own.name} is an incomplete download"):
        open_tower(open_encoders([path])[0])
