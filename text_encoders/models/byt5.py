"""Glyph-ByT5: a T5 encoder, for several unpadded sequences."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import compiled
from .layers import Backend, Branch, Model, project
from .replay import Replaying

_FARTHEST = 128  # T5's relative_attention_max_distance
_QUERY_ROWS = 512


class _Piece(NamedTuple):
    """Some queries, and the sequence that they look at."""

    rows: slice
    sequence: slice
    mask: Tensor  # [heads, rows, sequence]


class ByT5(Model):
    def forward(self, sequences: Sequence[Sequence[int]], backend: Backend) -> list[Tensor]:
        """One [length, width] for each sequence of ids, on the CPU."""
        lengths = [len(ids) for ids in sequences]
        biases = [self._bias(length, backend) for length in lengths]
        ids = torch.tensor([id_ for sequence in sequences for id_ in sequence])
        x = backend.bring(self.shared(ids, backend))
        # Short texts keep their masks for all blocks; a long one's would fill memory.
        kept = list(_pieces(biases)) if len(x) <= _QUERY_ROWS else None

        def compute(block: Branch) -> None:
            compiled.add(x, _self_attention(block.layer[0], x, kept or _pieces(biases), backend))
            compiled.add(x, _feed_forward(block.layer[1], x, backend))

        through = Replaying(compute, len(x), backend)
        backend.walk(self.blocks, lambda _, block: through(block))
        return list(self.encoder.final_layer_norm(x, backend).cpu().split(lengths))

    def _bias(self, length: int, backend: Backend) -> Tensor:
        table = self.blocks[0].layer[0].SelfAttention.relative_attention_bias
        buckets = _buckets(torch.arange(1 - length, length), table.stored.shape[0])
        bias: Tensor = table(buckets, backend)
        return backend.bring(bias.t().contiguous())


def _pieces(biases: Sequence[Tensor]) -> Iterator[_Piece]:
    """`biases` are [heads, 2 * length - 1] for each sequence: by key's position minus query's."""
    first = 0
    for bias in biases:
        length = (bias.shape[1] + 1) // 2
        windows = bias.unfold(1, length, 1)  # window w belongs to query length - 1 - w
        for start in range(0, length, _QUERY_ROWS):
            stop = min(start + _QUERY_ROWS, length)
            mask = windows[:, length - stop : length - start].flip(1).contiguous()
            yield _Piece(slice(first + start, first + stop), slice(first, first + length), mask)
        first += length


def _self_attention(half: Branch, x: Tensor, pieces: Iterable[_Piece], backend: Backend) -> Tensor:
    x, layers = half.layer_norm(x, backend), half.SelfAttention
    products = project([layers.q, layers.k, layers.v], x, backend)
    queries, keys, values = (each.contiguous() for each in products)
    for rows, sequence, mask in pieces:
        own, *others = (
            each.view(len(each), len(mask), -1).transpose(0, 1)  # [heads, rows, head size]
            for each in (queries[rows], keys[sequence], values[sequence])
        )
        # T5 does not divide scores by the root of the head size, so undo that beforehand.
        inputs = compiled.scale(own, math.sqrt(own.shape[-1])), *others, mask
        compiled.copy(own, backend.attend(*(each[None] for each in inputs))[0])
    result: Tensor = layers.o(queries, backend)
    return result


def _feed_forward(half: Branch, x: Tensor, backend: Backend) -> Tensor:
    x, layers = half.layer_norm(x, backend), half.DenseReluDense
    gates, values = project([layers.wi_0, layers.wi_1], x, backend)
    result: Tensor = layers.wo(compiled.gate(gates, values, "gelu"), backend)
    return result


def _buckets(offsets: Tensor, count: int) -> Tensor:
    """Half the buckets look each way; of those, half are exact and half widen logarithmically."""
    each_way, exact = count // 2, count // 4
    distance = offsets.abs()
    spread = torch.log(distance.clamp_min(exact).float() / exact) / math.log(_FARTHEST / exact)
    far = (exact + (spread * (each_way - exact)).long()).clamp_max(each_way - 1)
    return torch.where(distance < exact, distance, far) + each_way * (offsets > 0)
