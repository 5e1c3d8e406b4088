"""ComfyUI's own vision tower, on our backend, for the image edit nodes."""

import functools

import comfy.ops
import comfy.text_encoders.qwen_vl as qwen_vl
import torch
from torch import Tensor, nn

from ...text_encoders.models.layers import Backend, Linear
from ...text_encoders.prompt import check_limits
from ...text_encoders.weights import EncoderWeights

_MERGE = 2  # 2 x 2 patches make one token


def embed_image(image: Tensor, weights: EncoderWeights, backend: Backend) -> Tensor:
    """[1, height, width, 3] -> [rows, columns, Qwen's width], on the CPU."""
    patches, grid = qwen_vl.process_qwen2vl_images(image[..., :3])
    _, rows, columns = (size // _MERGE for size in grid[0].tolist())
    check_limits(rows * columns, 0)
    embeddings: Tensor = _build(weights, backend)(patches.to(backend.device, torch.float32), grid)
    return embeddings.cpu().view(rows, columns, -1)


def _build(weights: EncoderWeights, backend: Backend) -> nn.Module:
    """A shell for one image, which copies no matrix."""
    size = weights.size
    tower: nn.Module = qwen_vl.Qwen2VLVisionTransformer(
        hidden_size=size["width"],
        output_hidden_size=size["text_width"],
        intermediate_size=size["feed_forward"],
        num_layers=size["blocks"],
        device="meta",
        ops=comfy.ops.manual_cast,
    )
    for part in weights.architecture.parts(size["blocks"]):
        stored = [weights.tensors[key] for key in part.shapes(size)]
        module = tower.get_submodule(part.name.removeprefix("visual."))
        if part.kind == "linear":
            module.forward = functools.partial(Linear(*stored), backend=backend)
        else:  # the norms and the patch embedding, all small
            values = backend.values(stored[0], backend.device)
            module.weight = nn.Parameter(values, requires_grad=False)
    return tower
