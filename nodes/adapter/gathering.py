"""Lets several prompts share a pass, although ComfyUI's code takes one at a time.

A prompt runs until it needs an engine, and from its start again once that engine has answered.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ...text_encoders.engine.engine import pack
from ...text_encoders.engine.host import Output
from .caching import AlreadyCached
from .devices.host import ComfyHost
from .encoder import Call, Deferred, LoadedEncoder

Result = TypeVar("Result")

_GROUP_BYTES = 128_000_000  # of states that a batch holds at once, unless one pass has more
_WAITING_BYTES = 500_000_000  # of what waiting prompts ask: 25 MB for H3 with a picture
_PATIENCE = 2  # how many times its own time a job gives to prompts that cannot share its pass
_LEAST_PATIENCE_SECONDS = 1.0


class Prompt(Generic[Result]):
    def __init__(self, encode: Callable[[Call], Result], call: Callable[..., Call]) -> None:
        self._encode, self._call = encode, call
        self._ready: dict[tuple[object, ...], Output] = {}
        self.deferred: Deferred | None = None
        self.result: Result

    def advance(self) -> bool:
        """Returns whether it now waits for an engine."""
        self.deferred = None
        try:
            self.result = self._encode(self._call(ready=self._ready))
            self._ready = {}
        except Deferred as deferred:
            self.deferred = deferred.with_traceback(None)  # whose frames hold large tensors
        return self.deferred is not None

    @property
    def asked(self) -> Deferred:
        assert self.deferred is not None
        return self.deferred

    def waits_like(self, other: Deferred) -> bool:
        return (self.asked.engine, self.asked.taps) == (other.engine, other.taps)

    def take(self, outputs: dict[str, Output]) -> bool:
        """Returns whether they hold all that it asked for."""
        engine, taps, names = self.asked.engine, self.asked.taps, [i.key for i in self.asked.inputs]
        self._ready |= {(engine, taps, name): outputs[name] for name in names if name in outputs}
        return all(name in outputs for name in names)


def encode_batch(
    encoder: LoadedEncoder, encodes: Sequence[Callable[[Call], Result]]
) -> list[Result]:
    """A group at a time, so that memory holds the states of few prompts."""
    host = ComfyHost(encoder)
    host.is_batch = True
    prompts = [Prompt(each, lambda **it: Call(encoder, is_batch=True, **it)) for each in encodes]

    def size_of(prompt: Prompt[Result]) -> int:
        """In bytes, but a row counts for so few that a group can always fill a pass."""
        asked = prompt.asked
        return asked.rows * min(asked.row_bytes, _GROUP_BYTES // host.batch_rows)

    for group in pack(filter(Prompt.advance, prompts), size_of, _GROUP_BYTES):
        while group:
            first = group[0].asked
            served = [each for each in group if each.waits_like(first)]
            inputs = [it for each in served for it in each.asked.inputs]
            _hand_out(first.engine.encode_with(inputs, (), first.taps, host), served)
            group = [each for each in group if each not in served or each.advance()]
    return [each.result for each in prompts]


def encode_with_waiting(
    encoder: LoadedEncoder,
    encode: Callable[[Call], Result],
    is_miss: Callable[[Result], bool],
    waiting: Iterable["Waiting"],
) -> tuple[Result, int]:
    """After a miss, the waiting prompts are encoded too. Returns how many of them were."""
    started, own = time.perf_counter(), Prompt(encode, lambda **it: Call(encoder, **it))
    if not own.advance() and not is_miss(own.result):
        return own.result, 0
    patience = max(_PATIENCE * (time.perf_counter() - started), _LEAST_PATIENCE_SECONDS)
    others = list(_gathered(encoder, waiting, patience))
    pending = [each for each in others if each.deferred]
    while own.deferred or pending:
        first = own.deferred or pending[0].asked
        served = [each for each in pending if each.waits_like(first)]
        ahead = [it for each in served for it in each.asked.inputs]
        inputs = own.deferred.inputs if own.deferred else ()
        outputs = first.engine.encode_with(inputs, ahead, first.taps, ComfyHost(encoder))
        has_failed = not any(each.key in outputs for each in ahead)
        answered = _hand_out(outputs, [own] * bool(own.deferred) + served)
        del outputs, ahead
        if own in answered:
            own.advance()
        for each in served:
            if each in answered:
                each.advance()
            elif has_failed:  # it may be the cause
                each.deferred = None
        # One that did not fit stays deferred, for a later job to take along.
        pending = [it for it in pending if it.deferred and (it in answered or it not in served)]
    for each in others:
        if each.deferred is None:
            each.waiting.settle()
    return own.result, sum(each.is_encoded for each in others)


class Waiting(NamedTuple):
    """A prompt that a job of the queue is expected to ask for."""

    encode: Callable[[Call], bool]  # into the cache. It returns whether anything was computed
    settle: Callable[[], object]  # says that no later job need try it


class _Other(Prompt[bool]):
    def __init__(self, encoder: LoadedEncoder, waiting: Waiting) -> None:
        super().__init__(waiting.encode, lambda **it: Call(encoder, is_ahead=True, **it))
        self.waiting, self.result = waiting, False

    @property
    def is_encoded(self) -> bool:
        return self.result

    def advance(self) -> bool:
        try:
            return super().advance()
        except (AlreadyCached, Exception):  # an error belongs to its own job. A cancel is neither
            return False


def _gathered(
    encoder: LoadedEncoder, waiting: Iterable[Waiting], seconds: float
) -> Iterator[_Other]:
    """What only ComfyUI's forward computes is encoded here, while its weights are at hand."""
    memory: dict[int, int] = {}
    for each in waiting:
        started, prompt = time.perf_counter(), _Other(encoder, each)
        if prompt.advance():
            memory |= prompt.asked.memory
        elif prompt.is_encoded:
            seconds -= time.perf_counter() - started
        yield prompt
        if sum(memory.values()) >= _WAITING_BYTES or seconds <= 0:
            return


def _hand_out(outputs: dict[str, Output], prompts: Sequence[Prompt[Any]]) -> list[Prompt[Any]]:
    """Returns those that got all that they asked for."""
    return [each for each in prompts if each.take(outputs)]
