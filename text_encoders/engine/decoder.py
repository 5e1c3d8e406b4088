"""A decoder's passes, on as few rows as may be: a prefix that sequences share is computed once."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..buffers import CPU
from ..cache import keys
from ..cache.prefixes import Prefix, PrefixCache, Rows, Shelf
from ..families import Taps
from ..models.decoder import Decoder
from ..models.runner import Runner
from ..models.spans import DeepStack, Span
from ..weights import EncoderWeights
from .engine import Call, Engine
from .request import Request


class DecoderEngine(Engine[Request]):
    """A result is fp32 [rows that are read, taps, width]."""

    title = "Qwen"
    model: Decoder
    weights: EncoderWeights

    def __init__(self, model: Decoder, precision: str, prepared_folder: Path) -> None:
        super().__init__(model, precision, prepared_folder)
        self.prefixes = PrefixCache()

    def run(self, inputs: Sequence[Request], call: Call, runner: Runner) -> list[Tensor]:
        return _Prefill(self, call, runner, is_alone=len(inputs) == 1).run(inputs)

    def rows_of(self, input_: Request, runner: Runner) -> int:
        return input_.length - max(_common_rows(input_, runner), input_.pictures_end)

    def rows_in(self, inputs: Sequence[Request], runner: Runner) -> int:
        return super().rows_in(inputs, runner) + _picture_rows(inputs)

    def row_bytes(self, inputs: Sequence[Request], call: Call, runner: Runner) -> int:
        rows, is_edit = self.rows_in(inputs, runner), self.precision == "fast" and len(inputs) == 1
        kept = (rows if is_edit else _picture_rows(inputs)) * self.prefix_row_bytes(
            call.taps, runner
        )
        kept = min(kept, self.prefixes.pictures.limit_bytes) // max(rows, 1)
        return super().row_bytes(inputs, call, runner) + kept

    def prefix_row_bytes(self, taps: Taps, runner: Runner) -> int:
        size = self.weights.size
        cached = 2 * taps.blocks[-1] * size["key_width"] * runner.dtype.itemsize
        return cached + 4 * len(taps.blocks) * size["width"]


class _Prefill:
    """One pass. A sequence is cut at the same places whether its prefixes were kept or not, so its
    bits never depend on what was encoded before."""

    def __init__(self, engine: DecoderEngine, call: Call, runner: Runner, is_alone: bool) -> None:
        self._engine, self._taps, self._runner, self._is_alone = engine, call.taps, runner, is_alone
        self._context = keys.of_context(call.key, runner.matmul_dtype, runner.rounding_traits)
        self._is_repeatable, self._is_batch = runner.is_repeatable, call.is_batch
        self._shared: dict[Rows, Span] = {}  # the prefixes that this pass has to compute
        self._before: dict[Span, Span | Prefix | None] = {}
        self._to_keep: dict[Span, tuple[Shelf, str, Rows]] = {}

    def run(self, requests: Sequence[Request]) -> list[Tensor]:
        ends = [self._last_span(request) for request in requests]
        spans = [s for s in dict.fromkeys([*self._shared.values(), *ends]) if isinstance(s, Span)]
        computed = self._engine.model(spans, self._taps, self._runner) if spans else []
        self._engine.check(computed)
        hidden = dict(zip(spans, computed, strict=True))

        for span, (shelf, context, rows) in self._to_keep.items():
            prefix = Prefix(_joined(self._parts(span, hidden), span.end, CPU), span.cache.cpu())
            self._engine.prefixes.put(shelf, context, rows, prefix)
        pairs = zip(requests, ends, strict=True)
        return [self._result(each, self._parts(end, hidden)) for each, end in pairs]

    def _parts(self, end: Span | Prefix | None, hidden: dict[Span, Tensor]) -> list[Tensor]:
        """The states of a sequence, from its first row."""
        if isinstance(end, Span):
            return [*self._parts(self._before[end], hidden), hidden[end]]
        return [end.hidden] if end else []

    def _result(self, request: Request, parts: Sequence[Tensor]) -> Tensor:
        picks, device = request.layout.picks, self._runner.device
        if request.stays_on_device and len(parts) == 1 and parts[0].device == device != CPU:
            return _picked(parts[0], picks)
        whole = _joined(parts, request.length, device if request.stays_on_device else CPU)
        # No view of a part of it, which would keep the other rows alive.
        return whole if picks == list(range(len(whole))) else whole[picks]

    def _last_span(self, request: Request) -> Span | Prefix:
        rows, prefixes = request.layout.keyed, self._engine.prefixes
        common = _common_rows(request, self._runner)
        cuts = (rows[:common], prefixes.common), (rows[: request.pictures_end], prefixes.pictures)
        # `fast` reuses an edited text's prefix even where that moves the last bits.
        is_fast_edit = self._is_alone and self._engine.precision == "fast" and not cuts[1][0]
        takes_any = self._is_repeatable or is_fast_edit
        before: Span | Prefix | None = None
        if self._context is not None:
            before = prefixes.longest(self._context, rows) if takes_any else None
            for cut, shelf in reversed(cuts):
                if len(cut) > (before.end if before else 0):
                    before = prefixes.get(shelf, self._context, cut) or before
        for cut, shelf in cuts:
            if len(cut) > (before.end if before else 0):
                if cut not in self._shared:
                    self._shared[cut] = self._span(request, before, len(cut), shelf, is_last=False)
                before = self._shared[cut]
        if before and before.end == request.length:
            return before
        # A batch would flush the recent prefixes with prompts that nobody is editing.
        recent = prefixes.recent if takes_any and self._is_alone else None
        return self._span(request, before, request.length, recent, is_last=True)

    def _span(
        self,
        request: Request,
        before: Span | Prefix | None,
        end: int,
        shelf: Shelf | None,
        is_last: bool,
    ) -> Span:
        model, runner, layout = self._engine.model, self._runner, request.layout
        start, keyed = before.end if before else 0, layout.keyed[:end]
        size = len(keyed) * self._engine.prefix_row_bytes(self._taps, runner)
        is_kept = shelf is not None and self._context is not None and shelf.make_room(size)
        places = torch.tensor(layout.order[start:end])
        if isinstance(request.rows, Tensor):
            embeddings = _picked(request.rows, layout.order[start:end])
        else:
            embeddings = model.embed_tokens(torch.tensor(request.rows)[places], runner.overlay)
        span = Span(
            embeddings,
            request.all_positions[:, places],
            model.new_cache(self._taps.blocks[-1] if is_kept else 1, len(keyed), runner),
            start,
            prefix=before.cache if before else None,
            padding=layout.padding if is_last else (),
            deepstack=within(request.deepstack, places),
            apart=not (self._is_repeatable or (is_last and self._is_batch)),
        )
        self._before[span] = before
        if is_kept and shelf is not None and self._context is not None:
            self._to_keep[span] = shelf, self._context, keyed
        return span


def _joined(parts: Sequence[Tensor], count: int, device: torch.device) -> Tensor:
    """Their first rows in one new tensor, each copied once, wherever it lies."""
    joined, start = torch.empty(count, *parts[0].shape[1:], device=device), 0
    for part in parts:
        own = part[: count - start]
        joined[start : start + len(own)].copy_(own)
        start += len(own)
    return joined


def _picked(rows: Tensor, picks: list[int]) -> Tensor:
    """A view, if they follow one another."""
    run = range(picks[0], picks[0] + len(picks))
    return rows[run.start : run.stop] if picks == list(run) else rows[picks]


def _picture_rows(requests: Sequence[Request]) -> int:
    """Up to the end of the last picture, and once for all requests that share them."""
    return sum(map(len, {each.layout.keyed[: each.pictures_end] for each in requests}))


def _common_rows(request: Request, runner: Runner) -> int:
    return request.common_rows if request.common_rows >= runner.least_prefix else 0


def within(deepstack: DeepStack | None, places: Tensor) -> DeepStack | None:
    """The same for a span that has these rows of the sequence."""
    if deepstack is None or not (inside := torch.isin(deepstack.rows, places)).any():
        return None
    numbers = torch.zeros(int(places.max()) + 1, dtype=torch.int64)
    numbers[places] = torch.arange(len(places))
    features = deepstack.features if inside.all() else [it[inside] for it in deepstack.features]
    return DeepStack(numbers[deepstack.rows[inside]], features)
