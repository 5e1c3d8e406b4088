"""Qwen's vision tower: ComfyUI's forward, with a cache of its results for each picture."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import comfy.ldm.modules.attention
import torch
from comfy.text_encoders.qwen3vl import QWEN3VL_VISION_COMMON
from torch import Tensor, nn

from ....text_encoders.buffers import CPU
from ....text_encoders.cache import keys
from ....text_encoders.cache.keys import Route
from ....text_encoders.cache.memory import MemoryCache
from ....text_encoders.engine import engine
from ....text_encoders.engine.caching import likely_routes, route_taken
from ....text_encoders.engine.status import Status
from ....text_encoders.errors import WeightFileError
from ....text_encoders.families import Taps
from ....text_encoders.gpu.attention import may_fuse
from ....text_encoders.models.layers import Model
from ....text_encoders.models.runner import Runner, most_queries
from ....text_encoders.weights import EncoderWeights, open_tower, tower_identity
from .. import fingerprint
from ..devices.host import ComfyHost
from ..encoder import Call
from ..weights.binding import Recording, bind, by_name
from ..weights.operations import Operations
from .comfyui import RunnerReader
from .methods import modules_of, original, take_over

_KEPT_BYTES = 400_000_000  # of the tower's output, which takes up to 80 kB a token
_WHOLE = Taps((1,))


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


class TowerEngine(engine.Engine[Picture]):
    """A result is [1 + DeepStack features, tokens, width]."""

    title = "the vision tower"
    may_generate = False
    weights: EncoderWeights

    def __init__(self, weights: EncoderWeights, tower: nn.Module, reader: RunnerReader) -> None:
        encoder = reader.encoder
        # Only the text model has int8 matrices.
        precision = "exact" if encoder.options.precision == "exact" else "balanced"
        super().__init__(Model(weights), precision, encoder.prepared_folder)
        self._tower, self._reader = weakref.ref(tower), reader
        self.memory = MemoryCache[tuple[str, Route], tuple[Tensor, int]](_KEPT_BYTES)

    def read(self, picture: Picture, host: ComfyHost) -> Tensor:
        """It waits for no other prompt: those that share a pass have the same pictures.

        A copy would take 84 MB for H3, so callers get what is kept. It is made outside inference
        mode, where torch counts the writes into a tensor, and is dropped after one.
        """
        self.weights.check_unchanged()
        key, cache = self._key(picture, host), self._reader.encoder.cache
        if key and (found := self._kept(key, host)) is not None:
            host.record(Status(hits=(self.title,)))
            return found
        [(found, status)] = self.encode([picture], _WHOLE, host)
        host.record(status)
        if key:
            route = route_taken(host, [status])
            self.memory.put((key, route), (found, found._version), found.nbytes)
            if cache:
                cache.put(key, route, [[found, {}]], copy=False)
        return found

    def _kept(self, key: str, host: ComfyHost) -> Tensor | None:
        routes, cache = [*likely_routes(host, [self])], self._reader.encoder.cache
        for kept, version in filter(None, (self.memory.get((key, each)) for each in routes)):
            if kept._version == version:
                return kept
        with torch.inference_mode(False):
            stored = cache.get(key, routes) if cache else None
        if stored is None:
            return None
        found: Tensor = stored[0][0][0]
        self.memory.put((key, stored[1]), (found, found._version), found.nbytes)
        return found

    def run(self, inputs: Sequence[Picture], call: engine.Call, runner: Runner) -> list[Tensor]:
        [picture], encoder = inputs, self._reader.encoder
        with replace(Call.on(encoder) or Call(encoder), runner=runner, row_runner=runner).entered():
            output = original(self._tower(), "forward")(
                runner.upload(picture.patches), picture.grid
            )
        merged, deepstack = (output, []) if isinstance(output, Tensor) else output
        self.check([result := torch.stack([merged, *deepstack])])
        with torch.inference_mode(False):
            return [result.to(CPU, copy=True)]

    def _key(self, picture: Picture, host: ComfyHost) -> str | None:
        model = keys.of_model(self.weights, host.overlay(self.weights).key, self.precision, _WHOLE)
        if model is None or (tower := self._tower()) is None:
            return None
        try:
            return keys.digest(model, picture.key, fingerprint.of_modules(modules_of(tower)))
        except fingerprint.ForeignCode:
            return None


class TowerForward:
    """The tower's weights are opened at the first picture, since a GGUF has them in a projector."""

    def __init__(self, reader: RunnerReader, prefix: str, text: EncoderWeights) -> None:
        self._reader, self._prefix, self._text = reader, prefix, text
        self._engine: TowerEngine | None = None

    def install(self, tower: nn.Module) -> None:
        take_over(tower, "forward", self._forward)
        self._tower = weakref.ref(tower)
        self._reader.encoder.towers.append(self)

    def identity(self) -> str | None:
        """It opens the tower, whose modules may then change."""
        return self._opened(self._module).weights.identity

    def modules(self) -> list[nn.Module]:
        return modules_of(self._module)

    @property
    def _module(self) -> nn.Module:
        tower = self._tower()
        assert tower is not None
        return tower

    def _forward(self, tower: nn.Module, patches: Tensor, grid: Tensor) -> Any:
        opened = self._opened(tower)
        if self._reader.runner is not None:
            return original(tower, "forward")(patches, grid)
        picture = Picture(patches.float().cpu(), grid.cpu())
        merged, *deepstack = opened.read(picture, ComfyHost(self._reader.encoder)).to(patches)
        return (merged, deepstack) if deepstack else merged

    def _opened(self, tower: Any) -> TowerEngine:
        old, encoder = self._engine, self._reader.encoder
        if old and old.weights.identity == tower_identity(self._text):
            return old
        weights = open_tower(self._text)  # or again, if a GGUF projector was replaced
        weights.check_formats(ComfyHost.obstacle)
        if _misfits(tower, weights):
            with Recording().running():
                vars(tower).update(vars(_resized(tower, weights)))
            bound_attention(tower)
        if _misfits(tower, weights):
            raise WeightFileError(
                f"The vision tower in {weights.name} is not built like this ComfyUI's. Use the "
                "file that ComfyUI's workflow names."
            )
        if old:
            encoder.engines.remove(old)
            encoder.prefixes = {w: it for w, it in encoder.prefixes.items() if w is not old.weights}
        source_of = by_name(self._prefix, weights.tensors)
        bind(tower, f"{self._prefix}visual.", source_of, encoder, self._reader)
        encoder.keep(self._prefix, weights)
        self._engine = encoder.add(TowerEngine(weights, tower, self._reader))
        return self._engine


def bound_attention(tower: Any) -> None:
    for block in tower.blocks:
        block.register_forward_pre_hook(_with_our_attention, with_kwargs=True)


def _misfits(tower: Any, weights: EncoderWeights) -> bool:
    shapes = {key: tuple(each.shape) for key, each in tower.named_parameters(prefix="visual")}
    return shapes != {key: each.shape for key, each in weights.tensors.items()}


def _resized(tower: Any, weights: EncoderWeights) -> Any:
    """Another of its class, for a file that is not at the published size."""
    size, common = weights.size, {"device": "cpu", "ops": Operations}
    common["dtype"] = next(tower.parameters()).dtype
    widths = {"hidden_size": size["width"], "intermediate_size": size["feed_forward"]}
    if not weights.architecture.deepstack:
        return type(tower)(
            **widths, output_hidden_size=size["text_width"], num_layers=size["blocks"], **common
        )
    settings = {**QWEN3VL_VISION_COMMON, **widths, "out_hidden_size": size["text_width"]}
    settings |= {
        "depth": size["blocks"],
        "deepstack_visual_indexes": weights.architecture.deepstack,
    }
    return type(tower)(settings, **common)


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
