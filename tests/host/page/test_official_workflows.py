"""Comfy Org's own workflows, turned into graphs by the real page, with only the loader swapped."""

import json
from importlib import resources

import pytest

from glyph_encoder.devtools import standins, tiny_diffusion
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


def graph_of(page, name):
    path = resources.files("comfyui_workflow_templates_json") / "templates" / f"{name}.json"
    convert = (
        "async (w) => { await app.loadGraphData(w); return (await app.graphToPrompt()).output }"
    )
    return page.evaluate(convert, json.loads(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("name", "target", "byt5"),
    [
        ("video_hunyuan_video_1.5_720p_t2v", "hunyuan_video_15", "byt5.safetensors"),
        ("image_qwen_image", "qwen_image", "none"),
    ],
)
def test_it_validates_and_samples(page, own_server, name, target, byt5):
    graph, models = graph_of(page, name), own_server.base_dir / "models"
    [loader] = [key for key in graph if graph[key]["class_type"].endswith("CLIPLoader")]
    graph[loader] = node("GlyphCLIPLoader", qwen_name="qwen.gguf", byt5_name=byt5, target=target)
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
