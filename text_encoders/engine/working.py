"""An estimate of the VRAM that passes take beside the weights that stay on the GPU."""

from collections.abc import Callable

import torch

from ..backends.gpu import block_weights, expanding_bytes
from ..models.qwen import PIECE_ROWS
from .placement import Working
from .work import Share, Work

_SLACK = 100_000_000  # cuBLAS's workspace, attention's scores, and a beginning's keys and values
_VECTORS_A_ROW = 4  # of the model's width: the stream, the output, and a block's keys and values
_VECTORS_A_PIECE_ROW = 5  # of the feed-forward layer's width, which is several times as great


def working_bytes(work: Work, dtype_of: Callable[[str], torch.dtype]) -> Working:
    """Enough for the largest pass. `dtype_of` gives the type of a precision's products."""
    resident = buffers = 0
    for share, jobs in work.passes():
        block, expanding = _largest(share, dtype_of(share.precision))
        rows, size = sum(job.rows + job.layout.template_length for job in jobs), share.weights.size
        numbers = rows * size["width"] * _VECTORS_A_ROW
        numbers += min(rows, PIECE_ROWS) * size["feed_forward"] * _VECTORS_A_PIECE_ROW
        resident = max(resident, _SLACK + expanding + numbers * torch.float32.itemsize)
        buffers = max(buffers, 2 * block)
    return Working(resident, resident + buffers)


def _largest(share: Share, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of the largest block, and of expanding a matrix."""
    residence = share.weights.residence

    def measure() -> tuple[int, int]:
        blocks = [sum(map(residence.size, block_weights(each))) for each in share.model.blocks]
        matrices = share.weights.matrices.values()
        return max(blocks), max(expanding_bytes(each, dtype) for each in matrices)

    return residence.derived((_largest, dtype), measure)
