"""Random diffusion models that stock `UNETLoader` and `KSampler` accept.

They show that a conditioning reaches the sampler; their pictures are noise. ComfyUI's own classes
give the shapes, so call `import_comfyui` first.
"""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

QWEN_WIDTH = 3584


def write_hunyuan_image(path: Path, text_width: int = QWEN_WIDTH) -> Path:
    """About 20 MB. Its latent is `EmptyHunyuanImageLatent`'s."""
    return _write_random(path, empty_hunyuan_image(text_width), torch.bfloat16)


def empty_hunyuan_image(text_width: int = QWEN_WIDTH, **sizes: int) -> Any:
    """The model without its weights. `sizes` are `heads`, `depth` and `depth_single_blocks`."""
    return _hunyuan(
        **sizes,
        context_in_dim=text_width,
        in_channels=64,
        out_channels=64,
        patch_size=[1, 1],
        axes_dim=[64, 64],
        use_cond_type_embedding=False,
        vision_in_dim=None,
    )


def write_hunyuan_video_15(path: Path, text_width: int = QWEN_WIDTH) -> Path:
    """About 21 MB. Its latent is `EmptyHunyuanVideo15Latent`'s."""
    model = _hunyuan(
        context_in_dim=text_width,
        in_channels=65,
        out_channels=32,
        patch_size=[1, 1, 1],
        axes_dim=[16, 56, 56],
        use_cond_type_embedding=True,
        vision_in_dim=1152,  # ComfyUI recognises version 1.5 by this projection.
    )
    return _write_random(path, model, torch.bfloat16)


def write_qwen_image(path: Path, text_width: int = QWEN_WIDTH) -> Path:
    """One layer, 380 MB. Its latent is `EmptySD3LatentImage`'s."""
    import comfy.ops
    from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel

    if text_width != QWEN_WIDTH:
        raise ValueError(f"ComfyUI loads Qwen-Image at a text width of {QWEN_WIDTH} only.")
    model = QwenImageTransformer2DModel(
        num_layers=1, device="meta", operations=comfy.ops.disable_weight_init
    )
    return _write_random(path, model, torch.float8_e4m3fn)


def _hunyuan(heads: int = 1, depth: int = 1, depth_single_blocks: int = 1, **sizes: Any) -> Any:
    import comfy.ops
    from comfy.ldm.hunyuan_video.model import HunyuanVideo

    return HunyuanVideo(
        **sizes,
        hidden_size=128 * heads,  # ComfyUI fixes the size of a head.
        num_heads=heads,
        mlp_ratio=4.0,
        depth=depth,
        depth_single_blocks=depth_single_blocks,
        theta=256,
        qkv_bias=True,
        byt5=True,
        vec_in_dim=None,
        guidance_embed=False,
        meanflow=False,
        meanflow_sum=False,
        device="meta",
        operations=comfy.ops.disable_weight_init,
    )


def _write_random(path: Path, model: torch.nn.Module, dtype: torch.dtype) -> Path:
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, empty in model.state_dict().items():
        if empty.ndim > 1:
            values = torch.randn(empty.shape, generator=generator).div_(empty[0].numel() ** 0.5)
        else:
            values = torch.full(empty.shape, 0.0 if name.endswith("bias") else 1.0)
        tensors[name] = values.to(dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, path)
    return path
