"""Both encoders behind the cache: the one path that the nodes, the library and the command take."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from .cache.keys import digest
from .cache.prepared import PreparedWeights
from .cache.results import Results, Slot
from .cache.store import DiskStore
from .encoding import Encoding, Request
from .errors import WeightFileError
from .kernels import compiled, hardware
from .kernels.hardware import CPU
from .models.byt5 import ByT5
from .models.layers import Embedding, Linear, Operations, StoredLayer
from .models.qwen import Qwen
from .placement import Placement, choose, step_down, working_bytes
from .prompt import without_byt5
from .qwen_runner import Pass, QwenRunner
from .runtime import Runtime
from .weights import EncoderWeights


@dataclass(frozen=True)
class Settings:
    precision: str
    store: DiskStore | None
    prepared_folder: Path  # where `fast` keeps its int8 weights
    operations: Operations = field(default_factory=Operations)
    storage: torch.dtype | None = None  # narrower type in which to keep Qwen's matrices


@dataclass
class _Call:
    runtime: Runtime
    layer: int | None
    texts: Results[Request]
    glyphs: Results[Sequence[int]]
    notices: list[str] = field(default_factory=list)
    placement: Placement | None = None
    arithmetic: str = ""


class CombinedEncoder:
    def __init__(
        self, qwen: EncoderWeights, byt5: EncoderWeights | None, settings: Settings
    ) -> None:
        self.qwen_weights, self.byt5_weights, self.settings = qwen, byt5, settings
        self.qwen = Qwen(qwen.tensors, settings.precision, settings.operations)
        self.byt5 = ByT5(byt5.tensors, settings.operations) if byt5 else None
        self.runner = QwenRunner(self.qwen, settings.store, settings.precision == "fast")
        self._prepared = PreparedWeights(settings.prepared_folder)

    def layers(self, layer: int | None) -> list[StoredLayer]:
        """The layers worth holding on a GPU: those on the way to `layer`, but no embeddings."""
        blocks = self.qwen.model.layers[: self.qwen.depth_of(layer)[0]]
        modules = [*blocks.modules(), *(self.byt5.modules() if self.byt5 else ())]
        return [m for m in modules if isinstance(m, StoredLayer) and not isinstance(m, Embedding)]

    def encode(
        self, requests: Sequence[Request], layer: int | None, runtime: Runtime
    ) -> list[Encoding]:
        started = time.perf_counter()
        for weights in filter(None, (self.qwen_weights, self.byt5_weights)):
            weights.check_unchanged()
        if self.byt5 is None:
            requests = [Request(without_byt5(r.tokens), r.images) for r in requests]

        store, batch = self.settings.store, len(requests) > 1
        device = _device_key(runtime.device, on_gpu=runtime.gpu is not None)
        call = _Call(runtime, layer, Results(store, device, batch), Results(store, device, batch))
        texts = [self._want_text(request, call) for request in requests]
        glyphs = [self._want_glyphs(request.tokens.byt5_ids, call) for request in requests]
        if call.texts.passes() or call.glyphs.passes():
            with runtime.computing(), torch.no_grad():
                self._place_and_compute(call)

        seconds = time.perf_counter() - started
        return [
            Encoding(
                text=_copy(text),
                glyphs=_copy(glyph) if glyph else None,
                tokens=dataclasses.replace(r.tokens, notices=[*r.tokens.notices, *call.notices]),
                text_cached=text.cached,
                glyphs_cached=glyph is not None and glyph.cached,
                placement=call.placement,
                arithmetic=call.arithmetic,
                seconds=seconds,
            )
            for r, text, glyph in zip(requests, texts, glyphs, strict=True)
        ]

    def _qwen_key(self, call: _Call) -> str | None:
        identity, patches = self.qwen_weights.identity, call.runtime.patches("qwen")
        if identity is None or patches is None:
            return None
        storage, depth = str(self.settings.storage), self.qwen.depth_of(call.layer)
        return digest("qwen", identity, storage, patches, self.settings.precision, depth)

    def _want_text(self, request: Request, call: _Call) -> Slot[Request]:
        tokens = request.tokens
        _check_vocabulary(tokens.qwen_ids, self.qwen.model.embed_tokens, self.qwen_weights)
        name = (tuple(tokens.qwen_ids), tokens.crop, tokens.template_length)
        parts = [self._qwen_key(call), *map(call.runtime.image_key, request.images)]
        key = None if None in parts else digest(parts, name)
        rows = len(tokens.qwen_ids) - tokens.template_length
        rows += sum(image[0, ..., 0].numel() // 28**2 for image in request.images)  # 28 px a token
        return call.texts.want((name, *map(id, request.images)), Slot(request, rows, key))

    def _want_glyphs(self, ids: Sequence[int] | None, call: _Call) -> Slot[Sequence[int]] | None:
        if not ids or self.byt5 is None or self.byt5_weights is None:
            return None
        _check_vocabulary(ids, self.byt5.shared, self.byt5_weights)
        parts = [self.byt5_weights.identity, call.runtime.patches("byt5")]
        key = None if None in parts else digest("byt5", parts, tuple(ids))
        return call.glyphs.want(tuple(ids), Slot(ids, len(ids), key))

    def _place_and_compute(self, call: _Call) -> None:
        runtime, gpu = call.runtime, call.runtime.gpu
        if self.settings.storage is not None:
            for linear in self._qwen_linears().values():
                linear.narrow(self.settings.storage)
        layers = self.layers(call.layer)
        working = working_bytes(max(call.texts.most_rows(), call.glyphs.most_rows()))
        vram = None
        if gpu is not None:
            missing = sum(layer.size for layer in layers if not layer.has_copy_on(gpu))
            vram = runtime.vram(gpu, missing, working)
        call.placement = choose(runtime.device, vram)
        if gpu is None and runtime.device.startswith("gpu"):
            call.notices.append(f"Device {runtime.device} needs a GPU, so the CPU was used.")

        while gpu is not None and call.placement.mode != "cpu":
            try:
                if call.placement.mode == "gpu":
                    runtime.hold(gpu, layers, working)
                return self._compute(call, gpu)
            except Exception as error:
                if not runtime.is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback still holds the failed pass's tensors.
            runtime.release(layers)
            call.placement = step_down(call.placement)
            call.notices.append(f"Fell back to {call.placement.mode}: {call.placement.reason}.")
        return self._compute(call, CPU)

    def _compute(self, call: _Call, device: torch.device) -> None:
        text_passes, glyph_passes = call.texts.passes(), call.glyphs.passes()
        call.arithmetic = self._choose_arithmetic(call, device) if text_passes else "fp32 products"
        qwen_key = self._qwen_key(call)
        machine = hardware.fingerprint(device), device == CPU and compiled.why_not() is None
        context = qwen_key and digest(qwen_key, call.arithmetic, machine)
        device_key = _device_key(call.runtime.device, on_gpu=device != CPU)
        steps = len(text_passes) * self.qwen.depth_of(call.layer)[0]
        steps += len(glyph_passes) * (self.byt5.blocks if self.byt5 else 0)

        with call.runtime.progress(steps) as advance:
            setting = Pass(call.runtime, device, call.layer, context, advance)
            for texts in text_passes:
                results = self.runner.run([slot.input for slot in texts], setting)
                call.texts.fill(texts, _finite(results, self.qwen_weights), device_key)
            for glyphs in glyph_passes:
                assert self.byt5 and self.byt5_weights
                results = self.byt5([slot.input for slot in glyphs], device, lambda: advance(1))
                call.glyphs.fill(glyphs, _finite(results, self.byt5_weights), device_key)

    def _choose_arithmetic(self, call: _Call, device: torch.device) -> str:
        """Get Qwen's products ready, and describe them."""
        precision = self.settings.precision
        if precision == "fast":
            obstacle = "int8 is no gain on a GPU" if device != CPU else hardware.why_no_int8()
            identity = self.qwen_weights.identity
            obstacle = obstacle or self._prepared.attach(
                self._qwen_linears(),
                identity and digest(identity, str(self.settings.storage)),
                call.runtime,
            )
            if obstacle is None:
                return "fast (int8 products)"
            call.notices.append(f"Precision fast ran as balanced: {obstacle}.")
            precision = "balanced"
        wide = hardware.product_dtype(precision, device) == torch.float32
        return f"{precision} ({'fp32' if wide else 'bf16'} products)"

    def _qwen_linears(self) -> dict[str, Linear]:
        return {name: m for name, m in self.qwen.named_modules() if isinstance(m, Linear)}


def _device_key(option: str, on_gpu: bool) -> str:
    """`auto` takes a result from any placement; a GPU option never takes one of the CPU's."""
    return option if on_gpu or option == "auto" else "cpu"


def _copy(slot: Slot[Request] | Slot[Sequence[int]]) -> Tensor:
    """Callers may write into a result, which equal prompts and the prefix stores share."""
    assert slot.result is not None
    return slot.result.clone()


def _check_vocabulary(ids: Sequence[int], table: Embedding, weights: EncoderWeights) -> None:
    known = table.stored.shape[0]
    if not 0 <= min(ids) <= max(ids) < known:
        raise WeightFileError(
            f"The prompt has token ids from {min(ids)} to {max(ids)}, but {weights.name} has only "
            f"0 to {known - 1}. Use the published encoder, with tokens from this pack."
        )


def _finite(results: list[Tensor], weights: EncoderWeights) -> list[Tensor]:
    if not all(result.isfinite().all() for result in results):
        raise WeightFileError(
            f"{weights.name} gave NaN or infinite values. Remove any LoRA from this encoder and "
            "try again; if that does not help, the file is damaged: download it again."
        )
    return results
