"""Pieces of graphs in ComfyUI's API format."""

from typing import Any

import safetensors.torch
import torch

from .server import Run, Server

_EMPTY_LATENTS = {
    "hunyuan_image": ("EmptyHunyuanImageLatent", {}),
    "hunyuan_video_15": ("EmptyHunyuanVideo15Latent", {"length": 5}),
}


def node(class_type: str, /, **inputs: Any) -> dict[str, Any]:
    """An input is a constant, or a link written as [node id, output index]."""
    return {"class_type": class_type, "inputs": inputs}


def encoding(
    qwen_name: str,
    byt5_name: str,
    text: str,
    target: str = "hunyuan_image",
    encode_node: str = "GlyphTextEncode",
) -> dict[str, Any]:
    """Our loader as `clip`, the text as `positive`, and an empty prompt as `negative`."""
    return {
        "clip": node("GlyphCLIPLoader", qwen_name=qwen_name, byt5_name=byt5_name, target=target),
        "positive": node(encode_node, clip=["clip", 0], text=text),
        "negative": node(encode_node, clip=["clip", 0], text=""),
    }


def sampling(
    unet_name: str, positive: str, negative: str, target: str = "hunyuan_image", steps: int = 2
) -> dict[str, Any]:
    """A small latent sampled from the named conditioning nodes, saved for `read_latent`."""
    latent_type, latent_inputs = _EMPTY_LATENTS[target]
    return {
        "model": node("UNETLoader", unet_name=unet_name, weight_dtype="default"),
        "empty": node(latent_type, width=128, height=128, batch_size=1, **latent_inputs),
        "sampler": node(
            "KSampler",
            model=["model", 0],
            positive=[positive, 0],
            negative=[negative, 0],
            latent_image=["empty", 0],
            seed=0,
            steps=steps,
            cfg=3.5,
            sampler_name="euler",
            scheduler="simple",
            denoise=1.0,
        ),
        "latent": node("SaveLatent", samples=["sampler", 0], filename_prefix="latents/glyph"),
    }


def read_latent(server: Server, run: Run) -> torch.Tensor:
    if run.error:
        raise RuntimeError(f"The graph failed. {run.error}\n{run.log}")
    [saved] = run.outputs["latent"]["latents"]
    path = server.base_dir / "output" / saved["subfolder"] / saved["filename"]
    return safetensors.torch.load(path.read_bytes())["latent_tensor"]
