"""ComfyUI's own forward on our weights, which serves any model that it can build.

The outermost module that is called gets a placement and a runner, as one of our own models does.
The mapped weights inside it then multiply, and find their values, through that runner.
"""

import contextlib
import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ....text_encoders.architectures import Size
from ....text_encoders.buffers import CPU
from ....text_encoders.combined import check_vocabulary
from ....text_encoders.cpu.stepping import StepRunner
from ....text_encoders.engine import engine
from ....text_encoders.errors import WeightFileError
from ....text_encoders.families import Taps
from ....text_encoders.files.identity import Stamp, unchanged
from ....text_encoders.models.layers import Model
from ....text_encoders.models.runner import Runner
from ....text_encoders.prompt.limits import check_rows
from ....text_encoders.weights import StoredTensor, Weights
from ..devices.host import ComfyHost
from ..encoder import Call, LoadedEncoder
from ..weights.mapped import MappedWeight, Reader
from .methods import original, replacing, take_over

# With fewer weights in its matrices, as CLIP-L has, a model is quick enough in fp32.
SMALL_MODEL = 200_000_000
_ENTRANCES = ("forward", "generate", "encode_token_weights")
# What only some calls read. It goes to a GPU when one does.
_OCCASIONAL = re.compile(r"(^|\.)(visual|(vision|audio)_\w+|multi_modal_projector|lm_head)\.")


class RunnerReader(Reader):
    """Reads the weights of one CLIP: with its LoRAs, and through the runner of the call."""

    def __init__(self, encoder: LoadedEncoder) -> None:
        super().__init__()
        self._encoder = weakref.ref(encoder)
        self._engines: dict[str, _ModuleEngine] = {}  # by the prefix of their keys

    @property
    def encoder(self) -> LoadedEncoder:
        encoder = self._encoder()
        assert encoder is not None
        return encoder

    @property
    def runner(self) -> Runner | None:
        call = Call.on(self.encoder)
        return call.runner if call else None

    @property
    def device(self) -> torch.device:
        return runner.device if (runner := self.runner) else CPU

    def is_patched(self, weight: MappedWeight) -> bool:
        with self._reading() as runner:
            return weight.stored in runner.overlay.patches

    def values(self, weight: MappedWeight) -> Tensor:
        if (stored := weight.stored) is None:
            return self._nans(weight, weight.shape, self.device)
        with self._reading() as runner:
            is_plain = weight.is_floating_point() and stored.shape
            return runner.patched(stored) if is_plain else runner.upload(stored.data)

    def look_up(self, table: MappedWeight, ids: Tensor) -> Tensor:
        shape = *ids.shape, table.shape[1]
        check_rows(ids.shape[-1] if ids.ndim else 1)
        if table.stored is None:
            return self._nans(table, shape, ids.device)
        if not ids.numel():  # a prompt of nothing but embeddings
            return torch.empty(shape, device=ids.device)
        near = ids.cpu()
        check_vocabulary([int(near.min()), int(near.max())], len(table), self.encoder.name)
        with self._reading() as runner:
            stored = runner.merged.get(table.stored, table.stored)
            return runner.overlay.look_up(stored, near).to(ids.device)

    def linear(self, x: Tensor, weight: MappedWeight, bias: Tensor | None) -> Tensor:
        call, stored = Call.on(self.encoder), weight.stored
        if stored is None:
            return self._nans(weight, (*x.shape[:-1], len(weight)), x.device).to(x.dtype)
        if call is None or call.runner is None or call.row_runner is None:
            multiply = functools.partial(self.linear, weight=weight, bias=bias)
            out: Tensor = self.run(weight.key.removesuffix("weight"), None, multiply, x)
            return out
        rows = x.reshape(-1, x.shape[-1]).to(call.runner.device, torch.float32)
        if not len(rows):
            return x.new_empty(*x.shape[:-1], stored.shape[0])
        runner = call.row_runner if len(rows) == 1 else call.runner
        stored_bias = bias.stored if isinstance(bias, MappedWeight) else None
        out = runner.linear(rows.contiguous(), stored, stored_bias).to(x)
        if bias is not None and stored_bias is None:
            out = out + bias.to(x)
        return out.contiguous().view(*x.shape[:-1], -1)

    def run(
        self,
        prefix: str,
        module: nn.Module | None,
        function: Callable[..., Any],
        /,
        *given: Any,
        **named: Any,
    ) -> Any:
        """Calls a function that reads the weights under `prefix`, wherever those are placed."""
        if self.runner is not None:
            return function(*given, **named)
        encoder = self.encoder
        call = Call.on(encoder) or Call(encoder)
        if encoder.projector and _has_media((given, named)):
            encoder.projector.open()  # now, so that the call gets the LoRAs of its towers
        if prefix not in self._engines:
            self._engines[prefix] = encoder.add(_ModuleEngine(encoder, prefix))
        own = self._engines[prefix]
        work = _Work(call, module, function, (given, named), own.width)
        [(result, status)] = own.encode([work], Taps((1,)), ComfyHost(encoder))
        call.statuses.append(status)
        call.modules.append(prefix)
        return result

    def forget(self, prefix: str) -> None:
        """For a module that is about to get other weights."""
        for start in [each for each in self._engines if each.startswith(prefix)]:
            self.encoder.engines.remove(self._engines.pop(start))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Runner]:
        if (runner := self.runner) is not None:
            yield runner
            return
        runner, encoder = Runner(), self.encoder
        overlay = encoder.patcher.overlay()
        with unchanged(_stamps_of(encoder)), runner.running(overlay, lambda _: None):
            yield runner

    def _nans(self, weight: MappedWeight, shape: Sequence[int], device: torch.device) -> Tensor:
        """A file may lack a weight whose result is dropped. One that counts spoils the output."""
        if (call := Call.on(self.encoder)) is None:
            raise _unset(self.encoder, weight.key)
        call.unset.append(weight.key)
        return torch.full(tuple(shape), math.nan, device=device)


def enter_at(module: nn.Module, prefix: str, reader: RunnerReader) -> None:
    """Gives a runner to the module, and to those inside it that other packs call themselves."""
    entrances = {prefix: module}
    for path, each in module.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(transformer := getattr(each, "transformer", None), nn.Module):
            start = f"{path}.".lstrip(".")
            entrances |= {start: each, f"{start}transformer.": transformer}
            entrances |= {f"{start}transformer.{n}.": it for n, it in transformer.named_children()}
    for start, each in entrances.items():
        if any(isinstance(inner, nn.Linear) for inner in each.modules() if inner is not each):
            for name in (name for name in _ENTRANCES if hasattr(type(each), name)):
                take_over(each, name, functools.partial(_entered, reader, start, name))


def check_logits(transformer: nn.Module, reader: RunnerReader) -> None:
    """ComfyUI would choose a token among NaNs."""

    def logits(module: nn.Module, *given: Any, **named: Any) -> Any:
        result = original(module, "logits")(*given, **named)
        check_finite(result, Call.on(reader.encoder) or Call(reader.encoder))
        return result

    take_over(transformer, "logits", logits)


def check_finite(result: object, call: Call, every: bool = True) -> None:
    """Raises unless every tensor is finite, or else unless at least one is."""
    tensors = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.is_floating_point()]
    tensors = [each for each in tensors if each.numel()]
    if tensors and not (all if every else any)(each.isfinite().all() for each in tensors):
        encoder = call.encoder
        raise _unset(encoder, call.unset[0]) if call.unset else engine.not_finite(encoder.name)


def _stamps_of(encoder: LoadedEncoder) -> tuple[Stamp, ...]:
    """Without a projector's, which watches itself, and which a call with only text never reads."""
    return tuple(stamp for file in encoder.files for stamp in file.stamps)


def _has_media(arguments: object) -> bool:
    """Among tokens, an image is a dictionary that names its type."""
    return any(isinstance(it, str) and it in ("image", "audio") for it in tree_leaves(arguments))


def _unset(encoder: LoadedEncoder, key: str) -> WeightFileError:
    return WeightFileError(
        f"{encoder.name} is incomplete: it has no {key.rpartition('.transformer.')[2]}, which this "
        "model reads. Use the encoder that is published with the model."
    )


def _entered(
    reader: RunnerReader, prefix: str, name: str, module: nn.Module, /, *given: Any, **named: Any
) -> Any:
    return reader.run(prefix, module, original(module, name), *given, **named)


@dataclass(frozen=True, eq=False)
class _ModuleWeights(Weights):
    name: str
    size: Size
    tensors: dict[str, StoredTensor]
    matrices: dict[str, StoredTensor]
    stamps: tuple[Stamp, ...]

    def read_up_to(self, blocks: int) -> list[StoredTensor]:
        return list(self.tensors.values())


@dataclass(frozen=True)
class _Work:
    """One call of a module."""

    call: Call
    module: nn.Module | None
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    width: int

    key = "work"

    @property
    def tensors(self) -> list[Tensor]:
        """A wrapper has none. It gets tokens, and makes its tensors on its `execution_device`."""
        given, named = self.arguments
        return [each for each in (*given, *named.values()) if isinstance(each, Tensor)]

    @functools.cached_property
    def length(self) -> int:
        """An estimate, by which working memory is kept free."""
        counts = (t.numel() // (self.width if t.is_floating_point() else 1) for t in self.tensors)
        tokens = sum(isinstance(each, int) for each in tree_leaves(self.arguments))
        return max([1, tokens, *counts])

    def run(self, runner: Runner, row_runner: Runner) -> Any:
        # Lists and dictionaries are copied too: ComfyUI empties some, and this may run again.
        move = runner.upload if self.tensors else lambda tensor: tensor
        given, named = tree_map_only(Tensor, move, self.arguments)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replace(self.call, runner=runner, row_runner=row_runner).entered())
            for each in self.module.modules() if self.module is not None else ():
                if "execution_device" in vars(each):
                    stack.enter_context(replacing(each, "execution_device", runner.device))
            result = self.function(*given, **named)
        # Some of the results may never be read, such as the pooled output of FLUX's CLIP-L.
        check_finite(result, self.call, every=False)
        for first in self.tensors[:1]:
            result = tree_map_only(
                Tensor, functools.partial(Tensor.to, device=first.device), result
            )
        return result


class _ModuleEngine(engine.Engine[_Work]):
    """It places and runs. Nothing says all that ComfyUI's code depends on, so it stores nothing."""

    title = "ComfyUI's code"

    def __init__(self, encoder: LoadedEncoder, prefix: str) -> None:
        def is_usual(key: str) -> bool:
            return key.startswith(prefix) and not _OCCASIONAL.search(key.removeprefix(prefix))

        stored = {key: each for key, each in encoder.stored.items() if is_usual(key)}
        matrices = {key: each for key, each in encoder.matrices.items() if is_usual(f"{key}.")}
        matrices = matrices or stored  # a table that serves as the output head
        vectors = {key: each for key, each in stored.items() if len(each.shape) == 1}
        shapes = [each.shape for each in matrices.values()]
        [(self.width, _)] = Counter(shape[-1] for shape in shapes).most_common(1)
        widest = max(shape[0] for shape in shapes)
        size = {"width": min(self.width, widest), "feed_forward": widest}
        tensors, stamps = vectors | matrices, _stamps_of(encoder)
        weights = _ModuleWeights(encoder.name, size, tensors, matrices, stamps)
        is_small = sum(map(math.prod, shapes)) < SMALL_MODEL
        # Only our own models have int8 matrices.
        precision = "exact" if is_small or encoder.options.precision == "exact" else "balanced"
        super().__init__(Model(weights), precision, encoder.prepared_folder)
        self._stepper = StepRunner(self.cpu)

    def run(self, inputs: Sequence[_Work], call: engine.Call, runner: Runner) -> list[Any]:
        with self._stepper.following(runner) as row_runner:
            return [each.run(runner, row_runner) for each in inputs]

    def row_bytes(self, inputs: Sequence[_Work], call: engine.Call, runner: Runner) -> int:
        return 4 * 4 * self.width  # a few fp32 copies of the input
