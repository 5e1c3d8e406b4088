"""Runs a model on a GPU. Weights that do not stay there arrive a block at a time."""

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..models.decoder import Decoder
from ..models.layers import Embedding, Layer, Model
from ..models.runner import MOST_SCORES, Advance, Mask, Overlay, Runner, most_queries
from ..placement import Placement, Vram, Working
from ..weights import StoredTensor
from . import matmul
from .attention import attend_fused, has_kernel, may_fuse
from .card import ATTENTION, BIASED_ATTENTION, COPY, HEAD_NORM, card_of
from .resident import ResidentWeights, over, parts_to_send, size_of
from .slices import slices_of
from .upload import OnRead, PinnedUploader, Uploader

# AMD's chips with bf16 matmuls: CDNA, and RDNA from its third generation. The others emulate them.
_AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_OUT_OF_MEMORY = ("out of memory", "_STATUS_ALLOC_FAILED")  # as MPS, CUDA and cuBLAS say it
_SLACK = 100_000_000  # cuBLAS's workspace, and the allocator's rounding
_SCORE_BYTES = 12  # torch's plain attention holds the scores, their softmax and a mask, as fp32
# How many fp32 vectors a row has at once inside a block, for each of the model's sizes.
_VECTORS = {"feed_forward": 4, "width": 10, "query_width": 4}

_runners: weakref.WeakSet["GpuRunner"] = weakref.WeakSet()


class GpuRunner(Runner):
    chunk_rows = 2048
    least_prefix = 256  # fewer rows take a GPU less time to compute than to be sent

    def __init__(self, model: Model[Any], precision: str, gpu: torch.device) -> None:
        super().__init__()
        self._weights = model.weights
        # ComfyUI says "mps", and its tensors say "mps:0".
        self.device = gpu if gpu.index is not None else torch.empty(0, device=gpu).device
        # Older cards get fp32 rather than fp16, whose range Qwen's activations come close to.
        self.dtype = torch.bfloat16 if precision != "exact" and self.has_bf16() else torch.float32
        self.card = card_of(self.device)
        self.is_plain = False  # whether it leaves every step to plain torch
        self.samples: dict[str, StoredTensor] = {}  # a matrix for each kind of matmul
        self.resident = ResidentWeights(self.device)
        self.wanted: Sequence[StoredTensor] = ()  # what the next pass multiplies by
        self._asked: Hashable = None
        self._expected: set[StoredTensor] = set()
        self._reserve = math.inf  # the VRAM that weights must leave to the running pass
        self._wanted_bytes = self._fixed_bytes = self._loan_bytes = 0
        self._rows_at_once = self.chunk_rows if isinstance(model, Decoder) else math.inf
        self._of_blocks = {block: _weights_of(block) for block in model.blocks}
        self._in_blocks = {each for some in self._of_blocks.values() for each in some}
        self._uploader = Uploader()
        self._lent: dict[StoredTensor, StoredTensor] | None = None  # for the block that is running
        self._patch_copies: Any = {}
        self._inputs: dict[Hashable, Tensor] | None = None  # the forms of one shared input
        self._scratch = matmul.Scratch()
        self._fuses: dict[int, bool] = {}  # whether attention has a fused kernel, by head size
        self._plans = weakref.WeakKeyDictionary[StoredTensor, matmul.Plan]()
        _runners.add(self)

    def has_bf16(self) -> bool:
        card = torch.cuda.get_device_properties(self.device)
        if torch.version.hip:  # ROCm's capability numbers are 9 or more for every card
            return bool(card.gcnArchName.startswith(_AMD_WITH_BF16))
        return bool(card.major >= 8)  # Ampere

    @staticmethod
    def is_out_of_memory(error: Exception) -> bool:
        is_named = any(words in str(error) for words in _OUT_OF_MEMORY)
        return is_named or isinstance(error, torch.cuda.OutOfMemoryError)

    def spare_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def new_uploader(self) -> Uploader:
        return PinnedUploader()

    def uses(self, kind: str) -> bool:
        """Whether this kind of step takes its quick form."""
        return not (self.is_plain or kind in self.card.plain)

    def give_up(self, kind: str, cause: str) -> None:
        self.card.plain[kind] = cause
        if kind == COPY:
            self._uploader = Uploader()
            self.resident.release()

    @property
    def rounding_traits(self) -> str:
        return " ".join([self.card.name, *sorted(self.card.plain), *["plain"] * self.is_plain])

    @property
    def kernels(self) -> str:
        return f"torch's, on weights that arrive by {self._uploader.description}"

    def want(self, depth: int, more: Sequence[StoredTensor] = ()) -> None:
        """The next pass runs so many blocks, and multiplies by `more`. Tables stay on the CPU."""
        if self._asked == (depth, *more):
            return
        weights, self._asked = self._weights, (depth, *more)
        self.wanted = self._in_slices([*weights.read_up_to(depth), *more])
        self._expected = set(self.wanted)
        matrices = {*weights.matrices.values(), *more}
        everything = (each for each in (*more, *weights.matrices.values()) if not each.host_state)
        self.samples = {matmul.kind_of(each): each for each in everything}
        self._wanted_bytes = size_of(self.wanted)
        sent = self._in_slices(matrices)
        self._fixed_bytes = max(matmul.dequantizing_bytes(each, self.dtype) for each in sent)
        if not self._of_blocks:  # all else may be there at once, as fp32
            others = set(weights.tensors.values()) - matrices
            self._fixed_bytes += sum(4 * math.prod(each.shape) for each in others)
        loans = [*self._of_blocks.values(), *([each] for each in sent)]
        self._loan_bytes = 2 * max(map(size_of, loans))

    def working_bytes(self, rows: int, row_bytes: int) -> Working:
        """An estimate for a pass of so many rows, which each keep `row_bytes` throughout."""
        size, resident = self._weights.size, _SLACK + self._fixed_bytes + rows * row_bytes
        in_block = 4 * sum(count * size.get(name, 0) for name, count in _VECTORS.items())
        resident += int(min(rows, self._rows_at_once)) * in_block
        if not (may_fuse(self.device) and self.uses(ATTENTION)):
            resident += _SCORE_BYTES * MOST_SCORES
        return Working(resident, resident + self._loan_bytes)

    def missing_bytes(self) -> int:
        return self.resident.missing_bytes(self.wanted)

    def from_disk(self) -> list[Tensor]:
        """What the next pass will read from the files, in that order."""
        absent = (each for each in self.wanted if each not in self.resident.copies)
        return [part for each in absent for part in each.parts]

    def vram(self, working: Working) -> Vram:
        missing = self.missing_bytes()
        held = self._wanted_bytes - missing
        return Vram(self.spare_bytes(), missing + working.resident, working.streaming, held)

    @contextlib.contextmanager
    def placed(self, placement: Placement, working: Working, on_read: OnRead) -> Iterator[None]:
        """Surrounds `running`, with as many of the weights on the GPU as the placement keeps."""
        self.is_plain = placement.is_plain
        is_cuda = self.device.type == "cuda"  # ComfyUI waits for its copies on the current device
        with torch.cuda.device(self.device) if is_cuda else contextlib.nullcontext():
            self._uploader = self.new_uploader() if self.uses(COPY) else Uploader()
            self._uploader.on_read = on_read
            self._patch_copies = self.resident.patch_copies if placement.mode == "gpu" else {}
            self._reserve = working.streaming if placement.keeps else math.inf
            try:
                self.hold(placement, working)
                yield
            finally:
                self._uploader, self._patch_copies = Uploader(), {}
                if is_cuda:  # after an error a copy may still be reading the mapped file
                    torch.cuda.synchronize(self.device)

    def hold(self, placement: Placement, working: Working) -> None:
        room = placement.keeps - (self._wanted_bytes - self.missing_bytes())
        room += self.resident.release(-room)
        if placement.keeps:
            self.resident.hold(self.wanted, room, self._uploader)
        else:  # Windows does not run out of VRAM: it goes on in system memory, and crawls
            self.evict_others(max(placement.borrows, working.streaming - self.spare_bytes()))

    def evict_others(self, amount: float = math.inf) -> int:
        """Take back what our other models keep on this GPU, which is only ever spare VRAM."""
        freed = 0
        for other in _runners:
            if other is not self and other.device == self.device:
                freed += other.resident.release(amount - freed)
        return freed

    def release(self) -> None:
        """Give back all VRAM."""
        self.resident.release()
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def running(self, overlay: Overlay, advance: Advance) -> Iterator[None]:
        try:
            with super().running(overlay, advance):
                yield
        finally:
            self._scratch.clear()
            self._fuses.clear()  # other packs switch torch's kernels on and off

    @contextlib.contextmanager
    def block(self, block: nn.Module) -> Iterator[None]:
        with super().block(block), self.borrowing(self._of_blocks[block]):
            yield

    def upload(self, tensor: Tensor) -> Tensor:
        is_there = tensor.device.type != "cpu"
        return tensor.to(self.device) if is_there else self._uploader.send(tensor, self.device)

    def fetch_patch(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        copy: Tensor | None = self._patch_copies.get(tensor)
        if copy is None:
            copy = self._patch_copies[tensor] = self.upload(tensor)
        return copy

    def fetch(self, weight: StoredTensor) -> StoredTensor:
        near = self.resident.copies.get(weight) or (self._lent or {}).get(weight)
        return near or over(weight, map(self.upload, parts_to_send(weight)))

    def project(self, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        with self._sharing_inputs():
            return super().project(x, *layers)

    def linear(self, x: Tensor, weight: StoredTensor, bias: StoredTensor | None) -> Tensor:
        if self._lent is None:  # the host's modules multiply outside any block
            copies, sent = self.resident.copies, self._in_slices([weight])
            if absent := [it for it in sent if it not in self._expected and it not in copies]:
                # It may be an output head, which every token reads.
                self.resident.hold(absent, self.spare_bytes() - self._reserve, self._uploader)
        return super().linear(x, weight, bias)

    def matmul(self, x: Tensor, weight: StoredTensor) -> Tensor:
        if self._lent is not None:
            return self._multiply(x, weight)
        parts = []
        with self._sharing_inputs():
            for each in self._in_slices([weight]):
                with self.borrowing([each]):
                    parts.append(self._multiply(x, each))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def _multiply(self, x: Tensor, weight: StoredTensor) -> Tensor:
        if (plan := self._plans.get(weight)) is None:
            plan = self._plans[weight] = matmul.Plan.of(weight, self.dtype)
        weight = self.fetch(weight)
        if not self.uses(plan.kind):
            return super().matmul(x.float(), weight).to(self.dtype)
        forms = self._inputs if self._inputs is not None and weight.smoothing is None else {}
        if (form := (id(x), weight.rotation)) not in forms:
            forms[form] = matmul.prepare_input(x, weight, self.dtype, self._scratch)
        if plan.unpacking and not self.uses(plan.unpacking):
            plan = plan._replace(unpacking=None)
        return matmul.matmul(forms[form], weight, self._scratch, plan)

    def rms_norm(self, x: Tensor, weight: StoredTensor, epsilon: float) -> Tensor:
        is_altered = weight.adds_one or weight.order or weight in self.overlay.patches
        if is_altered or weight.scale is not None:
            return super().rms_norm(x.float(), weight, epsilon)
        dtype = x.dtype
        if dtype == weight.data.dtype == torch.bfloat16 and self.uses(HEAD_NORM):
            # A head's norm. The kernel computes in fp32, but is fused only for equal types.
            if (near := self._patch_copies.get(weight.data)) is None:
                near = self._patch_copies[weight.data] = self.fetch(weight).data.to(dtype)
            return torch.rms_norm(x, weight.shape, near, epsilon)
        x = x if dtype == torch.float32 else x.float()
        return torch.rms_norm(x, weight.shape, self.fetch(weight).data, epsilon)

    def rope(self, heads: Tensor, rotations: Tensor, out: Tensor | None = None) -> Tensor:
        out = self._scratch.take("queries", heads, self.dtype) if out is None else out
        return super().rope(heads, rotations, out)

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, out: Tensor
    ) -> None:
        if self.uses(ATTENTION) and self._can_fuse(queries):
            attend_fused(queries, keys, values, mask, out)
        else:
            super().attention(queries, keys.contiguous(), values.contiguous(), mask, out)

    def biased_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor
    ) -> Tensor:
        is_quick = self.uses(BIASED_ATTENTION)
        with contextlib.nullcontext() if is_quick else sdpa_kernel(SDPBackend.MATH):
            return super().biased_attention(queries, keys, values, bias)

    def queries_at_once(self, scores_of_each: int) -> int:
        return most_queries(scores_of_each)

    def _can_fuse(self, queries: Tensor) -> bool:
        if (size := queries.shape[2]) not in self._fuses:
            self._fuses[size] = has_kernel(queries)
        return self._fuses[size]

    def _in_slices(self, weights: Iterable[StoredTensor]) -> list[StoredTensor]:
        """A block is sent whole in any case."""
        return [
            part
            for each in weights
            for part in (each not in self._in_blocks and slices_of(each)) or [each]
        ]

    @contextlib.contextmanager
    def _sharing_inputs(self) -> Iterator[None]:
        self._inputs = {}
        try:
            yield
        finally:
            self._inputs = None

    @contextlib.contextmanager
    def borrowing(self, weights: Iterable[StoredTensor]) -> Iterator[None]:
        absent = [each for each in weights if each not in self.resident.copies]
        parts = [part for each in absent for part in parts_to_send(each)]
        with self._uploader.lend(parts, self.device) as loan:
            copies = iter(loan)
            self._lent = {each: over(each, copies) for each in absent}
            try:
                yield
            finally:
                self._lent = None
                if self._patch_copies is not self.resident.patch_copies:
                    self._patch_copies.clear()


def _weights_of(block: nn.Module) -> list[StoredTensor]:
    """Without tables, which are read by the row on the CPU."""
    layers = (each for each in block.modules() if isinstance(each, Layer))
    found = (each for each in layers if not isinstance(each, Embedding))
    return [each for layer in found for each in (layer.stored, layer.stored_bias) if each]
