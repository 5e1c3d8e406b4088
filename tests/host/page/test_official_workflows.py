"""Comfy Org's own workflows, turned into graphs by the real page, and switched by its command."""

import pytest

from glyph_encoder.devtools import official_workflows, standins, tiny_diffusion
from glyph_encoder.devtools.graphs import node, read_latent

# Qwen-Image needs the published width. As Q4_K the embedding table takes 300 MB.
WIDE_QWEN = standins.QwenSize(3584, blocks=3, heads=2, kv_heads=1, feed_forward=256)
SMALLER = {"width": 64, "height": 64, "length": 5, "steps": 2}


@pytest.fixture(scope="module")
def wide_qwen_file(text_encoders_dir):
    path = text_encoders_dir / "wide.gguf"
    standins.write_qwen(path, WIDE_QWEN, "Q4_K")
    return path


@pytest.fixture(scope="module")
def workflows():
    return official_workflows.with_qwen()


@pytest.mark.parametrize(
    ("name", "target"),
    [("video_hunyuan_video_1.5_720p_t2v", "hunyuan_video_15"), ("image_qwen_image", "qwen_image")],
)
def test_it_validates_and_samples(user, workflows, server, wide_qwen_file, byt5_file, name, target):
    result = official_workflows.switch(user.page, workflows[name])
    assert official_workflows.faults_of(result) == []
    graph, models = result["after"], server.base_dir / "models"
    [loader] = [
        each["inputs"] for each in graph.values() if each["class_type"] == "GlyphCLIPLoader"
    ]
    assert loader["target"] == target
    loader["qwen_name"] = wide_qwen_file.name
    if loader["byt5_name"] != "none":
        loader["byt5_name"] = byt5_file.name
    for inputs in (each["inputs"] for each in graph.values()):
        inputs.update({key: value for key, value in SMALLER.items() if key in inputs})
        # Files under the official names would spoil the other tests' missing-model dialogs.
        for key in inputs.keys() & {"unet_name", "vae_name", "lora_name"}:
            inputs[key] = f"stand_in_{inputs[key]}"
        if "unet_name" in inputs:
            write = getattr(tiny_diffusion, f"write_{target}")
            write(models / "diffusion_models" / inputs["unet_name"])
        for key, folder in (("vae_name", "vae"), ("lora_name", "loras")):
            if key in inputs:
                (models / folder).mkdir(exist_ok=True)
                (models / folder / inputs[key]).touch()

    # The whole graph passes validation, and stops at the VAE, which has no stand-in.
    assert server.run(graph).error.startswith("VAELoader: ")

    [decode] = [each for each in graph.values() if each["class_type"] == "VAEDecode"]
    graph = {key: each for key, each in graph.items() if not each["class_type"].startswith("Save")}
    graph["latent"] = node("SaveLatent", samples=decode["inputs"]["samples"], filename_prefix="a")
    latent = read_latent(server, server.run(graph))
    assert latent.isfinite().all() and latent.std() > 0
