"""The stand-ins of the published size, written once and kept between runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..devtools import quantised_standins, standins
from ..text_encoders.families import QWEN25_VL, Family


def write_qwen(path: Path, size: standins.QwenSize, storage: str) -> None:
    """With the tower's keys as published, or core would take a Qwen3-VL for a Qwen3."""
    size = replace(size, tower_prefix=size.family.comfy_tower_prefix)
    if storage in quantised_standins.STORAGES:
        quantised_standins.write_quantised(path, standins.qwen_recipes(size), storage)
    else:
        standins.write_qwen(path, size, storage)


@dataclass(frozen=True)
class Files:
    folder: Path
    _used: set[Path] = field(default_factory=set)

    def qwen(self, storage: str, family: Family = QWEN25_VL) -> Path:
        name = f"{family.name}_{storage}.{'gguf' if storage.isupper() else 'safetensors'}"
        size = standins.PUBLISHED_QWEN if family == QWEN25_VL else standins.published(family)
        return self.kept(name, lambda path: write_qwen(path, size, storage))

    def byt5(self) -> Path:
        return self.kept(
            "byt5.safetensors", lambda path: standins.write_byt5(path, standins.PUBLISHED_BYT5)
        )

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        path = self.folder / name
        self._used.add(path)
        if not path.exists():
            print(f"Writing {path}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            write(partial)
            partial.replace(path)
        return path

    def tidy(self) -> None:
        """Delete the stand-ins that were used, but for the two that most groups need."""
        for path in self._used:
            if path.stem not in ("byt5", f"{QWEN25_VL.name}_fp8_scaled"):
                path.unlink(missing_ok=True)
