"""Some rows of a matrix as a matrix of their own, so that a very large one need not move whole."""

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

from ..weights import StoredTensor, nvfp4

# LTX's projection has a matrix of 1.5 GB, and an output head up to 2 GB.
_LARGEST_WHOLE, _SLICE_BYTES = 400_000_000, 200_000_000

_slices: WeakKeyDictionary[StoredTensor, list[StoredTensor]] = WeakKeyDictionary()


def slices_of(weight: StoredTensor) -> list[StoredTensor]:
    """Always the same ones. Most matrices have none."""
    size, rows = weight.data.nbytes, weight.shape[0] if weight.shape else 0
    if size <= _LARGEST_WHOLE or weight.host_state or len(weight.shape) != 2:
        return []
    if weight not in _slices:
        step = max(1, rows * _SLICE_BYTES // size // nvfp4.TILE_ROWS) * nvfp4.TILE_ROWS
        _slices[weight] = [some_rows(weight, start, step) for start in range(0, rows, step)]
    return _slices[weight]


def some_rows(weight: StoredTensor, start: int, count: int) -> StoredTensor:
    """Both are multiples of nvfp4's tile. The rows stay in the order in which they are stored."""
    rows, scale, blocks = slice(start, start + count), weight.scale, weight.block_scales
    if blocks is not None:  # nvfp4's are padded to whole tiles
        tile = nvfp4.TILE_ROWS if weight.is_nvfp4 else 1
        blocks = blocks.view(math.ceil(len(weight.data) / tile) * tile, -1)[rows]
    return replace(
        weight,
        data=weight.data[rows],
        shape=(min(count, weight.shape[0] - start), weight.shape[1]),
        scale=scale[rows] if scale is not None and scale.ndim else scale,
        block_scales=blocks,
        order=None,
    )
