"""Z-Image from a file that has been pushed out of RAM, on the CPU. This one is really timed."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...devtools.eviction import evict
from ...text_encoders.families import QWEN3_4B
from ..files import Files
from ..in_comfyui import Side
from ..measuring import Remote, seconds_of, take_turns
from ..rows import Row

_CASE = "Z-Image, bf16 file, from a cold disk"


class ColdSide(Side):
    def __init__(self, path: Path) -> None:
        super().__init__(path, None, "balanced", "z_image", is_twin=True)
        self._path = path

    def seconds(self, job: str) -> float:
        if job != "warm":
            self._evict()
        return seconds_of(self._read) if job == "read" else super().seconds("62")

    def _read(self) -> None:
        buffer = bytearray(16 << 20)
        with self._path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    def _evict(self) -> None:
        if not evict(self._path):
            raise RuntimeError(f"{self._path} stays in RAM. Choose a --folder that is on a disk.")


def rows(files: Files, runs: int) -> Iterator[Row]:
    if sys.platform != "linux":
        yield Row(_CASE, "not measured: only Linux lets a program evict a file")
        return
    with Remote(partial(ColdSide, files.qwen("bf16", QWEN3_4B))) as side:
        cold, warm, read = take_turns(runs, *map(side.timer, ("cold", "warm", "read")))
    if 1.1 * read >= 1.2 * warm:
        yield Row.within(_CASE, cold, f"warm, {warm:.2f} s; a plain read of the file", read, 1.1)
    else:
        yield Row.within(_CASE, cold, f"a plain read, {read:.2f} s; the warm encode", warm, 1.2)
