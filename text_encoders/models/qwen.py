"""Qwen's text model, for several sequences that may each continue a computed beginning."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import buffers
from ..errors import WeightFileError
from ..families import Taps
from ..kernels import compiled
from .attention import COPY_BYTES, QUERY_ROWS, Run
from .layers import Backend, Branch, Model, project
from .replay import Replaying
from .spans import Beginning, Decoded, Span

PIECE_ROWS = 512  # go through a block together, which bounds memory and the wait for a cancel


class _Rows(NamedTuple):
    """Some rows of one span in one piece. They are all padding, or none is."""

    run: Run
    first: int  # in the span
    place: slice  # in the piece
    is_padding: bool


class Qwen(Model):
    def fit(self, taps: Taps) -> Taps:
        """In a file shallower than the published one, taps keep their place from the end."""
        depth = self.weights.size["blocks"]
        shift = min(0, depth - self.weights.architecture.published["blocks"])
        if taps.blocks[0] + shift >= 1:
            return Taps(tuple(blocks + shift for blocks in taps.blocks), taps.normed)
        if len(taps.blocks) == 1:
            return Taps((depth,), normed=True)
        raise WeightFileError(
            f"{self.weights.name} has only {depth} blocks, and this target reads up to block "
            f"{taps.blocks[-1]}. Use the published file: {self.weights.family.link}"
        )

    def row_bytes(self, taps: Taps) -> int:
        """What a `Beginning` takes for each row."""
        size = self.weights.size
        return 4 * (len(taps.blocks) * size["width"] + 2 * taps.blocks[-1] * size["key_width"])

    def text_span(
        self,
        ids: Sequence[int],
        continues: Beginning | Span | None,
        backend: Backend,
        keep: bool = False,
    ) -> Span:
        """The span from the end of `continues` to the end of `ids`."""
        done = continues.end if continues else 0
        embeddings = self.model.embed_tokens(torch.tensor(ids[done:]), backend)
        return Span(embeddings, torch.arange(done, len(ids)).expand(3, -1), continues, keep)

    def forward(self, spans: Sequence[Span], taps: Taps, backend: Backend) -> list[Decoded]:
        """One walk over the blocks serves all spans, so that a GPU fetches each weight once."""
        rope = self.weights.family.rope
        assert rope is not None
        shape = taps.blocks[-1], self.weights.size["key_width"] // rope.head_size
        runs: dict[Span | Beginning | None, Run] = {}
        for span in spans:
            runs[span] = Run(span, runs.get(span.continues), rope, *shape, backend)
        x = backend.bring(torch.cat([span.embeddings for span in spans]))
        lengths = [len(span.embeddings) for span in spans]
        pieces = list(_pieces(list(runs.values()), x))
        # Rows wait on the GPU while they are few, since each copy back stops its stream.
        waiting_on = x.device if x.nbytes * len(taps.blocks) <= COPY_BYTES else buffers.CPU
        tapped = x.new_empty((len(x), len(taps.blocks), x.shape[1]), device=waiting_on)

        def compute(block: Branch) -> None:
            for piece, members in pieces:
                compiled.add(piece, _self_attention(block, piece, members, rope.head_size, backend))
                compiled.add(piece, _feed_forward(block, piece, backend))

        through, rows_of_spans = Replaying(compute, len(x), backend), torch.split(x, lengths)

        def run(index: int, block: Branch) -> None:
            for span in spans:
                runs[span].begin_block(index)
            through(block)
            for span, rows in zip(spans, rows_of_spans, strict=True):
                runs[span].end_block(index)
                for at, features in span.deepstack:
                    if index < len(features):
                        rows[at : at + features.shape[1]].add_(backend.bring(features[index]))
            if index + 1 in taps.blocks[:-1]:
                tapped[:, taps.blocks.index(index + 1)] = x.to(waiting_on)

        backend.walk(self.blocks[: taps.blocks[-1]], run)
        is_normed = taps.normed and hasattr(self.model, "norm")
        tapped[:, -1] = (self.model.norm(x, backend) if is_normed else x).to(waiting_on)
        decoded: dict[Span, Decoded] = {}
        for span, rows in zip(spans, torch.split(tapped.cpu().flatten(1), lengths), strict=True):
            before = decoded[span.continues] if isinstance(span.continues, Span) else span.continues
            decoded[span] = runs[span].finish(rows, before.hidden if before else None)
        return list(decoded.values())


def _pieces(runs: Sequence[Run], x: Tensor) -> Iterator[tuple[Tensor, list[_Rows]]]:
    """Views of `x` that share their products, each with what it holds of which span."""
    done = 0
    for _, group in itertools.groupby(runs, lambda run: run if run.span.apart else None):
        rows = [(run, row) for run in group for row in range(len(run.span.embeddings))]
        for piece in x[done : done + len(rows)].tensor_split(math.ceil(len(rows) / PIECE_ROWS)):
            yield piece, list(_members(rows[: len(piece)]))
            rows, done = rows[len(piece) :], done + len(piece)


def _members(rows: Sequence[tuple[Run, int]]) -> Iterator[_Rows]:
    def kind(at: int) -> tuple[Run, bool]:
        run, row = rows[at]
        return run, row >= len(run.span.embeddings) - run.span.padding

    for (run, is_padding), group in itertools.groupby(range(len(rows)), kind):
        places = list(group)
        yield _Rows(run, rows[places[0]][1], slice(places[0], places[-1] + 1), is_padding)


def _self_attention(
    block: Branch, x: Tensor, members: Sequence[_Rows], head_size: int, backend: Backend
) -> Tensor:
    x, layers = block.input_layernorm(x, backend), block.self_attn

    def heads(name: str, rows: Tensor) -> Tensor:
        out = buffers.contiguous(getattr(layers, f"{name}_proj")(rows, backend))
        out, norm = out.view(len(rows), -1, head_size), getattr(layers, f"{name}_norm", None)
        return out if norm is None else norm(out, backend)

    with compiled.sharing(x):
        queries = heads("q", x)
        # Nothing looks at padding, so it needs no keys and no values.
        if looked_at := [each.place for each in members if not each.is_padding]:
            rows = x if len(looked_at) == len(members) else _gathered(x, looked_at)
            lengths = [place.stop - place.start for place in looked_at]
            keys, values = (iter(torch.split(heads(name, rows), lengths)) for name in "kv")
    for run, first, place, is_padding in members:
        if first == 0:
            run.take_earlier()
        if not is_padding:
            run.add(first, next(keys), next(values))
        for number, some in enumerate(torch.split(queries[place], QUERY_ROWS)):
            compiled.copy(some, run.attend(first + number * QUERY_ROWS, some))
    result: Tensor = layers.o_proj(queries.flatten(1), backend)
    return result


def _gathered(x: Tensor, places: Sequence[slice]) -> Tensor:
    """A view where it can be, as for one prompt: a block with a copy cannot be replayed."""
    if all(before.stop == after.start for before, after in itertools.pairwise(places)):
        return x[places[0].start : places[-1].stop]
    return torch.cat([x[place] for place in places])


def _feed_forward(block: Branch, x: Tensor, backend: Backend) -> Tensor:
    x, layers = block.post_attention_layernorm(x, backend), block.mlp
    gates, values = project([layers.gate_proj, layers.up_proj], x, backend)
    result: Tensor = layers.down_proj(compiled.gate(gates, values, "silu"), backend)
    return result
