"""The steps from which each of llama.cpp's conversions is undone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .contents import Listing
from .quantisation import Weight

BLOCK_NUMBER = re.compile(r"(?<=blk\.)[0-9]+")


def rename(name: str, names: Mapping[str, str]) -> str:
    """Translate by a table of tensors or of layers, in which `{}` stands for the block's number."""
    layer, dot, suffix = name.rpartition(".")
    number = BLOCK_NUMBER.search(name)
    for start, end in ((name, ""), (layer, dot + suffix)):
        if pattern := names.get(start) or names.get(BLOCK_NUMBER.sub("{}", start)):
            return pattern.format(number[0] if number else "") + end
    return name


def in_blocks(gguf_stem: str, stem: str, names: Mapping[str, str]) -> dict[str, str]:
    """A table for `rename`, from the names inside a block."""
    return {f"{gguf_stem}.{{}}.{theirs}": f"{stem}.{{}}.{ours}" for theirs, ours in names.items()}


def values_of(entry: Listing) -> Tensor:
    return Weight(entry).load().dequantize()


def changed(entry: Listing, change: Callable[[Tensor], Tensor]) -> Listing:
    """A copy in memory, as fp32. `change` is tried now, and raises if the shape does not suit."""
    shape = tuple(change(torch.empty(entry.shape, device="meta")).shape)
    return replace(
        entry,
        shape=shape,
        dtype=torch.float32,
        ggml_type=None,
        load=lambda: change(values_of(entry)).contiguous(),
    )


def split_rows(entry: Listing, count: int) -> tuple[Listing, Listing]:
    """The first rows of a matrix, and the others. Both stay mapped."""
    rows, columns = entry.shape

    def part(start: int, stop: int) -> Listing:
        size = len(entry.span) // rows
        return replace(
            entry,
            shape=(stop - start, columns),
            load=lambda: entry.load()[start:stop],
            span=entry.span[start * size : stop * size],
        )

    if not 0 < count < rows:
        raise ValueError(f"A matrix of {rows} rows has no row {count}.")
    return part(0, count), part(count, rows)
