"""A table of a file's tensors, the same for every format, made without reading their values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files.identity import Stamp
from ..files.mapping import WeightFile
from .head_order import HeadOrder
from .problems import cut_off, damaged


@dataclass(frozen=True)
class Listing:
    """One tensor of a file, still unread."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    ggml_type: str | None = None
    path: Path | None = None
    span: range = range(0)
    """Where its bytes are in the file at `path`, if they lie there as they are."""
    order: HeadOrder | None = None


@dataclass(frozen=True)
class Contents:
    name: str
    entries: dict[str, Listing]
    stamps: tuple[Stamp, ...] = ()
    # ComfyUI's settings for each quantised layer, when they are in the header and not in tensors.
    layer_markers: dict[str, Any] = field(default_factory=dict)
    is_gguf: bool = False
    is_converted: bool = False  # by llama.cpp, which renames tensors and changes some
    is_renamed: bool = False  # by us, so that ComfyUI would not find the same tensors
    gguf_settings: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def gguf_architecture(self) -> str:
        return str(self.gguf_settings.get("general.architecture") or "")


def entries_of(state: Mapping[Any, Any]) -> dict[str, Listing]:
    """The entries of tensors that already exist."""
    return {
        key: Listing(tuple(value.shape), value.dtype, value.detach)
        for key, value in state.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }


def check_spans(file: WeightFile, entries: Mapping[str, Listing]) -> None:
    """Refuse tensors that overlap or end beyond the file."""
    end = 0
    for start, stop, key in sorted((e.span.start, e.span.stop, key) for key, e in entries.items()):
        if start < min(end, stop):
            raise damaged(file.name, f"its header makes {key} overlap another tensor")
        end = max(end, stop)
    if end > file.size:
        raise cut_off(file.name, file.size, end)
