"""Headers that lie, and headers damaged at random."""

import random
import struct
import tracemalloc
import zipfile
from collections import Counter
from dataclasses import replace

import pytest
import torch

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools.standins import qwen_state, write_projector, write_qwen
from glyph_encoder.text_encoders.weights import describe, open_encoders, saved_entries

GIGABYTE = 2**30
TABLE = "shared.weight"


@pytest.fixture
def refuse_cheaply(kit):
    """Copies are NumPy's or Python's, which tracemalloc sees even if no page is touched."""

    def check(path, diagnosis):
        kit.refusal([path, kit.qwen_file], "byt5")  # and whatever it imports is imported
        tracemalloc.start()
        try:
            message = kit.refusal([path, kit.qwen_file], "byt5", mmap=False)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert path.name in message
        assert diagnosis in message
        assert peak < 2**21

    return check


@pytest.mark.parametrize(
    ("length", "diagnosis"), [(90_000_000, "cut off"), (GIGABYTE, "claims"), (2**64 - 1, "claims")]
)
def test_safetensors_header_length(kit, tmp_path, refuse_cheaply, length, diagnosis):
    path = tmp_path / "liar.safetensors"
    path.write_bytes(struct.pack("<Q", length) + kit.byt5_file.read_bytes()[8:])
    refuse_cheaply(path, diagnosis)


@pytest.mark.parametrize(
    ("change", "diagnosis"),
    [
        ({"shape": [GIGABYTE, 64]}, "the shape"),
        ({"shape": [-1510, -64]}, "malformed"),
        ({"shape": [0, 2**61, 2**61], "data_offsets": [0, 0]}, "malformed"),
        ({"shape": [2**22, 64], "data_offsets": [GIGABYTE, 2 * GIGABYTE]}, "cut off"),
        ({"data_offsets": [0, 1510 * 64 * 4]}, "overlap"),
    ],
)
def test_safetensors_record(kit, tmp_path, refuse_cheaply, change, diagnosis):
    header, data = kit.split(kit.byt5_file)
    header[TABLE] |= change
    refuse_cheaply(kit.join(tmp_path / "liar.safetensors", header, data), diagnosis)


def gguf_header(tensors, settings, rest):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, settings) + rest


NAME = struct.pack("<Q1s", 1, b"a")
GGUF_LIES = {
    "tensors": (gguf_header(GIGABYTE, 0, b""), "impossible number"),
    "name": (gguf_header(0, 1, struct.pack("<Q", GIGABYTE)), "claims"),
    "name within the limit": (gguf_header(0, 1, struct.pack("<Q", 60 * 2**20)), "cut off"),
    "strings": (gguf_header(0, 1, NAME + struct.pack("<IIQ", 9, 8, 2**60)), "claims"),
    "numbers": (gguf_header(0, 1, NAME + struct.pack("<IIQ", 9, 4, 10**7)), "cut off"),
    "rank": (gguf_header(1, 0, NAME + struct.pack("<I", GIGABYTE)), "dimensions"),
    "shape": (gguf_header(1, 0, NAME + struct.pack("<IQQIQ", 2, 2**14, 2**14, 0, 0)), "cut off"),
}


@pytest.mark.parametrize("case", GGUF_LIES)
def test_gguf_header(tmp_path, refuse_cheaply, case):
    content, diagnosis = GGUF_LIES[case]
    (tmp_path / "liar.gguf").write_bytes(content + bytes(64))
    refuse_cheaply(tmp_path / "liar.gguf", diagnosis)


def test_checkpoint_that_stretches_or_repeats_its_values(kit, tmp_path, refuse_cheaply):
    path = tmp_path / "liar.pt"
    torch.save(kit.byt5 | {TABLE: torch.ones(1).expand(GIGABYTE, 64)}, path)
    refuse_cheaply(path, "more values than the file holds")
    torch.save(kit.byt5 | {f"again.{n}": kit.byt5[TABLE] for n in range(50)}, path)
    refuse_cheaply(path, "more values than the file holds")


def test_checkpoint_that_unpacks_to_more_than_its_size(tmp_path, refuse_cheaply):
    with zipfile.ZipFile(tmp_path / "liar.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("liar/data.pkl", bytes(2**23))
    refuse_cheaply(tmp_path / "liar.pt", "more bytes than the file holds")


def test_checkpoint_saved_without_values(kit, tmp_path):
    key = "encoder.final_layer_norm.weight"
    torch.save(kit.byt5 | {key: kit.byt5[key].to("meta")}, tmp_path / "empty.pt")
    with pytest.raises(GlyphEncoderError, match=f"empty.pt is damaged: .* no values for {key}"):
        open_encoders([tmp_path / "empty.pt", kit.qwen_file])


def outcome(path):
    """Anything but a refusal or weights that can be dequantised fails the test."""
    try:
        if "is a vision projector" in describe(path):
            return "loaded"
        for weights in filter(None, open_encoders([path])):
            for stored in weights.tensors.values():
                assert stored.dequantize().shape == stored.shape
    except GlyphEncoderError:
        return "refused"
    return "loaded"


def small_state(kit):
    size = replace(kit.qwen_size, width=32, blocks=1, heads=1, feed_forward=32, vocabulary=8)
    return size, qwen_state(replace(size, vision=replace(kit.vision_size, blocks=1, width=4)))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("kind", ["safetensors", "gguf", "projector", "pt"])
def test_random_bytes_in_headers(kit, tmp_path, kind):
    (size, state), path = small_state(kit), tmp_path / "damaged"
    if kind == "safetensors":
        kit.save(path, kit.marked(state))
    elif kind == "gguf":
        write_qwen(path, size, "Q8_0")
    elif kind == "projector":
        write_projector(path, replace(kit.vision_size, blocks=1), 32, "Q8_0")
    else:
        torch.save(state, path)
    sound, generator, outcomes = path.read_bytes(), random.Random(kind), Counter()
    header = {"safetensors": 7000, "pt": 3500}.get(kind, 1400)
    for _ in range(300):
        content = bytearray(sound)
        for _ in range(generator.randint(1, 3)):
            # An archive's table of contents is at its end.
            place = generator.randrange(-2000 if kind == "pt" else 0, header)
            content[place] = generator.choice([0, 1, 255, *b"019", generator.randrange(256)])
        path.write_bytes(content)
        outcomes[outcome(path)] += 1
    assert outcomes["refused"] > 100
    assert outcomes["loaded"] > 0


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_random_tensors_in_a_sound_container(kit, tmp_path):
    """Damaged bytes seldom get past the parser, so this aims at what comes after it."""
    size, state = small_state(kit)
    packed = open_encoders([write_qwen(tmp_path / "packed", size, "Q8_0")])[0].tensors
    state, key = kit.marked(state), "model.layers.0.mlp.up_proj.weight"
    state |= saved_entries(key, packed[key])
    del state[f"{key}_scale"]
    shapes = [(), (0,), (1,), (3,), (34,), (32,), (32, 34), (32, 32), (0, 32), (1, 1, 1)]
    dtypes = [torch.float32, torch.uint8, torch.bool, torch.complex64, torch.float8_e5m2]
    formats = ["nvfp4", "float8_e5m2", "glyph_ggml_blocks_1", "new", 3]
    generator, outcomes = random.Random(0), Counter()
    for _ in range(300):
        changed = dict(state)
        layer = generator.choice(list(state)).rpartition(".")[0]
        for suffix in generator.sample(["weight", "bias", "weight_scale", "comfy_quant"], 2):
            shape = generator.choice(shapes)
            if generator.random() < 0.2:
                changed.pop(f"{layer}.{suffix}", None)
            elif suffix == "comfy_quant":
                settings = {"format": generator.choice(formats), "type": "Q8_0", "shape": shape}
                changed[f"{layer}.{suffix}"] = kit.marker(**settings)
            else:
                changed[f"{layer}.{suffix}"] = torch.ones(shape).to(generator.choice(dtypes))
        outcomes[outcome(kit.save(tmp_path / "damaged", changed))] += 1
    assert min(outcomes["refused"], outcomes["loaded"]) > 50
