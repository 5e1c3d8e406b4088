"""A T5 encoder, as Glyph-ByT5 is, for several unpadded sequences."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..weights import EncoderWeights
from .layers import Model, Scope
from .runner import Runner

_FARTHEST = 128  # T5's relative_attention_max_distance
_QUERY_ROWS = 512


class _Segment(NamedTuple):
    """Some queries, and the sequence that they look at."""

    rows: slice
    sequence: slice
    bias: Tensor  # [heads, rows, sequence]


class T5(Model):
    def __init__(self, weights: EncoderWeights) -> None:
        super().__init__(weights)
        scope = Scope(weights) / "encoder"
        self.shared = Scope(weights).embedding("shared")
        self.encoder = nn.Module()
        blocks = (Block(scope / "block" / n / "layer") for n in range(weights.size["blocks"]))
        self.encoder.block = nn.ModuleList(blocks)
        self.encoder.final_layer_norm = scope.norm("final_layer_norm")

    def forward(self, sequences: Sequence[Sequence[int]], runner: Runner) -> list[Tensor]:
        """One [length, width] for each sequence of ids, on the CPU."""
        lengths = [len(ids) for ids in sequences]
        biases = [self._bias(length, runner) for length in lengths]
        ids = torch.tensor([id_ for sequence in sequences for id_ in sequence])
        x = runner.upload(self.shared(ids, runner.overlay))
        # Short texts keep their biases for all blocks; a long one's would fill memory.
        kept = list(_segments(biases)) if len(x) <= _QUERY_ROWS else None
        for block in self.blocks:
            with runner.block(block):
                block(x, kept or _segments(biases), runner)
        return list(self.get_submodule("encoder.final_layer_norm")(x, runner).cpu().split(lengths))

    def _bias(self, length: int, runner: Runner) -> Tensor:
        table = self.blocks[0].get_submodule("layer.0.SelfAttention.relative_attention_bias")
        buckets = _buckets(torch.arange(1 - length, length), len(table.get_parameter("weight")))
        return runner.upload(table(buckets, runner.overlay).t().contiguous())


class Block(nn.Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__()
        attention, feed_forward = scope / 0, scope / 1
        self.layer = nn.ModuleList([nn.Module(), nn.Module()])
        self.layer[0].layer_norm = attention.norm("layer_norm")
        self.layer[0].SelfAttention = Attention(attention / "SelfAttention")
        self.layer[1].layer_norm = feed_forward.norm("layer_norm")
        self.layer[1].DenseReluDense = FeedForward(feed_forward / "DenseReluDense")

    def forward(self, x: Tensor, segments: Iterable[_Segment], runner: Runner) -> None:
        (first_norm, attention), (second_norm, feed_forward) = (h.children() for h in self.layer)
        x += attention(first_norm(x, runner), segments, runner)
        x += feed_forward(second_norm(x, runner), runner)


class Attention(nn.Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = map(scope.linear, "qkvo")
        if scope.has("relative_attention_bias"):
            self.relative_attention_bias = scope.embedding("relative_attention_bias")

    def forward(self, x: Tensor, segments: Iterable[_Segment], runner: Runner) -> Tensor:
        q, k, v = (each.contiguous() for each in runner.project(x, self.q, self.k, self.v))
        for rows, sequence, bias in segments:
            queries, keys, values = (
                torch.unflatten(each, 1, (len(bias), -1)).transpose(0, 1)[
                    None
                ]  # [1, heads, rows, size]
                for each in (q[rows], k[sequence], v[sequence])
            )
            # T5 does not divide scores by the root of the head size, so undo that beforehand.
            scaled = queries * math.sqrt(queries.shape[-1])
            queries.copy_(runner.biased_attention(scaled, keys, values, bias[None]))
        out: Tensor = self.o(q, runner)
        return out


class FeedForward(nn.Module):
    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.wi_0, self.wi_1, self.wo = map(scope.linear, ("wi_0", "wi_1", "wo"))

    def forward(self, x: Tensor, runner: Runner) -> Tensor:
        gates, values = runner.project(x, self.wi_0, self.wi_1)
        out: Tensor = self.wo(runner.gate(gates, values, "gelu"), runner)
        return out


def _segments(biases: Sequence[Tensor]) -> Iterator[_Segment]:
    """`biases` are [heads, 2 * length - 1] for each sequence: by key's position minus query's."""
    first = 0
    for bias in biases:
        length = (bias.shape[1] + 1) // 2
        windows = bias.unfold(1, length, 1)  # window w belongs to query length - 1 - w
        for start in range(0, length, _QUERY_ROWS):
            stop = min(start + _QUERY_ROWS, length)
            own = windows[:, length - stop : length - start].flip(1).contiguous()
            yield _Segment(slice(first + start, first + stop), slice(first, first + length), own)
        first += length


def _buckets(offsets: Tensor, count: int) -> Tensor:
    """Half the buckets look each way; of those, half are exact and half widen logarithmically."""
    each_way, exact = count // 2, count // 4
    distance = offsets.abs()
    spread = torch.log(distance.clamp_min(exact).float() / exact) / math.log(_FARTHEST / exact)
    far = (exact + (spread * (each_way - exact)).long()).clamp_max(each_way - 1)
    return torch.where(distance < exact, distance, far) + each_way * (offsets > 0)
