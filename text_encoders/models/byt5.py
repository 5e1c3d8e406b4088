"""Glyph-ByT5: a T5 encoder, for several unpadded sequences."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels import compiled
from .layers import Backend, Branch, Model, project

_FARTHEST = 128  # T5's relative_attention_max_distance
_QUERY_ROWS = 512

# A sequence's length, and the bias [heads, 2 * length - 1] of each key position minus query's.
_Bias = tuple[int, Tensor]


class ByT5(Model):
    def forward(self, sequences: Sequence[Sequence[int]], backend: Backend) -> list[Tensor]:
        """One [length, width] for each sequence of ids, on the CPU."""
        lengths = [len(ids) for ids in sequences]
        biases = [(length, self._bias(length, backend)) for length in lengths]
        ids = torch.tensor([id_ for sequence in sequences for id_ in sequence])
        x = backend.bring(self.shared(ids, backend))

        def run(_: int, block: Branch) -> None:
            x.add_(_self_attention(block.layer[0], x, biases, backend))
            x.add_(_feed_forward(block.layer[1], x, backend))

        backend.walk(self.blocks, run)
        return list(self.encoder.final_layer_norm(x, backend).cpu().split(lengths))

    def _bias(self, length: int, backend: Backend) -> Tensor:
        table = self.blocks[0].layer[0].SelfAttention.relative_attention_bias
        buckets = _buckets(torch.arange(1 - length, length), table.stored.shape[0])
        bias: Tensor = table(buckets, backend)
        return backend.bring(bias.t().contiguous())


def _self_attention(half: Branch, x: Tensor, biases: Sequence[_Bias], backend: Backend) -> Tensor:
    x, layers = half.layer_norm(x, backend), half.SelfAttention
    lengths, heads = [length for length, _ in biases], len(biases[0][1])
    projected = [
        product.contiguous().view(len(x), heads, -1).transpose(0, 1)[None]
        for product in project([layers.q, layers.k, layers.v], x, backend)
    ]  # each [1, heads, rows, head size]
    # T5 does not divide scores by the root of the head size, so undo that beforehand.
    projected[0] = projected[0] * math.sqrt(projected[0].shape[-1])
    mixed = []
    for (length, bias), queries, keys, values in zip(
        biases, *(torch.split(part, lengths, dim=2) for part in projected), strict=True
    ):
        windows = bias.unfold(1, length, 1)  # window w belongs to query length - 1 - w
        for start in range(0, length, _QUERY_ROWS):
            stop = min(start + _QUERY_ROWS, length)
            mask = windows[:, length - stop : length - start].flip(1).contiguous()
            piece = backend.attend(queries[:, :, start:stop], keys, values, mask[None])
            mixed.append(piece[0].transpose(0, 1).flatten(1))
    result: Tensor = layers.o(torch.cat(mixed), backend)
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
