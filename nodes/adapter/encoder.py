"""What the clones of one of our CLIPs share, and what belongs to one call."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ...text_encoders.buffers import CPU
from ...text_encoders.cache.results import ResultCache
from ...text_encoders.encoding import Encoding
from ...text_encoders.engine.engine import Engine, Input
from ...text_encoders.engine.host import Output
from ...text_encoders.engine.status import Status
from ...text_encoders.errors import GlyphEncoderError
from ...text_encoders.families import Taps
from ...text_encoders.files.identity import Stamp
from ...text_encoders.gpu.runner import GpuRunner
from ...text_encoders.models.runner import Runner
from ...text_encoders.options import Options
from ...text_encoders.placement import Failure, Generation
from ...text_encoders.weights import EncoderFile, EncoderWeights, StoredTensor, Weights

AnEngine = TypeVar("AnEngine", bound=Engine[Any])


class NotUnderstood(Exception):
    """ComfyUI has built or asked for something that only its own code is known to get right."""


@dataclass(eq=False)
class LoadedEncoder:
    """Keys are those of the model's state dict."""

    files: Sequence[EncoderFile]
    options: Options  # for Load CLIP (Glyph) and its like, the target is their `type`
    cache: ResultCache | None
    prepared_folder: Path
    reload: Callable[[Options, bool], Any]  # makes the CLIP anew, with or without the cache
    load_builtin: Callable[[], Any]  # makes the one that Load CLIP would give
    loader_device: torch.device = CPU
    has_rules: bool = False  # which only Glyph CLIP Loader has
    stored: dict[str, StoredTensor] = field(default_factory=dict)
    matrices: dict[str, StoredTensor] = field(default_factory=dict)  # by their linear layers' names
    aliases: dict[str, str] = field(default_factory=dict)  # other keys, for more LoRAs to find
    prefixes: dict[EncoderWeights, str] = field(default_factory=dict)  # of the models that we know
    engines: list[Engine[Any]] = field(default_factory=list)
    towers: list[Any] = field(default_factory=list)  # each has an `identity()` and `modules()`
    generator: Any = None  # for Generate Text, if the decoder is one that we know
    projector: Any = None  # for towers that ComfyUI runs, and that their file lacks
    builtin: Any = None  # ComfyUI's own CLIP, once it has generated
    builtin_failure: Failure | None = None  # an error that it has had on the GPU
    job: Any = None  # what is known of the last job that needed the GPU
    notices: list[str] = field(default_factory=list)  # from loading, for every status
    # The clone that ComfyUI has loaded. It frees a model when its patchers are gone.
    loaded_patcher: weakref.ref[Any] | None = None
    patch_keys: dict[tuple[uuid.UUID, Weights | None], str | None] = field(default_factory=dict)
    guessed: dict[str, set[str]] = field(default_factory=dict)  # the queue's nodes, by their jobs

    def add(self, engine: AnEngine) -> AnEngine:
        self.engines.append(engine)
        return engine

    def keep(self, prefix: str, weights: EncoderWeights) -> None:
        """All that the file holds, built or not, since CLIPSave writes it."""
        self.prefixes[weights] = prefix
        known = set(self.stored.values())
        tensors = {**weights.tensors, **weights.unbuilt}
        self.stored |= {prefix + key: each for key, each in tensors.items() if each not in known}

    @property
    def name(self) -> str:
        return " with ".join(each.name for each in self.files)

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        sources: list[EncoderFile | EncoderWeights] = [*self.files, *self.prefixes]
        sources += [self.projector] * bool(self.projector)
        return tuple(dict.fromkeys(stamp for each in sources for stamp in each.stamps))

    @property
    def patcher(self) -> Any:
        if (patcher := self.loaded_patcher() if self.loaded_patcher else None) is None:
            raise GlyphEncoderError("Call load_model on the CLIP before using its model directly.")
        return patcher

    @property
    def gpu_runners(self) -> list[GpuRunner]:
        return [engine.gpu for engine in self.engines if engine.gpu]


class Deferred(BaseException):
    """Leaves a prompt until others have asked too. Other packs' handlers let it pass."""

    def __init__(self, engine: Engine[Any], inputs: Sequence[Input], taps: Taps) -> None:
        self.engine, self.inputs, self.taps = engine, inputs, taps

    @property
    def rows(self) -> int:
        return sum(each.length for each in self.inputs)

    @property
    def row_bytes(self) -> int:
        """Of a row's input and result, as fp32."""
        return 4 * self.engine.weights.size["width"] * (1 + len(self.taps.blocks))

    @property
    def memory(self) -> dict[int, int]:
        """The size of each block that the inputs hold, by its address. Prompts may share some."""
        held = (it.untyped_storage() for each in self.inputs for it in getattr(each, "tensors", ()))
        return {each.data_ptr(): each.nbytes() for each in held}


@dataclass(frozen=True)
class Call:
    """One prompt's way through a CLIP.

    ComfyUI's code lies between our frames and passes no argument of ours along. So this record,
    and nothing else, travels beside the calls.
    """

    encoder: LoadedEncoder
    ready: dict[tuple[object, ...], Output] | None = None  # by engine, taps and input
    is_batch: bool = False
    is_ahead: bool = False  # whether the prompt is a waiting job's
    generation: Generation | None = None  # while text is generated
    statuses: list[Status] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)  # of the combined encoder
    modules: list[str] = field(default_factory=list)  # the prefixes of those that ComfyUI ran
    unset: list[str] = field(default_factory=list)  # the keys that were read, and that no file has
    runner: Runner | None = None  # while ComfyUI's forward runs
    row_runner: Runner | None = None  # the same, for a single row

    @staticmethod
    def on(encoder: LoadedEncoder) -> "Call | None":
        """None if another pack calls the model itself."""
        call = _call.get()
        return call if call is not None and call.encoder is encoder else None

    def is_ready(self, engine: object, inputs: Sequence[Input], taps: Taps) -> bool:
        ready = self.ready or {}
        return bool(ready) and all((engine, taps, each.key) in ready for each in inputs)

    def gathered(self, engine: Any, inputs: Sequence[Input], taps: Taps) -> list[Output]:
        """For a prompt that shares its passes with others."""
        if self.ready is None or not self.is_ready(engine, inputs, taps):
            raise Deferred(engine, inputs, taps)
        outputs = (self.ready[engine, taps, each.key] for each in inputs)
        # ComfyUI may write into them, and then run again. LTX's stay on the GPU, and are only read.
        return [Output(rows.clone() if rows.is_cpu else rows, status) for rows, status in outputs]

    @contextlib.contextmanager
    def entered(self) -> Iterator["Call"]:
        token = _call.set(self)
        try:
            yield self
        finally:
            _call.reset(token)


_call: ContextVar[Call | None] = ContextVar("call", default=None)
