"""These tests run inside a real ComfyUI: the one in COMFYUI_DIR, or else the pinned one.

The `*_file` fixtures are paths in its model folders; a loader node takes their `.name`.
"""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import Qwen2Tokenizer

from glyph_encoder.devtools import standins, tiny_diffusion
from glyph_encoder.devtools.host import import_comfyui
from glyph_encoder.devtools.server import start_server

# Test modules import ComfyUI as they are collected, which is before any fixture runs.
BASE_DIR = Path(tempfile.mkdtemp(prefix="glyph-host-")).resolve()
atexit.register(shutil.rmtree, BASE_DIR, ignore_errors=True)
import_comfyui(BASE_DIR)


@pytest.fixture(autouse=True)
def inference_mode():
    """ComfyUI runs every node this way."""
    with torch.inference_mode():
        yield


@pytest.fixture(scope="session", autouse=True)
def vocabulary_read_once():
    """The built-in encoder has `transformers` parse and list it at each load, in about a second."""
    with pytest.MonkeyPatch.context() as patch:
        read = functools.cache(Qwen2Tokenizer.from_pretrained)
        patch.setattr(Qwen2Tokenizer, "from_pretrained", read)
        patch.setattr(Qwen2Tokenizer, "get_vocab", functools.cache(Qwen2Tokenizer.get_vocab))
        yield


@pytest.fixture(scope="session")
def base_dir():
    return BASE_DIR


@pytest.fixture(scope="session")
def text_encoders_dir(base_dir):
    folder = base_dir / "models" / "text_encoders"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def diffusion_models_dir(base_dir):
    return base_dir / "models" / "diffusion_models"


@pytest.fixture(scope="session")
def qwen_file(text_encoders_dir):
    path = text_encoders_dir / "qwen_small.safetensors"
    standins.write_qwen(path)
    return path


@pytest.fixture(scope="session")
def qwen_fp8_file(text_encoders_dir):
    path = text_encoders_dir / "qwen_small_fp8_scaled.safetensors"
    standins.write_qwen(path, storage="fp8_scaled")
    return path


@pytest.fixture(scope="session")
def byt5_file(text_encoders_dir):
    path = text_encoders_dir / "byt5_small.safetensors"
    standins.write_byt5(path)
    return path


@pytest.fixture(scope="session")
def text_width():
    """The width of what `qwen_file` outputs."""
    return standins.SMALL_QWEN.width


@pytest.fixture(scope="session")
def hunyuan_image_file(diffusion_models_dir, text_width):
    path = diffusion_models_dir / "tiny_hunyuan_image.safetensors"
    return tiny_diffusion.write_hunyuan_image(path, text_width)


@pytest.fixture(scope="session")
def hunyuan_video_file(diffusion_models_dir, text_width):
    path = diffusion_models_dir / "tiny_hunyuan_video_15.safetensors"
    return tiny_diffusion.write_hunyuan_video_15(path, text_width)


@pytest.fixture(scope="session")
def server(base_dir):
    """One server for all tests, on the same base directory as this process."""
    with start_server(base_dir) as running:
        yield running
