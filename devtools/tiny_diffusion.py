"""Random diffusion models that stock `KSampler` accepts, most as files for `UNETLoader`.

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


def z_image(text_width: int) -> Any:
    """A MODEL, since `UNETLoader` takes Z-Image at its full width only. 16 latent channels."""
    sizes = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "cap_feat_dim": text_width}
    rope = {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0}
    kind = {"z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32}
    return _in_memory("ZImage", patch_size=2, in_channels=16, qk_norm=True, **sizes | rope | kind)


def flux2_klein(text_width: int) -> Any:
    """A MODEL. Its latent is `EmptyFlux2LatentImage`'s."""
    sizes = {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 1}
    latent = {"in_channels": 128, "out_channels": 128, "patch_size": 1}
    rope = {"axes_dim": [32] * 4, "theta": 2000, "txt_ids_dims": [3]}
    kind = {"global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False}
    inputs = {"context_in_dim": text_width, "vec_in_dim": None, "guidance_embed": False}
    return _in_memory("Flux2", mlp_ratio=3.0, **sizes, **latent, **rope, **kind, **inputs)


def _in_memory(kind: str, **settings: Any) -> Any:
    import comfy.model_patcher
    import comfy.supported_models

    configuration = getattr(comfy.supported_models, kind)(settings)
    configuration.set_inference_dtype(torch.float32, None)
    model = configuration.get_model({})
    model.diffusion_model.load_state_dict(_random_state(model.diffusion_model, torch.float32))
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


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
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(_random_state(model, dtype), path)
    return path


def _random_state(model: torch.nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, empty in model.state_dict().items():
        if empty.ndim > 1:
            values = torch.randn(empty.shape, generator=generator).div_(empty[0].numel() ** 0.5)
        else:
            values = torch.full(empty.shape, 0.0 if name.endswith("bias") else 1.0)
        tensors[name] = values.to(dtype)
    return tensors
