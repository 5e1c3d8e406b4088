"""Tiny encoders whose values every 16-bit and 8-bit float holds exactly, and ways to store them."""

import json
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import save_file

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools.standins import Byt5Size, QwenSize, VisionSize, byt5_state, qwen_state
from glyph_encoder.text_encoders.weights import open_encoders

FOLDER = "https://huggingface.co/Comfy-Org/HunyuanImage_2.1_ComfyUI/resolve/main/split_files"
LINKS = {
    "qwen": f"{FOLDER}/text_encoders/qwen_2.5_vl_7b.safetensors",
    "byt5": f"{FOLDER}/text_encoders/byt5_small_glyphxl_fp16.safetensors",
}


def exact_everywhere(state):
    """Three significant bits, from 1/64 up: what e4m3 and e5m2 have in common."""
    return {
        key: value.to(torch.float8_e5m2).float() * (value.abs() >= 1 / 64)
        for key, value in state.items()
    }


class Kit:
    """The stand-ins, writers that use the formats' own packages, and the usual assertions."""

    qwen_size = QwenSize(256, 2, 2, 1, 256, vocabulary=64)
    vision_size = VisionSize(width=32, blocks=2, feed_forward=48)
    byt5_size = Byt5Size(width=64, blocks=2, heads=2, feed_forward=32, head_size=16)

    def __init__(self, folder):
        whole = replace(self.qwen_size, vision=self.vision_size, lm_head=True)
        self.whole_qwen = exact_everywhere(qwen_state(whole))
        self.qwen = {k: v for k, v in self.whole_qwen.items() if k.startswith("model.")}
        self.tower = {k: v for k, v in self.whole_qwen.items() if k.startswith("visual.")}
        self.byt5 = exact_everywhere(byt5_state(self.byt5_size))
        self.qwen_file = self.save(folder / "qwen.safetensors", self.qwen)
        self.byt5_file = self.save(folder / "byt5.safetensors", self.byt5)

    @staticmethod
    def save(path, state, metadata=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous() for key, value in state.items()}, path, metadata)
        return path

    @staticmethod
    def prefixed(prefix, state):
        return {prefix + key: value for key, value in state.items()}

    @staticmethod
    def marker(**settings):
        return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)

    @staticmethod
    def linears(state):
        """The layers that ComfyUI quantises."""
        return [
            key.removesuffix(".weight")
            for key, value in state.items()
            if value.ndim == 2 and not any(p in key for p in ("embed", "shared", "relative", "lm_"))
        ]

    def scaled(self, state, suffix, dtype=torch.float8_e4m3fn):
        """The same values as fp8 and scales, which differ between neighbouring layers."""
        state = dict(state)
        for index, layer in enumerate(self.linears(state)):
            scale = torch.tensor(0.5 ** (1 + index % 5))
            state[f"{layer}.weight"] = (state[f"{layer}.weight"] / scale).to(dtype)
            state[f"{layer}.{suffix}"] = scale
        return state

    def marked(self, state, format_name="float8_e4m3fn"):
        markers = {f"{n}.comfy_quant": self.marker(format=format_name) for n in self.linears(state)}
        return self.scaled(state, "weight_scale", getattr(torch, format_name)) | markers

    @staticmethod
    def write_gguf(path, tensors, architecture="qwen2vl", configure=None, **options):
        """Tensors are fp32, or pairs of bytes and a type's name. Names are llama.cpp's."""
        writer = gguf.GGUFWriter(path, architecture, **options)
        if configure:
            configure(writer)
        for name, tensor in tensors.items():
            if isinstance(tensor, tuple):
                writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
            else:
                writer.add_tensor(name, tensor.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    @staticmethod
    def gguf_names(state, architecture=gguf.MODEL_ARCH.QWEN2VL):
        names = gguf.get_tensor_name_map(architecture, 4)
        return {names.get_name(k, try_suffixes=(".weight", ".bias")): v for k, v in state.items()}

    @staticmethod
    def split(path):
        """A safetensors file's header and data."""
        content = path.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        return json.loads(content[8:end]), content[end:]

    @staticmethod
    def join(path, header, data, misalignment=0):
        text = json.dumps(header).encode()
        text += b" " * ((misalignment - len(text)) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text + data)
        return path

    @staticmethod
    def assert_values(tensors, state):
        assert tensors.keys() == state.keys()
        for key, values in state.items():
            assert tensors[key].shape == values.shape, key
            assert torch.equal(tensors[key].dequantize(), values), key

    def assert_loads(self, *paths, qwen=None):
        """In either order, mapped or copied, the paths give the stand-ins' values."""
        for order, mmap in ((paths, True), (paths[::-1], False)):
            found = open_encoders(order, mmap=mmap)
            self.assert_values(found[0].tensors, qwen or self.qwen)
            self.assert_values(found[1].tensors, self.byt5)
        return found

    @staticmethod
    def refusal(paths, needed, **options):
        """The message, which links to the needed encoder alone, whatever the order."""
        for order in (paths[::-1], paths):
            with pytest.raises(GlyphEncoderError) as caught:
                open_encoders(order, **options)
            message = str(caught.value)
            assert [kind for kind, link in LINKS.items() if link in message] == [needed], message
        return message

    def assert_refused(self, path, *phrases):
        """In place of either encoder."""
        for other, needed in ((self.byt5_file, "qwen"), (self.qwen_file, "byt5")):
            message = self.refusal([path, other], needed)
            for phrase in (path.name, *phrases):
                assert phrase in message


@pytest.fixture(scope="session")
def kit(tmp_path_factory):
    return Kit(tmp_path_factory.mktemp("encoders"))
