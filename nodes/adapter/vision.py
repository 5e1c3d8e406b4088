"""ComfyUI's own vision tower, on our layers, for the image edit nodes."""

import comfy.ops
import comfy.text_encoders.qwen_vl as qwen_vl
import torch
from torch import Tensor, nn

from ...text_encoders.prompt import check_limits
from ...text_encoders.weights import EncoderWeights, StoredTensor, vision_state
from .operations import HostLayer, Linear
from .patcher import ManagedModel

_MERGE = 2  # 2 x 2 patches make one token


class VisionTower(ManagedModel):
    def __init__(self, qwen: EncoderWeights, precision: str) -> None:
        super().__init__()
        tensors = {key.removeprefix("visual."): each for key, each in vision_state(qwen).items()}
        self.visual = _build(tensors, qwen.tensors["model.norm.weight"].shape[0], precision)
        self.wanted_layers = self.stored_layers()

    def forward(self, image: Tensor, device: torch.device) -> Tensor:
        """[1, height, width, 3] -> [rows, columns, Qwen's width], on the CPU."""
        patches, grid = qwen_vl.process_qwen2vl_images(image[..., :3])
        _, rows, columns = (size // _MERGE for size in grid[0].tolist())
        check_limits(rows * columns, 0)
        embeddings: Tensor = self.visual(patches.to(device, torch.float32), grid)
        return embeddings.cpu().view(rows, columns, -1)


def _build(tensors: dict[str, StoredTensor], text_width: int, precision: str) -> nn.Module:
    feed_forward, width = tensors["blocks.0.mlp.up_proj.weight"].shape
    tower: nn.Module = qwen_vl.Qwen2VLVisionTransformer(
        hidden_size=width,
        output_hidden_size=text_width,
        intermediate_size=feed_forward,
        num_layers=len({key.split(".")[1] for key in tensors if key.startswith("blocks.")}),
        device="meta",
        ops=comfy.ops.manual_cast,
    )
    for name, module in list(tower.named_modules()):
        if isinstance(module, nn.Linear):
            linear = Linear(tensors[f"{name}.weight"], tensors[f"{name}.bias"], precision)
            parent, _, child = name.rpartition(".")
            setattr(tower.get_submodule(parent), child, linear)
        elif hasattr(module, "weight"):  # the norms and the patch embedding, all small
            weight = HostLayer(tensors[f"{name}.weight"]).value("weight", torch.device("cpu"))
            module.weight = nn.Parameter(weight, requires_grad=False)
    return tower
