"""ComfyUI's own vision towers, with our runners for their matmuls and our caches for the result."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import comfy.ldm.modules.attention
import comfy.ops
import torch
from comfy.text_encoders.qwen3vl import QWEN3VL_VISION_COMMON
from torch import Tensor, nn

from ...text_encoders.cache import keys
from ...text_encoders.engine.engine import Call, Engine
from ...text_encoders.errors import PromptError
from ...text_encoders.families import Taps
from ...text_encoders.gpu.attention import may_fuse
from ...text_encoders.models.layers import Model
from ...text_encoders.models.runner import Runner, most_queries
from ...text_encoders.prompt.limits import MAX_ROWS
from ...text_encoders.prompt.text import count_of
from ...text_encoders.weights import EncoderWeights, open_tower, tower_identity
from .host import ComfyHost
from .shared import NotUnderstood, Shared

_MOST_PIXELS = 12_845_056  # Qwen's image processors scale a picture down to this


@dataclass(frozen=True, eq=False)
class Picture:
    patches: Tensor  # [n, numbers of a patch]
    grid: Tensor  # [1, 3]: how many patches it has in time, height and width

    @cached_property
    def key(self) -> str:
        return keys.digest(keys.of_tensor(self.patches), self.grid.tolist())

    @property
    def length(self) -> int:
        return len(self.patches)

    def answer(self, result: Tensor) -> Tensor:
        return result.clone()


class Tower(Model):
    """Lends a runner's weights to ComfyUI's module, which has none, for one picture."""

    def __init__(self, weights: EncoderWeights, shell: Any) -> None:
        super().__init__(weights)
        self._shell = (shell,)  # it is no child of ours
        self.runner: Runner | None = None

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return ()

    def forward(self, picture: Picture, runner: Runner) -> Tensor:
        """[1 + DeepStack features, tokens, width], on the CPU."""
        [shell], weights, own = self._shell, self.weights, []
        self.runner = runner
        try:
            for key, stored in weights.tensors.items():
                layer, _, name = key.rpartition(".")
                if layer not in weights.matrices:  # the norms and the embeddings, all small
                    module = shell.get_submodule(layer.removeprefix("visual."))
                    own.append((module, name, getattr(module, name)))
                    setattr(module, name, nn.Parameter(runner.values(stored), requires_grad=False))
            output = type(shell).forward(shell, runner.upload(picture.patches), picture.grid)
        finally:
            self.runner = None
            for module, name, parameter in own:
                setattr(module, name, parameter)
        merged, deepstack = (output, []) if isinstance(output, Tensor) else output
        return torch.stack([merged, *deepstack]).cpu()

    def linear(self, name: str, x: Tensor) -> Tensor:
        assert self.runner is not None
        weight, bias = self.weights.matrices[name], self.weights.tensors.get(f"{name}.bias")
        out = self.runner.linear(x.flatten(0, -2), weight, bias)
        return out.to(x.dtype).reshape(*x.shape[:-1], -1)


class TowerEngine(Engine[Picture]):
    title = "the vision tower"
    memory_bytes = 400_000_000  # its output takes up to 80 kB a token
    model: Tower

    def run(self, inputs: Sequence[Picture], call: Call, runner: Runner) -> list[Tensor]:
        results = [self.model(each, runner) for each in inputs]
        self.check(results)
        return results


class StandInTower:
    """Takes over the `forward` of ComfyUI's module. Its weights are opened at the first picture."""

    def __init__(self, shell: Any, text: EncoderWeights, shared: Shared) -> None:
        self._shell, self._text, self._shared = shell, text, shared
        self._engine: TowerEngine | None = None
        self._weak = weakref.proxy(self)  # a cycle would keep the files mapped, and VRAM taken
        shell.forward = functools.partial(StandInTower._forward, self._weak)
        self._take_over(shell)

    def _forward(self, patches: Tensor, grid: Tensor) -> Tensor | tuple[Tensor, list[Tensor]]:
        engine, picture = self._opened(), Picture(patches.float().cpu(), grid.cpu())
        whole = Taps((engine.weights.size["blocks"],))
        [output] = ComfyHost(self._shared).submit(engine, [picture], whole)
        merged, *deepstack = output.rows.to(patches)
        return (merged, deepstack) if deepstack else merged

    def _take_over(self, shell: Any) -> None:
        for name, module in shell.named_modules(prefix="visual"):
            if isinstance(module, nn.Linear):
                module.forward = functools.partial(StandInTower._linear, self._weak, name)  # type: ignore[method-assign]
        for block in shell.blocks:
            block.register_forward_pre_hook(_with_our_attention, with_kwargs=True)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        assert self._engine is not None
        return self._engine.model.linear(name, x)

    def _opened(self) -> TowerEngine:
        old, shared = self._engine, self._shared
        if old and old.weights.identity == tower_identity(self._text):
            return old
        weights = open_tower(self._text)  # or again, if a GGUF projector was replaced
        weights.check_formats(ComfyHost.obstacle)
        shell = self._shell
        if _misfits(shell, weights):
            self._take_over(shell := _resized(shell, weights))
        if _misfits(shell, weights):
            raise NotUnderstood("its vision tower is not built like the one in the file")
        # Only the text model has int8 matrices.
        precision = "balanced" if shared.options.precision == "fast" else shared.options.precision
        engine = TowerEngine(Tower(weights, shell), precision, shared.store, shared.prepared_folder)
        if old:
            shared.engines.remove(old)
            del shared.prefixes[old.weights]
        self._engine = shared.add(shared.prefixes[self._text], engine)
        return engine


def _misfits(shell: Any, weights: EncoderWeights) -> bool:
    """With dynamic VRAM a linear layer may have no weight yet, but it knows its size."""
    shapes = {key: tuple(each.shape) for key, each in shell.named_parameters(prefix="visual")}
    for name, module in shell.named_modules(prefix="visual"):
        if isinstance(module, nn.Linear):
            shapes[f"{name}.weight"] = module.out_features, module.in_features
            shapes[f"{name}.bias"] = (module.out_features,)
    return shapes != {key: each.shape for key, each in weights.tensors.items()}


def _resized(shell: Any, weights: EncoderWeights) -> Any:
    """Another of its class, for a file that is not at the published size."""
    size, common = weights.size, {"device": "meta", "ops": comfy.ops.manual_cast}
    widths = {"hidden_size": size["width"], "intermediate_size": size["feed_forward"]}
    if not weights.architecture.deepstack:
        return type(shell)(
            **widths, output_hidden_size=size["text_width"], num_layers=size["blocks"], **common
        )
    settings = {**QWEN3VL_VISION_COMMON, **widths, "out_hidden_size": size["text_width"]}
    settings |= {
        "depth": size["blocks"],
        "deepstack_visual_indexes": weights.architecture.deepstack,
    }
    return type(shell)(settings, **common)


def with_checked_pictures(sequence: Sequence[Any], token_pixels: int) -> list[Any]:
    """A wrapper's tokens with each picture in colour. Too many are refused unread."""
    checked = list(sequence)
    places = [
        at for at, it in enumerate(checked) if isinstance(it, dict) and it.get("type") == "image"
    ]
    for number, at in enumerate(places, 1):
        checked[at] = checked[at] | {"data": _in_colour(checked[at]["data"], number)}
    pictures = [checked[at]["data"] for at in places]
    pixels = sum(min(each.shape[1] * each.shape[2], _MOST_PIXELS) for each in pictures)
    if (tokens := pixels // token_pixels**2) + len(checked) > MAX_ROWS:
        raise PromptError(
            f"The pictures are too many or too large: {count_of(len(pictures), 'picture')} of "
            f"{tokens:,} Qwen tokens in all, and the limit is {MAX_ROWS:,}. Use fewer or smaller "
            f"pictures. A token is {token_pixels} x {token_pixels} pixels."
        )
    for number, picture in enumerate(pictures, 1):
        if not picture[:2].isfinite().all():
            raise PromptError(
                f"Picture {number} has NaN or infinite pixels. Check the node that made it."
            )
    return checked


def _in_colour(image: Tensor, number: int) -> Tensor:
    """Without alpha, as ComfyUI's edit nodes have it."""
    if image.ndim != 4 or not image.numel() or image.shape[3] > 4:
        raise PromptError(
            f"Picture {number} has the shape {list(image.shape)}, not [batch, height, width, "
            "channels]. Connect an IMAGE; convert a mask with Convert Mask to Image."
        )
    return image[..., :3] if image.shape[3] >= 3 else image[..., :1].expand(-1, -1, -1, 3)


def _with_our_attention(_: object, given: Any, named: dict[str, Any]) -> tuple[Any, Any]:
    ours = {"optimized_attention": _attend}
    return given, named | ours if ours.keys() <= named.keys() else named


def _attend(queries: Tensor, keys: Tensor, *others: Any, **named: Any) -> Any:
    """The tower's own choice may hold every score at once: 2 GB for a million pixels.

    So may torch, on a GPU without a fused kernel. Inputs are [1, heads, patches, size].
    """
    attend = comfy.ldm.modules.attention.attention_pytorch
    if queries.is_cpu or may_fuse(queries.device) or named != {"skip_reshape": True}:
        return attend(queries, keys, *others, **named)
    step = most_queries(keys.shape[1:3].numel())
    parts = (some.contiguous() for some in torch.split(queries, step, dim=2))
    return torch.cat([attend(some, keys, *others, **named) for some in parts], dim=1)
