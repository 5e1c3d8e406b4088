"""Comfy Org's own workflows, turned into graphs by the real page, and switched by its command."""

import pytest

from glyph_encoder.devtools import official_workflows, standins, tiny_diffusion
from glyph_encoder.devtools.graphs import node, read_latent
from glyph_encoder.devtools.server import start_server

# Qwen-Image needs the published width. As Q4_K the embedding table takes 300 MB.
WIDE_QWEN = standins.QwenSize(3584, blocks=3, heads=2, kv_heads=1, feed_forward=256)
SMALLER = {"width": 64, "height": 64, "length": 5, "steps": 2}


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    """Files under the official names would spoil the other tests' missing-model dialogs."""
    base_dir = tmp_path_factory.mktemp("official")
    folder = base_dir / "models" / "text_encoders"
    folder.mkdir(parents=True)
    standins.write_qwen(folder / "qwen.gguf", WIDE_QWEN, "Q4_K")
    standins.write_byt5(folder / "byt5.safetensors")
    with start_server(base_dir) as server:
        yield server


@pytest.fixture(scope="module")
def workflows():
    return official_workflows.with_qwen()


@pytest.mark.parametrize(
    ("name", "target", "byt5"),
    [
        ("video_hunyuan_video_1.5_720p_t2v", "hunyuan_video_15", "byt5.safetensors"),
        ("image_qwen_image", "qwen_image", "none"),
    ],
)
def test_it_validates_and_samples(user, workflows, own_server, name, target, byt5):
    result = official_workflows.switch(user.page, workflows[name])
    assert official_workflows.faults_of(result) == []
    graph, models = result["after"], own_server.base_dir / "models"
    [loader] = [
        each["inputs"] for each in graph.values() if each["class_type"] == "GlyphCLIPLoader"
    ]
    assert loader["target"] == target
    loader |= {"qwen_name": "qwen.gguf", "byt5_name": byt5}
    for inputs in (each["inputs"] for each in graph.values()):
        inputs.update({key: value for key, value in SMALLER.items() if key in inputs})
        if "unet_name" in inputs:
            write = getattr(tiny_diffusion, f"write_{target}")
            write(models / "diffusion_models" / inputs["unet_name"])
        for key, folder in (("vae_name", "vae"), ("lora_name", "loras")):
            if key in inputs:
                (models / folder).mkdir(exist_ok=True)
                (models / folder / inputs[key]).touch()

    # The whole graph passes validation, and stops at the VAE, which has no stand-in.
    assert own_server.run(graph).error.startswith("VAELoader: ")

    [decode] = [each for each in graph.values() if each["class_type"] == "VAEDecode"]
    graph = {key: each for key, each in graph.items() if not each["class_type"].startswith("Save")}
    graph["latent"] = node("SaveLatent", samples=decode["inputs"]["samples"], filename_prefix="a")
    latent = read_latent(own_server, own_server.run(graph))
    assert latent.isfinite().all() and latent.std() > 0
