"""Qwen's text model, for several unpadded sequences that may each continue a computed beginning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import buffers
from ..families import Rope, Taps
from .layers import Backend, Branch, Model

# Long inputs go through in pieces, which bounds memory and the wait for a cancel.
_FEED_FORWARD_ROWS = 512
_QUERY_ROWS = 128


@dataclass(frozen=True)
class Beginning:
    """The first rows of a sequence, on the CPU, with all that later rows need of them."""

    hidden: Tensor  # [n, taps * width]
    keys: Tensor  # [blocks, kv heads, n, head size]
    values: Tensor

    def __len__(self) -> int:
        return len(self.hidden)

    @property
    def size(self) -> int:
        return self.hidden.nbytes + self.keys.nbytes + self.values.nbytes

    def first(self, rows: int) -> "Beginning":
        return Beginning(self.hidden[:rows], self.keys[:, :, :rows], self.values[:, :, :rows])


@dataclass(frozen=True)
class Span:
    """Rows to compute."""

    embeddings: Tensor  # [n, width]
    positions: Tensor  # [3, n]: time, height and width, which are equal for text
    continues: Beginning | None = None
    keep: bool = False  # whether later rows will continue these
    key_mask: Tensor | None = None  # bool [all rows]: false where no row may look, as at padding


class Decoded(NamedTuple):
    hidden: Tensor  # [all rows, taps * width] on the CPU, those of the beginning included
    kept: Beginning | None


class Qwen(Model):
    def fit(self, taps: Taps) -> Taps:
        """In a file of another depth than the published one, taps keep their place from the end."""
        depth = self.weights.size["blocks"]
        shift = depth - self.weights.architecture.published["blocks"]
        if taps.blocks[0] + shift < 1:
            return Taps((depth,), normed=True)
        return Taps(tuple(blocks + shift for blocks in taps.blocks), taps.normed)

    def text_span(
        self, ids: Sequence[int], continues: Beginning | None, backend: Backend, keep: bool = False
    ) -> Span:
        """The span from the end of `continues` to the end of `ids`."""
        done = len(continues) if continues is not None else 0
        embeddings = self.model.embed_tokens(torch.tensor(ids[done:]), backend)
        return Span(embeddings, torch.arange(done, len(ids)).expand(3, -1), continues, keep)

    def forward(self, spans: Sequence[Span], taps: Taps, backend: Backend) -> list[Decoded]:
        rope = self.weights.family.rope
        assert rope is not None
        runs = [_Run(span, rope, backend.device) for span in spans]
        x = torch.cat([span.embeddings for span in spans]).to(backend.device)
        tapped = []

        def run(index: int, block: Branch) -> None:
            x.add_(_self_attention(block, x, runs, index, backend))
            for piece in x.tensor_split(math.ceil(len(x) / _FEED_FORWARD_ROWS)):
                piece += _feed_forward(block, piece, backend)
            if index + 1 in taps.blocks[:-1]:
                tapped.append(x.clone().cpu())

        backend.walk(self.blocks[: taps.blocks[-1]], run)
        tapped.append((self.model.norm(x, backend) if taps.normed else x).cpu())
        hidden = torch.split(torch.cat(tapped, dim=1), [len(span.embeddings) for span in spans])
        return [each.finish(rows) for each, rows in zip(runs, hidden, strict=True)]


class _Run:
    """A span on its way through the blocks."""

    def __init__(self, span: Span, rope: Rope, device: torch.device) -> None:
        self.span, self.head_size = span, rope.head_size
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []
        self._unseen = None if span.key_mask is None else ~span.key_mask.to(device)
        exponents = torch.arange(0, rope.head_size, 2, dtype=torch.float32) / rope.head_size
        axis = torch.bucketize(
            torch.arange(len(exponents)), torch.tensor(rope.sections).cumsum(0), right=True
        )
        angles = span.positions[axis].t() * (1.0 / rope.base**exponents)  # [n, size / 2]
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
        """This block's keys and values for the beginning and the span together."""
        if (beginning := self.span.continues) is not None:
            keys = torch.cat([beginning.keys[block].to(keys.device), keys], dim=1)
            values = torch.cat([beginning.values[block].to(keys.device), values], dim=1)
        if self.span.keep:
            self._keys.append(keys.cpu())
            self._values.append(values.cpu())
        return keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, backend: Backend) -> Tensor:
        """Causal attention of the last rows so far, as [rows, heads, head size]."""
        rows, heads, size = queries.shape
        kv_heads, seen, _ = keys.shape
        causal = queries.new_full((rows, seen), -math.inf).triu_(seen - rows + 1)
        if self._unseen is not None:
            causal.masked_fill_(self._unseen[:seen], -math.inf)
        # Heads that share keys become more rows of one head, so that no key is copied.
        mask = buffers.contiguous(causal.expand(heads // kv_heads, -1, -1)).view(-1, seen)
        grouped = buffers.contiguous(queries.transpose(0, 1)).view(1, kv_heads, -1, size)
        mixed = backend.attend(grouped, keys[None], values[None], mask[None, None])
        return mixed.reshape(heads, rows, size).transpose(0, 1)

    def finish(self, hidden: Tensor) -> Decoded:
        if self.span.continues is not None:
            hidden = torch.cat([self.span.continues.hidden, hidden])
        if not self.span.keep:
            return Decoded(hidden, None)
        return Decoded(hidden, Beginning(hidden, *map(torch.stack, (self._keys, self._values))))


def _self_attention(
    block: Branch, x: Tensor, runs: Sequence[_Run], index: int, backend: Backend
) -> Tensor:
    x, layers = block.input_layernorm(x, backend), block.self_attn
    lengths = [len(run.span.embeddings) for run in runs]
    projected = [
        buffers.contiguous(layer(x, backend)).view(len(x), -1, runs[0].head_size)
        for layer in (layers.q_proj, layers.k_proj, layers.v_proj)
    ]  # each [rows, heads, head size]
    mixed, done = buffers.like(projected[0]), 0
    for run, queries, keys, values in zip(
        runs, *(torch.split(heads, lengths) for heads in projected), strict=True
    ):
        keys, values = run.extend(index, run.rotate(keys).transpose(0, 1), values.transpose(0, 1))
        seen = keys.shape[1] - len(queries)
        for piece in torch.split(run.rotate(queries), _QUERY_ROWS):
            rows = len(piece)
            seen, done = seen + rows, done + rows
            mixed[done - rows : done] = run.attend(piece, keys[:, :seen], values[:, :seen], backend)
    result: Tensor = layers.o_proj(mixed.flatten(1), backend)
    return result


def _feed_forward(block: Branch, x: Tensor, backend: Backend) -> Tensor:
    x, layers = block.post_attention_layernorm(x, backend), block.mlp
    gate = nn.functional.silu(layers.gate_proj(x, backend), inplace=True)
    result: Tensor = layers.down_proj(gate.mul_(layers.up_proj(x, backend)), backend)
    return result
