"""A decoder-only model: Qwen2.5, Qwen3, their VL forms, Gemma 2 and 3, Llama, Mistral."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..families import Rope, Taps
from ..weights import EncoderWeights
from .layers import Model, Scope
from .runner import Activation, Mask, Runner
from .spans import Chunk, Span, chunks_of


class Decoder(Model[EncoderWeights]):
    def __init__(self, weights: EncoderWeights) -> None:
        super().__init__(weights)
        assert weights.family.rope is not None
        self.rope = weights.family.rope
        scope = Scope(weights) / "model"
        self.embed_tokens = scope.embedding("embed_tokens")
        if _is_gemma(scope / "layers" / 0):
            self.embed_tokens.scale = weights.size["width"] ** 0.5
        numbers = range(weights.size["blocks"])
        self.layers = nn.ModuleList(Block(scope / "layers" / n, n, self.rope) for n in numbers)
        self.norm = scope.norm("norm") if scope.has("norm") else None

    @property
    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def new_cache(self, blocks: int, rows: int, runner: Runner) -> Tensor:
        heads, size = self.weights.size["key_width"] // self.rope.head_size, self.rope.head_size
        return torch.empty(blocks, 2, heads, rows, size, dtype=runner.dtype, device=runner.device)

    def forward(self, spans: Sequence[Span], taps: Taps, runner: Runner) -> list[Tensor]:
        """Each span's [rows, taps, width], on the runner's device.

        All spans go through a block before any enters the next, so a GPU fetches each weight once.
        """
        x = runner.upload(torch.cat([span.embeddings for span in spans]))
        rotations = _rotations(torch.cat([span.positions for span in spans], dim=1), self.rope)
        chunks = list(chunks_of(spans, x, runner.upload(rotations), runner.chunk_rows))
        lengths = [len(span.embeddings) for span in spans]
        own_rows = list(zip(spans, torch.split(x, lengths), strict=True))
        tapped = x.new_empty(len(x), len(taps.blocks), x.shape[1])
        for depth, block in enumerate(self.blocks[: taps.blocks[-1]]):
            if depth in taps.blocks:
                tapped[:, taps.blocks.index(depth)] = x
            with runner.block(block):
                for chunk in chunks:
                    block(chunk, runner)
            for span, rows in own_rows:
                if span.deepstack and depth < len(span.deepstack.features):
                    places, features = span.deepstack.rows, span.deepstack.features[depth]
                    rows.index_add_(0, runner.upload(places), runner.upload(features))
        sizes = [len(chunk.x) for chunk in chunks]  # a norm's bits too can depend on its neighbours
        for chunk, last in zip(chunks, torch.split(tapped[:, -1], sizes), strict=True):
            last.copy_(self.norm(chunk.x, runner) if taps.normed and self.norm else chunk.x)
        return list(torch.split(tapped, lengths))


class Block(nn.Module):
    def __init__(self, scope: Scope, number: int, rope: Rope) -> None:
        super().__init__()
        self.is_gemma = _is_gemma(scope)
        self.input_layernorm = scope.norm("input_layernorm")
        self.self_attn = Attention(scope / "self_attn", number, rope)
        self.post_attention_layernorm = scope.norm("post_attention_layernorm")
        if self.is_gemma:
            self.pre_feedforward_layernorm = scope.norm("pre_feedforward_layernorm")
            self.post_feedforward_layernorm = scope.norm("post_feedforward_layernorm")
        self.mlp = FeedForward(scope / "mlp", "gelu" if self.is_gemma else "silu")

    def forward(self, chunk: Chunk, runner: Runner) -> None:
        x = chunk.x
        attended = self.self_attn(self.input_layernorm(x, runner), chunk, runner)
        if self.is_gemma:  # it also normalises what each half adds
            x += self.post_attention_layernorm(attended, runner)
            fed = self.mlp(self.pre_feedforward_layernorm(x, runner), runner)
            x += self.post_feedforward_layernorm(fed, runner)
        else:
            x += attended
            x += self.mlp(self.post_attention_layernorm(x, runner), runner)


class Attention(nn.Module):
    def __init__(self, scope: Scope, number: int, rope: Rope) -> None:
        super().__init__()
        self.number, self.head_size = number, rope.head_size
        windows = rope.sliding.windows if rope.sliding else (0,)
        self.window = windows[number % len(windows)]
        self.q_proj, self.k_proj = scope.linear("q_proj"), scope.linear("k_proj")
        self.v_proj, self.o_proj = scope.linear("v_proj"), scope.linear("o_proj")
        self.q_norm = scope.norm("q_norm") if scope.has("q_norm") else None
        self.k_norm = scope.norm("k_norm") if scope.has("k_norm") else None

    def forward(self, x: Tensor, chunk: Chunk, runner: Runner) -> Tensor:
        q, k, v = (
            torch.unflatten(each, 1, (-1, self.head_size)) for each in self._qkv(x, chunk, runner)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q, runner), self.k_norm(k, runner)
        done = 0  # of the rows that have keys
        for span, rows, seen, is_padding, is_first in chunk.segments:
            cache, own = span.cache[self.number % span.cache.shape[0]], q[rows]
            rotations = chunk.rotations[1 if self.window else 0, rows]
            if is_first and span.prefix is not None:
                kept = span.prefix[self.number % len(span.prefix), :, :, : span.start]
                cache[:, :, : span.start] = runner.upload(kept)
            if not is_padding:
                count = rows.stop - rows.start
                new_keys, new_values = cache[:, :, seen - count : seen].transpose(1, 2).unbind()
                runner.rope(k[done : done + count], rotations, out=new_keys)
                new_values.copy_(v[done : done + count])
                done += count
            keys, values = cache[:, :, :seen].unbind()
            queries = runner.rope(own, rotations)
            window = self.window if 0 < self.window < seen else None
            assert not (window and is_padding), "a window counts rows, and padding has no keys"
            runner.attention(queries, keys, values, Mask(not is_padding, window), own)
        out: Tensor = self.o_proj(q.flatten(1), runner)
        return out

    def _qkv(self, x: Tensor, chunk: Chunk, runner: Runner) -> list[Tensor]:
        """Nothing looks at padding, so it needs no keys and no values."""
        if (keyed := chunk.keyed(x)) is x:
            return runner.project(x, self.q_proj, self.k_proj, self.v_proj)
        q = self.q_proj(x, runner)
        return [
            q,
            *(runner.project(keyed, self.k_proj, self.v_proj) if len(keyed) else [q[:0]] * 2),
        ]


class FeedForward(nn.Module):
    def __init__(self, scope: Scope, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.gate_proj, self.up_proj = scope.linear("gate_proj"), scope.linear("up_proj")
        self.down_proj = scope.linear("down_proj")

    def forward(self, x: Tensor, runner: Runner) -> Tensor:
        gates, values = runner.project(x, self.gate_proj, self.up_proj)
        out: Tensor = self.down_proj(runner.gate(gates, values, self.activation), runner)
        return out


def _is_gemma(block: Scope) -> bool:
    return block.has("pre_feedforward_layernorm")


def _rotations(positions: Tensor, rope: Rope) -> Tensor:
    """[3, n] -> a matrix for each pair of a head's numbers: [kinds, n, 1, 2, 2, head size / 2]

    The second kind is that of the sliding blocks, if there are any.
    """
    numbers, lengths = torch.arange(rope.head_size // 2), torch.tensor(rope.sections)
    if rope.interleaved:  # once height and width have had their share, time has the rest
        axis = torch.where(numbers // 3 < lengths[numbers % 3], numbers % 3, 0)
    else:
        axis = torch.bucketize(numbers, lengths.cumsum(0), right=True)
    kinds = [(rope.base, rope.scale), *([(rope.sliding.base, 1)] if rope.sliding else [])]
    frequencies = [1.0 / base ** (2 * numbers / rope.head_size) / scale for base, scale in kinds]
    angles = positions[axis].t() * torch.stack(frequencies)[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, sin, -sin, cos], dim=2).view(*angles.shape[:2], 1, 2, 2, -1)
