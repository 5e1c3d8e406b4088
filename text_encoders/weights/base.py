"""What an engine and its runners need to know of any model's weights."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from ..architectures import Size
from ..files.identity import Stamp, unchanged
from .stored import StoredTensor


class Weights:
    name: str
    size: Size
    tensors: Mapping[str, StoredTensor]
    matrices: Mapping[str, StoredTensor]  # the weights of the linear layers, by the layer's name
    stamps: tuple[Stamp, ...]
    identity: str | None = None
    mmap: bool = True

    @property
    def settings(self) -> tuple[object, ...]:
        """All beside the files that decides a result."""
        return ()

    def read_up_to(self, blocks: int) -> list[StoredTensor]:
        """What a pass through so many blocks needs on its device. Tables stay on the CPU."""
        raise NotImplementedError

    def reading(self) -> AbstractContextManager[None]:
        """Hold this while `tensors` are read, so that a program that overwrites the file waits.

        It waits for 45 s at most, so call `check_unchanged` often, and stop when that raises.
        """
        return unchanged(self.stamps)

    def check_unchanged(self) -> None:
        """Raise if a file has changed, or a writer waits for `reading`. It costs one `stat`."""
        for stamp in self.stamps:
            stamp.check_unchanged()
