"""Writing text with a decoder: a prefill, then a token at a time. The caller chooses the tokens."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..cache import keys
from ..cache.prefixes import Prefix
from ..cpu.stepping import StepRunner
from ..families import Taps
from ..gpu.runner import GpuRunner
from ..models.runner import Runner
from ..models.spans import Span
from ..prompt.notices import Notice
from ..weights import StoredTensor
from .decoder import DecoderEngine, within
from .engine import Call, Engine
from .host import Host, Output
from .request import Request

# Where a row's bits depend on its neighbours, a prompt is always cut at multiples of this.
PIECE_ROWS = 256
_SPARE_ROWS = 1024  # of the KV cache at first. Few texts come near the length that is allowed


class Stopwatch:
    """Tells how fast a text was generated. It starts before the prompt is read."""

    def __init__(self, prompt_rows: int) -> None:
        self._rows, self._reused = prompt_rows, 0
        self._started = self._prompt_ended = time.perf_counter()

    def end_prompt(self, reused: int) -> None:
        self._prompt_ended, self._reused = time.perf_counter(), reused

    def notice(self, tokens: int) -> str:
        """The first token comes with the prompt."""
        seconds, wait = time.perf_counter() - self._prompt_ended, self._prompt_ended - self._started
        return Notice(
            "generation",
            "Generated: {tokens} tokens, {rate} tokens a second. The prompt took {seconds} s: "
            "{reused} of its {prompt} tokens came from the cache.",
            tokens=tokens,
            rate=f"{(tokens - 1) / seconds if tokens > 1 else tokens / (seconds + wait):.1f}",
            seconds=f"{wait:.1f}",
            reused=self._reused,
            prompt=self._rows,
        )


@dataclass(frozen=True)
class Job:
    prompt_rows: int
    most_tokens: int
    choose: Callable[["Text"], Sequence[int]]  # is called anew if a GPU runs out of memory

    key = "text"

    @property
    def length(self) -> int:
        return self.prompt_rows + min(self.most_tokens, _SPARE_ROWS)


class WritingEngine(Engine[Job]):
    """It borrows the model and the runners of an encoder, and stores no result."""

    title = "the writer"

    def __init__(self, encoder: DecoderEngine, head: StoredTensor) -> None:
        self.encoder, self.head, gpu = encoder, head, encoder.gpu
        super().__init__(encoder.model, encoder.precision, Path())
        self.cpu, self.gpu, self.also_reads = encoder.cpu, gpu, (head,)
        self.taps = Taps((self.weights.size["blocks"],), normed=True)
        self._stepper = StepRunner(self.cpu)

    @property
    def gpu(self) -> GpuRunner | None:
        return self.encoder.gpu

    @gpu.setter
    def gpu(self, runner: GpuRunner | None) -> None:
        self.encoder.gpu = runner

    def write(self, job: Job, host: Host) -> Output:
        """The ids of the tokens, all of them from one placement."""
        return self.encode([job], self.taps, host)[0]

    def run(self, inputs: Sequence[Job], call: Call, runner: Runner) -> list[Tensor]:
        [job] = inputs
        context = keys.of_context(call.key, runner.matmul_dtype, runner.rounding_traits)
        with contextlib.ExitStack() as stack:
            stepper = stack.enter_context(self._stepper.following(runner))
            if isinstance(stepper, StepRunner):
                stack.enter_context(stepper.merging([*self.weights.tensors.values(), self.head]))
            text = Text(self, job.length, context, runner, stepper)
            return [torch.tensor(job.choose(text), dtype=torch.int64)]

    def row_bytes(self, inputs: Sequence[Job], call: Call, runner: Runner) -> int:
        cached = self.encoder.prefix_row_bytes(call.taps, runner)
        return super().row_bytes(inputs, call, runner) + cached


class Text:
    """A sequence that grows. Hidden states are fp32 [1, width], and on the CPU."""

    def __init__(
        self, engine: WritingEngine, room: int, context: str | None, runner: Runner, stepper: Runner
    ) -> None:
        self._engine, self._model, self._context = engine, engine.encoder.model, context
        self._runner, self.stepper = runner, stepper
        self._cache = self._model.new_cache(engine.taps.blocks[-1], room, runner)
        self.length = self.reused = 0

    def prefill(self, prompt: Request) -> Tensor:
        """The state of the last row. What an earlier prompt also began with is not computed."""
        rows, positions, names = prompt.rows, prompt.all_positions, prompt.layout.keyed
        assert isinstance(rows, Tensor)
        prefixes, is_cut = self._engine.encoder.prefixes, not self._runner.is_repeatable
        shelf, start = prefixes.written_from, 0
        if self._context and (kept := prefixes.longest(self._context, names[:-1], shelf)):
            start = kept.end - kept.end % PIECE_ROWS * is_cut
            self._copy_rows(kept.cache, start)
        self.reused = start
        cuts = [*range(start, len(rows), PIECE_ROWS if is_cut else len(rows)), len(rows)]
        spans = [
            Span(
                rows[first:last],
                positions[:, first:last],
                self._cache,
                first,
                deepstack=within(prompt.deepstack, torch.arange(first, last)),
                apart=True,
            )
            for first, last in itertools.pairwise(cuts)
        ]
        state = self._last_state(spans, self._runner)
        self._engine.check([state])
        row_bytes = self._cache[..., 0, :].nbytes
        count = min(len(rows), shelf.limit_bytes // row_bytes)
        count -= count % PIECE_ROWS * is_cut
        if self._context and count > start and shelf.make_room(count * row_bytes):
            cache = self._cache[..., :count, :].to("cpu", copy=True)
            prefixes.put(shelf, self._context, names[:count], Prefix(torch.empty(count, 0), cache))
        return state

    def step(self, row: Tensor, position: Tensor | None) -> Tensor:
        """Append one row, whose `position` [3, 1] is its number unless it is given."""
        if self.length == (full := self._cache).shape[3]:
            self._cache = self._model.new_cache(len(full), self.length * 3 // 2 + 1, self._runner)
            self._copy_rows(full, self.length)
        position = torch.full((3, 1), self.length) if position is None else position
        return self._last_state([Span(row, position, self._cache, self.length)], self.stepper)

    def logits(self, state: Tensor) -> Tensor:
        """fp32 [1, vocabulary], on the runner's device."""
        runner = self.stepper
        logits = runner.linear(runner.upload(state), self._engine.head, None).float()
        self._engine.check([logits])
        return logits

    def _last_state(self, spans: Sequence[Span], runner: Runner) -> Tensor:
        states: list[Tensor] = self._model(spans, self._engine.taps, runner)
        self.length = spans[-1].end
        return states[-1][-1]

    def _copy_rows(self, source: Tensor, count: int) -> None:
        for own, block in zip(self._cache, source, strict=True):  # a GPU needs no second whole one
            own[..., :count, :] = self._runner.upload(block[..., :count, :])
