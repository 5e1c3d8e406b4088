"""Qwen2.5-VL's text model, for several unpadded sequences that each continue a computed prefix."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import buffers
from ..weights import StoredTensor
from .layers import Operations, Parts

# Long inputs go through in pieces, which bounds memory and the wait for a cancel.
_FEED_FORWARD_ROWS = 512
_QUERY_ROWS = 128


@dataclass(frozen=True)
class QwenConfig:
    """What the tensors' shapes do not tell. The defaults are Qwen2.5-VL-7B's."""

    head_size: int = 128
    rope_base: float = 1e6
    epsilon: float = 1e-6
    rope_sections: tuple[int, ...] = (16, 24, 24)  # frequencies for time, height and width


@dataclass(frozen=True)
class Prefix:
    """Computed rows, on the CPU, with all that later rows need of them."""

    hidden: Tensor  # [n, width]
    keys: Tensor  # [blocks, kv heads, n, head size]
    values: Tensor

    def __len__(self) -> int:
        return len(self.hidden)

    @property
    def size(self) -> int:
        return self.hidden.nbytes + self.keys.nbytes + self.values.nbytes

    def first(self, rows: int) -> "Prefix":
        return Prefix(self.hidden[:rows], self.keys[:, :, :rows], self.values[:, :, :rows])


@dataclass(frozen=True)
class Span:
    """Rows to compute."""

    embeddings: Tensor  # [n, width]
    positions: Tensor  # [3, n]: time, height and width, which are equal for text
    prefix: Prefix | None = None
    keep_keys: bool = False


class _Progressing:
    """A span on its way through the blocks."""

    def __init__(self, span: Span, config: QwenConfig, device: torch.device) -> None:
        self.span = span
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []
        exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
        axis = torch.bucketize(
            torch.arange(len(exponents)), torch.tensor(config.rope_sections).cumsum(0), right=True
        )
        angles = span.positions[axis].t() * (1.0 / config.rope_base**exponents)  # [n, size / 2]
        self._cos = angles.cos().repeat(1, 2)[:, None].to(device)
        self._sin = angles.sin()[:, None].to(device)

    def rotate(self, heads: Tensor) -> Tensor:
        """[rows, heads, head size]"""
        rotated = torch.mul(heads, self._cos, out=buffers.like(heads))
        (low, high), (new_low, new_high) = heads.chunk(2, dim=-1), rotated.chunk(2, dim=-1)
        new_low.addcmul_(high, self._sin, value=-1)
        new_high.addcmul_(low, self._sin)
        return rotated

    def extend(self, block: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """This block's keys and values for the prefix and the span together."""
        if (prefix := self.span.prefix) is not None:
            keys = torch.cat([prefix.keys[block].to(keys.device), keys], dim=1)
            values = torch.cat([prefix.values[block].to(keys.device), values], dim=1)
        if self.span.keep_keys:
            self.keys.append(keys.cpu())
            self.values.append(values.cpu())
        return keys, values

    def finish(self, hidden: Tensor) -> Prefix:
        if self.span.prefix is not None:
            hidden = torch.cat([self.span.prefix.hidden, hidden])
        if not self.keys:
            return Prefix(hidden, torch.empty(0, 0, 0, 0), torch.empty(0, 0, 0, 0))
        return Prefix(hidden, torch.stack(self.keys), torch.stack(self.values))


class _SelfAttention(nn.Module):
    def __init__(self, parts: Parts, head_size: int) -> None:
        super().__init__()
        self.q_proj = parts.linear("q_proj")
        self.k_proj = parts.linear("k_proj")
        self.v_proj = parts.linear("v_proj")
        self.o_proj = parts.linear("o_proj")
        self._attention = parts.operations.attention
        self._head_size = head_size

    def forward(self, x: Tensor, spans: Sequence[_Progressing], block: int) -> Tensor:
        lengths = [len(span.span.embeddings) for span in spans]
        projected = [self._heads(layer(x)) for layer in (self.q_proj, self.k_proj, self.v_proj)]
        mixed, done = buffers.like(projected[0]), 0  # [rows, heads, head size]
        for span, queries, keys, values in zip(
            spans, *(torch.split(heads, lengths) for heads in projected), strict=True
        ):
            keys, values = span.extend(
                block, span.rotate(keys).transpose(0, 1), values.transpose(0, 1)
            )
            seen = keys.shape[1] - len(queries)
            for piece in torch.split(span.rotate(queries), _QUERY_ROWS):
                rows = len(piece)
                seen, done = seen + rows, done + rows
                mixed[done - rows : done] = self._attend(piece, keys[:, :seen], values[:, :seen])
        result: Tensor = self.o_proj(mixed.flatten(1))
        return result

    def _heads(self, rows: Tensor) -> Tensor:
        """[rows, width] -> [rows, heads, head size]"""
        return buffers.contiguous(rows).view(len(rows), -1, self._head_size)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Causal attention of the last rows of a sequence, as [rows, heads, head size]."""
        rows, heads, size = queries.shape
        kv_heads, seen, _ = keys.shape
        causal = queries.new_full((rows, seen), -math.inf).triu_(seen - rows + 1)
        # Heads that share keys become more rows of one head, so that no key is copied.
        mask = buffers.contiguous(causal.expand(heads // kv_heads, -1, -1)).view(-1, seen)
        grouped = buffers.contiguous(queries.transpose(0, 1)).view(1, kv_heads, -1, size)
        mixed = self._attention(grouped, keys[None], values[None], mask[None, None])
        return mixed.reshape(heads, rows, size).transpose(0, 1)


class _FeedForward(nn.Module):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.gate_proj = parts.linear("gate_proj")
        self.up_proj = parts.linear("up_proj")
        self.down_proj = parts.linear("down_proj")

    def forward(self, x: Tensor) -> Tensor:
        gate = nn.functional.silu(self.gate_proj(x), inplace=True)
        result: Tensor = self.down_proj(gate.mul_(self.up_proj(x)))
        return result


class _Block(nn.Module):
    def __init__(self, parts: Parts, head_size: int) -> None:
        super().__init__()
        self.input_layernorm = parts.norm("input_layernorm")
        self.self_attn = _SelfAttention(parts.under("self_attn"), head_size)
        self.post_attention_layernorm = parts.norm("post_attention_layernorm")
        self.mlp = _FeedForward(parts.under("mlp"))

    def forward(self, x: Tensor, spans: Sequence[_Progressing], block: int) -> None:
        """Adds to `x` in place."""
        x += self.self_attn(self.input_layernorm(x), spans, block)
        for piece in x.tensor_split(math.ceil(len(x) / _FEED_FORWARD_ROWS)):
            piece += self.mlp(self.post_attention_layernorm(piece))


class _Stack(nn.Module):
    def __init__(self, parts: Parts, head_size: int) -> None:
        super().__init__()
        self.embed_tokens = parts.embedding("embed_tokens")
        self.layers = nn.ModuleList(
            _Block(parts.under(f"layers.{index}"), head_size)
            for index in range(parts.count("layers"))
        )
        self.norm = parts.norm("norm")


class Qwen(nn.Module):
    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        precision: str,
        operations: Operations | None = None,
        config: QwenConfig | None = None,
    ) -> None:
        super().__init__()
        self.config = config or QwenConfig()
        parts = Parts(tensors, operations or Operations(), precision, self.config.epsilon)
        self.model = _Stack(parts.under("model"), self.config.head_size)
        self.blocks = len(self.model.layers)

    def depth_of(self, layer: int | None) -> tuple[int, bool]:
        """How many blocks give ComfyUI's `layer`, and whether the final norm follows."""
        if layer is None or not -self.blocks <= layer < self.blocks:
            return self.blocks, True
        return layer % self.blocks + 1, False

    def text_span(self, ids: Sequence[int], prefix: Prefix | None, keep_keys: bool) -> Span:
        """The span that continues `prefix` to the end of `ids`."""
        done = len(prefix) if prefix is not None else 0
        embeddings = self.model.embed_tokens(torch.tensor(ids[done:]))
        return Span(embeddings, torch.arange(done, len(ids)).expand(3, -1), prefix, keep_keys)

    def forward(
        self,
        spans: Sequence[Span],
        layer: int | None,
        device: torch.device,
        on_block: Callable[[], None] = lambda: None,
    ) -> list[Prefix]:
        """Each span's rows after its prefix's, with keys and values where it asks to keep them."""
        depth, final_norm = self.depth_of(layer)
        progressing = [_Progressing(span, self.config, device) for span in spans]
        x = torch.cat([span.embeddings for span in spans]).to(device)
        with buffers.recycling():
            for index, block in zip(range(depth), self.model.layers, strict=False):
                block(x, progressing, index)
                on_block()
        if final_norm:
            x = self.model.norm(x)
        hidden = torch.split(x.cpu(), [len(span.embeddings) for span in spans])
        return [span.finish(rows) for span, rows in zip(progressing, hidden, strict=True)]
