"""Records the kernels that some code launches, so that they can run again on other weights.

A product leaves the caches cold, and the Python before the next one then takes so long that it
would limit what more threads can gain. A replay has almost none.
"""

from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import buffers

if TYPE_CHECKING:
    from .engine import Kernel

# Calls of torch that touch no values, by name. `__get__` reads a property, such as the shape.
_HARMLESS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "stride"}
_HARMLESS |= {"empty", "numpy", "untyped_storage"}  # as `buffers` calls them
_HARMLESS |= {"expand", "split", "transpose", "unbind", "view"}
_MAY_COPY = {"__getitem__", "contiguous", "flatten", "float", "reshape", "to"}


class Operands:
    """The tensors that kernels read for one weight, and the settings that choose those kernels.

    Weights with the same `kind` are launched alike, apart from their addresses.
    """

    def __init__(self, tensors: Sequence[Tensor], *settings: object) -> None:
        self.tensors = tensors
        self.addresses = [each.data_ptr() for each in tensors]
        self.kind = repr([settings, *((each.dtype, each.shape, each.stride()) for each in tensors)])


class Recording:
    """Launches in their order, with all the memory that they use but the weights."""

    def __init__(self, addresses: Sequence[int]) -> None:
        self._operand_at = {address: number for number, address in enumerate(addresses)}
        self._numbers = array("q")  # of all jobs
        self._launches: list[tuple[Kernel, int, int]] = []  # with its steps and its job's offset
        self._operands: list[tuple[int, int]] = []  # a place in the numbers, and whose address
        self._memory: list[object] = []

    @classmethod
    def of(cls, work: Callable[[], object], addresses: Sequence[int]) -> "Recording | None":
        """Do the work. None unless kernels did all of it, and were given each of the addresses."""
        recording = cls(addresses)
        token = _current.set(recording)
        try:
            with _Watch() as watch:
                work()
        finally:
            _current.reset(token)
        if watch.saw_work or len({whose for _, whose in recording._operands}) < len(addresses):
            return None
        recording._memory.append(buffers.withdraw())
        return recording

    def replay(self, addresses: Sequence[int]) -> None:
        """Do the same work on operands of the same kinds."""
        numbers = self._numbers[:]
        for place, whose in self._operands:
            numbers[place] = addresses[whose]
        first = numbers.buffer_info()[0]
        for kernel, steps, offset in self._launches:
            kernel.run(steps, first + offset)

    def add(self, kernel: "Kernel", steps: int, job: object, numbers: Sequence[int]) -> None:
        self._launches.append((kernel, steps, len(self._numbers) * self._numbers.itemsize))
        for place, field in enumerate(vars(job).values(), len(self._numbers)):
            if not isinstance(field, Tensor):
                continue
            if (whose := self._operand_at.get(field.data_ptr())) is not None:
                self._operands.append((place, whose))
            elif not buffers.is_recycled(field):  # holding one of those would stop its reuse
                self._memory.append(field)
        self._numbers.extend(numbers)


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def note_launch(kernel: "Kernel", steps: int, job: object, numbers: Sequence[int]) -> None:
    if (recording := _current.get()) is not None:
        recording.add(kernel, steps, job, numbers)


class _Watch(TorchFunctionMode):
    """Notices if torch computes or copies anything, which a replay would leave out."""

    saw_work = False

    def __torch_function__(
        self, function: Any, types: object, arguments: Sequence[Any] = (), options: Any = None
    ) -> object:
        result = function(*arguments, **(options or {}))
        if (name := function.__name__) not in _HARMLESS:
            self.saw_work |= name not in _MAY_COPY or _storage(result) != _storage(arguments[0])
        return result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
