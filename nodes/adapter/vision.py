"""ComfyUI's own vision towers, on our backend, for the nodes that take pictures."""

import functools
import importlib
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import comfy.text_encoders.qwen_vl as qwen_vl
import torch
from torch import Tensor, nn

from ...text_encoders.errors import PromptError
from ...text_encoders.families import QWEN25_VL, Family
from ...text_encoders.models.layers import Backend, Linear
from ...text_encoders.weights import EncoderWeights

_QWEN3_PIXELS = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def embed_image(image: Tensor, weights: EncoderWeights, backend: Backend) -> Tensor:
    """[1 or 2 frames, height, width, 3] -> [1 + DeepStack features, tokens, width], on the CPU."""
    patches, grid = _patches(image.cpu().float(), weights.family)
    output = _build(weights, backend)(backend.bring(patches), grid)
    merged, deepstack = output if weights.architecture.deepstack else (output, [])
    return torch.stack([merged, *deepstack]).cpu()


def _patches(frames: Tensor, family: Family) -> tuple[Tensor, Tensor]:
    """A patch is two frames deep, and ComfyUI fills both with one picture."""
    settings = {} if family == QWEN25_VL else _QWEN3_PIXELS
    made = [qwen_vl.process_qwen2vl_images(frame[None], **settings) for frame in frames]
    (patches, grid), (second, _) = made[0], made[-1]
    by_frame = len(patches), 3, 2, -1
    patches = torch.stack([patches.view(by_frame)[:, :, 0], second.view(by_frame)[:, :, 1]], dim=2)
    return patches.flatten(1), grid


def _build(weights: EncoderWeights, backend: Backend) -> nn.Module:
    """A shell for one picture, which copies no matrix."""
    tower: Any = _qwen3_shell(weights) if weights.architecture.deepstack else _qwen25_shell(weights)
    for part in weights.architecture.parts(weights.size["blocks"]):
        stored = {key.rpartition(".")[2]: weights.tensors[key] for key in part.shapes(weights.size)}
        module = tower.get_submodule(part.name.removeprefix("visual."))
        if part.kind == "linear":
            module.forward = functools.partial(Linear(**stored), backend=backend)
            continue
        for name, tensor in stored.items():  # the norms and the embeddings, all small
            values = backend.values(tensor, backend.device)
            setattr(module, name, nn.Parameter(values, requires_grad=False))
    # Its own choice may hold every score at once: 2 GB for a picture of a million pixels.
    attend = {"optimized_attention": comfy.ldm.modules.attention.attention_pytorch}
    for block in tower.blocks:
        block.register_forward_pre_hook(
            lambda _, given, named: (given, named | attend), with_kwargs=True
        )
    shell: nn.Module = tower
    return shell


def _qwen25_shell(weights: EncoderWeights) -> Any:
    return qwen_vl.Qwen2VLVisionTransformer(
        hidden_size=weights.size["width"],
        output_hidden_size=weights.size["text_width"],
        intermediate_size=weights.size["feed_forward"],
        num_layers=weights.size["blocks"],
        device="meta",
        ops=comfy.ops.manual_cast,
    )


def _qwen3_shell(weights: EncoderWeights) -> Any:
    try:
        qwen3vl = importlib.import_module("comfy.text_encoders.qwen3vl")
    except ModuleNotFoundError:
        raise PromptError(
            f"This ComfyUI has no vision tower for {weights.family.title}, which pictures need. "
            "Update ComfyUI to 0.30 or later."
        ) from None
    settings = {
        **qwen3vl.QWEN3VL_VISION_COMMON,
        "hidden_size": weights.size["width"],
        "out_hidden_size": weights.size["text_width"],
        "intermediate_size": weights.size["feed_forward"],
        "depth": weights.size["blocks"],
        "deepstack_visual_indexes": list(weights.architecture.deepstack),
    }
    return qwen3vl.Qwen3VLVisionModel(settings, device="meta", ops=comfy.ops.manual_cast)
