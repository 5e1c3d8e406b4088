"""Comfy Org's own workflows, turned into graphs by the real page, and switched by its command."""

from glyph_encoder.devtools import official_workflows
from glyph_encoder.devtools.graphs import node, read_latent

SMALLER = {"width": 64, "height": 64, "length": 5, "steps": 2, "text": 'A sign "OPEN"'}
FOLDERS = {"unet_name": "diffusion_models", "vae_name": "vae", "lora_name": "loras"}


def switched(user, server, name, **files):
    """Its graph, with these files and otherwise empty ones, and its nodes' inputs by their type."""
    result = official_workflows.switch(user.page, official_workflows.read(name))
    assert official_workflows.faults_of(result) == []
    graph = result["after"]
    for inputs in (each["inputs"] for each in graph.values()):
        # Files under the official names would spoil the other tests' missing-model dialogs.
        for key in inputs.keys() & FOLDERS.keys():
            inputs[key] = "empty.safetensors"
            (folder := server.base_dir / "models" / FOLDERS[key]).mkdir(exist_ok=True)
            (folder / inputs[key]).touch()
        inputs.update({key: value for key, value in (SMALLER | files).items() if key in inputs})
    # The whole graph passes validation, and stops at the VAE, which has no stand-in.
    assert server.run(graph).error.startswith("VAELoader: ")
    graph = {key: each for key, each in graph.items() if not each["class_type"].startswith("Save")}
    return graph, {each["class_type"]: each["inputs"] for each in graph.values()}


def test_hunyuan_video_validates_and_samples(
    user, server, qwen_file, byt5_file, hunyuan_video_file
):
    files = {"qwen_name": qwen_file, "byt5_name": byt5_file, "unet_name": hunyuan_video_file}
    names = {key: path.name for key, path in files.items()}
    graph, inputs = switched(user, server, "video_hunyuan_video_1.5_720p_t2v", **names)
    assert inputs["GlyphCLIPLoader"]["target"] == "hunyuan_video_15"
    samples = inputs["VAEDecode"]["samples"]
    graph["latent"] = node("SaveLatent", samples=samples, filename_prefix="a")
    latent = read_latent(server, server.run(graph))
    assert latent.isfinite().all() and latent.std() > 0


def test_anima_validates_and_is_encoded_by_us(user, server, anima_file):
    graph, inputs = switched(user, server, "image_anima_preview", clip_name=anima_file.name)
    assert inputs["GlyphLoadCLIP"]["type"] == "stable_diffusion"
    graph["show"] = node("PreviewAny", source=inputs["KSampler"]["positive"])
    run = server.run(graph)
    assert "tensor(" in run.outputs["show"]["text"][0]
    [last] = server.get("/history?max_items=1")
    encodes = server.post("/glyph_encoder/encodes", {"run": last})
    assert {each["status"][0]["code"] for each in encodes} <= {"device", "cache_hit"}
    assert {graph[each["loader"]]["class_type"] for each in encodes} == {"GlyphLoadCLIP"}


def test_ltx_goes_to_its_own_twin_and_back(user):
    result = official_workflows.switch(user.page, official_workflows.read("video_ltx2_3_t2v"))
    assert official_workflows.faults_of(result) == []
    assert result["told"][1].endswith("is now Load LTX Text Encoder (Glyph).")
