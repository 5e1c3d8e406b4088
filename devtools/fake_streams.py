"""CUDA's streams and events for the simulated card, as unhelpful as their rules allow.

An asynchronous copy happens only when something waits for it, and reads its source only then.
Kernels do run at once, so each stream also knows which of them it has waited for.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Clock = Counter["Stream"]  # how many kernels of each stream are sure to have finished


class Race(AssertionError):
    """A copy overwrites memory that a kernel on another stream may still be using."""


class Stream:
    as_context: Any  # ComfyUI sets this
    cuda_stream = 0  # the handle that compiled kernels take

    def __init__(self, device: torch.device, known_to_cpu: Clock) -> None:
        self.device, self.known_to_cpu = device, known_to_cpu
        self.clock: Clock = Counter()
        self.pending: deque[Callable[[], object]] = deque()
        self._done = 0

    def put_off(self, work: Callable[[], object]) -> None:
        self.pending.append(work)

    def catch_up(self, until: int | None = None) -> None:
        while self.pending and (until is None or self._done < until):
            self._done += 1
            self.pending.popleft()()

    def launch(self) -> "Event":
        """Count a kernel, which follows all that this stream was given before."""
        self.catch_up()
        self.clock[self] += 1
        return self.record_event()

    def follows(self, event: "Event") -> bool:
        stream = event.stream
        return max(self.clock[stream], self.known_to_cpu[stream]) >= event.clock[stream]

    def record_event(self) -> "Event":
        return Event(self, self._done + len(self.pending), self.clock.copy())

    def wait_event(self, event: "Event") -> None:
        self.put_off(lambda: event.stream.catch_up(event.place))
        self.clock |= event.clock

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()


@dataclass(frozen=True)
class Event:
    stream: Stream
    place: int
    clock: Clock

    def synchronize(self) -> None:
        self.stream.catch_up(self.place)
        self.stream.known_to_cpu |= self.clock
