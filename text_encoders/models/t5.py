"""A T5 encoder, as Glyph-ByT5 and UMT5 are too, for several sequences."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..families import Taps
from ..weights import EncoderWeights
from .layers import Embedding, Model, Scope
from .runner import MOST_SCORES, Runner, most_queries

_FARTHEST = 128  # T5's relative_attention_max_distance


class _Segment(NamedTuple):
    """Some queries, and the keys that they look at."""

    rows: slice
    keys: slice
    bias: Tensor  # [heads, rows, keys]


class _Group(NamedTuple):
    """Sequences that share their matmuls."""

    x: Tensor
    lengths: list[int]
    keyed: Sequence[int]
    biases: Tensor
    kept: list[_Segment] | None


class T5(Model[EncoderWeights]):
    def __init__(self, weights: EncoderWeights) -> None:
        super().__init__(weights)
        scope = Scope(weights) / "encoder"
        self.shared = Scope(weights).embedding("shared")
        self.encoder = nn.Module()
        blocks = (Block(scope / "block" / n / "layer") for n in range(weights.size["blocks"]))
        self.encoder.block = nn.ModuleList(blocks)
        self.encoder.final_layer_norm = scope.norm("final_layer_norm")

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return list(self.get_submodule("encoder.block").children())

    def forward(
        self,
        sequences: Sequence[Tensor],
        keyed: Sequence[int],
        taps: Taps,
        runner: Runner,
        apart: bool = False,
    ) -> list[Tensor]:
        """[n, width] -> the same, on the runner's device. So many of each one's rows have keys.

        With `apart`, each has matmuls of its own, so that no other moves its bits.
        """
        places = [slice(at, at + 1) for at in range(len(sequences))] if apart else [slice(None)]
        most = MOST_SCORES // len(places)
        groups = [self._group(sequences[each], keyed[each], most, runner) for each in places]
        for number, block in enumerate(self.blocks[: taps.blocks[-1]]):
            with runner.block(block):
                for x, lengths, keys, biases, kept in groups:
                    block(x, kept or _segments(biases[number % len(biases)], lengths, keys), runner)
        norm = self.get_submodule("encoder.final_layer_norm")
        return [
            rows
            for x, lengths, *_ in groups
            for rows in torch.split(norm(x, runner) if taps.normed else x, lengths)
        ]

    def _group(
        self, sequences: Sequence[Tensor], keyed: Sequence[int], most: int, runner: Runner
    ) -> _Group:
        lengths = [len(each) for each in sequences]
        x, biases = runner.upload(torch.cat([*sequences])), self._biases(max(lengths), runner)
        # Short texts keep a bias that all blocks share; a long one's would fill memory.
        is_kept = len(biases) == 1 and biases.shape[1] * len(x) ** 2 <= most
        kept = list(_segments(biases[0], lengths, keyed)) if is_kept else None
        return _Group(x, lengths, keyed, biases, kept)

    def _biases(self, length: int, runner: Runner) -> Tensor:
        """[blocks that have their own, heads, 2 * length - 1], by key's position minus query's."""
        tables = [each for each in self.encoder.modules() if isinstance(each, Embedding)]
        buckets = _buckets(torch.arange(1 - length, length), tables[0].stored.shape[0])
        return runner.upload(torch.stack([each(buckets, runner.overlay).t() for each in tables]))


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
        # Its scores are not scaled down, and so need fp32 on any device.
        q, k, v = (each.float().contiguous() for each in runner.project(x, self.q, self.k, self.v))
        for rows, seen, bias in segments:
            queries, keys, values = (  # [1, heads, rows, size]
                torch.unflatten(each, 1, (len(bias), -1)).transpose(0, 1)[None]
                for each in (q[rows], k[seen], v[seen])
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


def _segments(bias: Tensor, lengths: Sequence[int], keyed: Sequence[int]) -> Iterator[_Segment]:
    first, longest = 0, max(lengths)
    for length, keys in zip(lengths, keyed, strict=True):
        windows = bias.unfold(1, keys, 1)  # window w belongs to query longest - 1 - w
        step = most_queries(len(bias) * keys)
        for start in range(0, length, step):
            stop = min(start + step, length)
            own = windows[:, longest - stop : longest - start].flip(1).contiguous()
            yield _Segment(slice(first + start, first + stop), slice(first, first + keys), own)
        first += length


def _buckets(offsets: Tensor, count: int) -> Tensor:
    """Half the buckets look each way; of those, half are exact and half widen logarithmically."""
    each_way, exact = count // 2, count // 4
    distance = offsets.abs()
    spread = torch.log(distance.clamp_min(exact).float() / exact) / math.log(_FARTHEST / exact)
    far = (exact + (spread * (each_way - exact)).long()).clamp_max(each_way - 1)
    return torch.where(distance < exact, distance, far) + each_way * (offsets > 0)
