"""Glyph-ByT5: a T5 encoder, for several unpadded sequences. It always computes in fp32."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import buffers
from ..weights import StoredTensor
from .layers import Operations, Parts

_FARTHEST = 128  # T5's relative_attention_max_distance
_QUERY_ROWS = 512

# A sequence's length, and the bias [heads, 2 * length - 1] of each key position minus query's.
_Bias = tuple[int, Tensor]


class _SelfAttention(nn.Module):
    def __init__(self, parts: Parts, with_bias: bool) -> None:
        super().__init__()
        self.q = parts.linear("q")
        self.k = parts.linear("k")
        self.v = parts.linear("v")
        self.o = parts.linear("o")
        if with_bias:
            self.relative_attention_bias = parts.embedding("relative_attention_bias")
        self._attention = parts.operations.attention

    def forward(self, x: Tensor, biases: Sequence[_Bias]) -> Tensor:
        lengths, heads = [length for length, _ in biases], len(biases[0][1])
        projected = [
            layer(x).contiguous().unflatten(1, (heads, -1)).transpose(0, 1)[None]
            for layer in (self.q, self.k, self.v)
        ]  # each [1, heads, rows, head size]
        # T5 does not divide scores by the root of the head size, so undo that beforehand.
        projected[0] = projected[0] * math.sqrt(projected[0].shape[-1])
        mixed = []
        for (length, bias), queries, keys, values in zip(
            biases, *(part.split(lengths, dim=2) for part in projected), strict=True
        ):
            windows = bias.unfold(1, length, 1)  # window w belongs to query length - 1 - w
            for start in range(0, length, _QUERY_ROWS):
                stop = min(start + _QUERY_ROWS, length)
                mask = windows[:, length - stop : length - start].flip(1).contiguous()
                piece = self._attention(queries[:, :, start:stop], keys, values, mask[None])
                mixed.append(piece[0].transpose(0, 1).flatten(1))
        result: Tensor = self.o(torch.cat(mixed))
        return result


class _FeedForward(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.wi_0 = parts.linear("wi_0")
        self.wi_1 = parts.linear("wi_1")
        self.wo = parts.linear("wo")

    def forward(self, x: Tensor) -> Tensor:
        gate = nn.functional.gelu(self.wi_0(x), approximate="tanh")
        result: Tensor = self.wo(gate.mul_(self.wi_1(x)))
        return result


class _AttentionLayer(nn.Module):
    def __init__(self, parts: Parts, with_bias: bool) -> None:
        super().__init__()
        self.SelfAttention = _SelfAttention(parts.under("SelfAttention"), with_bias)
        self.layer_norm = parts.norm("layer_norm")

    def forward(self, x: Tensor, biases: Sequence[_Bias]) -> Tensor:
        return x.add_(self.SelfAttention(self.layer_norm(x), biases))


class _FeedForwardLayer(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.DenseReluDense = _FeedForward(parts.under("DenseReluDense"))
        self.layer_norm = parts.norm("layer_norm")

    def forward(self, x: Tensor) -> Tensor:
        return x.add_(self.DenseReluDense(self.layer_norm(x)))


class _Block(nn.Module):
    def __init__(self, parts: Parts, with_bias: bool) -> None:
        super().__init__()
        attention = _AttentionLayer(parts.under("layer.0"), with_bias)
        self.layer = nn.ModuleList([attention, _FeedForwardLayer(parts.under("layer.1"))])

    def forward(self, x: Tensor, biases: Sequence[_Bias]) -> Tensor:
        result: Tensor = self.layer[1](self.layer[0](x, biases))
        return result


class _Stack(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.block = nn.ModuleList(
            _Block(parts.under(f"block.{index}"), with_bias=index == 0)
            for index in range(parts.count("block"))
        )
        self.final_layer_norm = parts.norm("final_layer_norm")


class ByT5(nn.Module):
    def __init__(
        self, tensors: Mapping[str, StoredTensor], operations: Operations | None = None
    ) -> None:
        super().__init__()
        parts = Parts(tensors, operations or Operations(), "exact")
        self.shared = parts.embedding("shared")
        self.encoder = _Stack(parts.under("encoder"))
        self.blocks = len(self.encoder.block)

    def forward(
        self,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        on_block: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """One [length, width] for each sequence of ids, on the CPU."""
        lengths = [len(ids) for ids in sequences]
        biases = [(length, self._bias(length).to(device)) for length in lengths]
        x = self.shared(torch.tensor([id_ for ids in sequences for id_ in ids])).to(device)
        with buffers.recycling():
            for block in self.encoder.block:
                x = block(x, biases)
                on_block()
        return list(self.encoder.final_layer_norm(x).cpu().split(lengths))

    def _bias(self, length: int) -> Tensor:
        table = self.get_submodule("encoder.block.0.layer.0.SelfAttention.relative_attention_bias")
        buckets = _buckets(torch.arange(1 - length, length), table.get_parameter("weight").shape[0])
        bias: Tensor = table(buckets)
        return bias.t().contiguous()


def _buckets(offsets: Tensor, count: int) -> Tensor:
    """Half the buckets look each way; of those, half are exact and half widen logarithmically."""
    each_way, exact = count // 2, count // 4
    distance = offsets.abs()
    spread = torch.log(distance.clamp_min(exact).float() / exact) / math.log(_FARTHEST / exact)
    far = (exact + (spread * (each_way - exact)).long()).clamp_max(each_way - 1)
    return torch.where(distance < exact, distance, far) + each_way * (offsets > 0)
