"""Reads a prompt with ComfyUI's forward, and skips what an earlier prompt also began with.

A long prompt is always cut at the same rows, so a text has the same bits with or without the cache.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ....text_encoders.buffers import CPU
from ....text_encoders.cache import keys
from ....text_encoders.cache.memory import MemoryCache
from ....text_encoders.engine.writing import PIECE_ROWS
from ....text_encoders.prompt.boundary import shared_length
from ..devices.gpu import is_memory_error
from ..encoder import NotUnderstood
from .continuing import Carried, continuing, filled_part, refilled
from .methods import original, replacing

KEPT_BYTES = 1_000_000_000  # 2,048 tokens take 235 MB for Qwen3.5-9B, and 740 MB for Gemma 4 12B
_LEAST_ROWS = 12  # of a piece. ComfyUI takes a few rows for tokens that it has guessed
_TOLERANCE = 0.05  # of the trial. bf16 moves a state by 0.01, and a lost cache by more than 0.3
_BY_ROW = {"embeds": 1, "input_ids": -1, "position_ids": -1}  # arguments, and the axis of the rows
# What ComfyUI's forward raises if it cannot go on from a cache.
_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError)

Forward = Callable[..., Any]


class Prefill:
    """Belongs to one transformer. Its methods run while that has a runner."""

    def __init__(self) -> None:
        self.kept = MemoryCache[tuple[str, ...], Any](KEPT_BYTES)
        self._can_continue: bool | None = None
        self._last: list[str] = []  # the names of the latest prompt's pieces

    def cuts(self, transformer: Any, given: dict[str, Any]) -> bool:
        """Whether it takes the prompt among these arguments of `generate` in pieces."""
        embeds, config = given["embeds"], transformer.model.config
        has_image = any(each.get("type") == "image" for each in given.get("embeds_info") or ())
        if (
            embeds.shape[-2] < PIECE_ROWS + _LEAST_ROWS
            or embeds.shape[:-2].numel() > 1
            or given.get("deepstack_embeds") is not None
            or (has_image and getattr(config, "vision_bidirectional", False))
        ):
            return False
        if self._can_continue is None:
            try:
                with self._understanding():
                    self._can_continue = _continues_rightly(transformer, embeds.device)
            except NotUnderstood:
                return False
        return self._can_continue

    def read(
        self,
        decoder: Any,
        forward: Forward,
        named: dict[str, Any],
        capacity: int,
        context: str | None,
    ) -> tuple[Any, int]:
        """What the forward gives for the last piece, and how many rows were not computed."""
        rows, caches = named["embeds"].shape[1], named["past_key_values"]
        cuts = [*range(0, rows - _LEAST_ROWS + 1, PIECE_ROWS), rows]
        pieces = [_piece(named, first, last) for first, last in itertools.pairwise(cuts)]
        names = [f"{context} {_name(each)}" for each in pieces[:-1]]
        # Where the system prompt ends is unknown, until a second prompt shares it. So as many
        # states as fit are kept, in this order of worth.
        shared, self._last = shared_length(names, self._last), names
        wanted = [*dict.fromkeys(filter(None, (shared, *range(len(names), 0, -1))))]
        done, carried = 0, Carried()
        with self._understanding():
            for count in range(len(names) * bool(context), 0, -1):
                if kept := self.kept.get(tuple(names[:count])):
                    caches[:] = refilled(caches, kept[0], named["embeds"].device)
                    done, carried = count, dict(kept[1])
                    break
            for count in range(done + 1, len(pieces) + 1):
                with continuing(decoder, cuts[count - 1], carried):
                    result = forward(None, **pieces[count - 1] | {"past_key_values": caches})
                caches = result[2]
                if context and count in wanted:
                    state = filled_part(caches, capacity, cuts[count]), carried
                    self._keep(names[:count], state, wanted.index(count) * len(names) / count)
        return result, cuts[done]

    def _keep(self, names: list[str], state: Any, better: float) -> None:
        """If it leaves room for `better` times its size, for the states that are worth more."""
        size = sum(each.nbytes for each in tree_leaves(state) if isinstance(each, Tensor))
        if (1 + better) * size <= self.kept.limit_bytes and self.kept.make_room(size):
            self.kept.put(tuple(names), _copied(state), size)

    @contextlib.contextmanager
    def _understanding(self) -> Iterator[None]:
        try:
            yield
        except (NotUnderstood, *_FAILURES) as error:
            if is_memory_error(error):
                raise
            self._can_continue = False
            raise NotUnderstood("its decoder cannot go on from a cache") from error


def new_caches(transformer: Any, batch: int, capacity: int, *given: Any, **named: Any) -> Any:
    """ComfyUI's ring for a sliding window takes no more than one window of a prompt in pieces."""
    decoder, create = transformer.model, original(transformer, "init_kv_cache")
    if not getattr(decoder.config, "sliding_attention", None):
        return create(batch, capacity, *given, **named)
    with replacing(decoder, "fixed_kv", False):
        return create(batch, capacity, *given, **named)


def _piece(named: dict[str, Any], first: int, last: int) -> dict[str, Any]:
    """As copies, since ComfyUI may write into its input."""
    by_row = ((name, axis) for name, axis in _BY_ROW.items() if named.get(name) is not None)
    return named | {
        name: named[name].narrow(axis, first, last - first).clone() for name, axis in by_row
    }


def _name(piece: dict[str, Any]) -> str:
    return keys.digest([keys.of_tensor(piece[n]) for n in _BY_ROW if piece.get(n) is not None])


def _copied(state: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(CPU, copy=True), state)


def _continues_rightly(transformer: Any, device: torch.device) -> bool:
    """Whether two pieces, with a copy of the cache between them, give what one pass does."""
    decoder, rows = transformer.model, 2 * _LEAST_ROWS
    ids = torch.arange(100, 101 + rows, device=device)[None]
    named = {"embeds": decoder.embed_tokens(ids).float(), "input_ids": ids}

    def read(caches: Any, first: int, last: int) -> Any:
        return decoder.forward(None, **_piece(named, first, last), past_key_values=caches)

    whole, first, second = (
        new_caches(transformer, 1, n, device, torch.float32) for n in (31, 37, 41)
    )
    expected, carried = read(whole, 0, rows), Carried()
    with continuing(decoder, 0, carried):
        kept = _copied(filled_part(read(first, 0, _LEAST_ROWS)[2], 37, _LEAST_ROWS))
    with continuing(decoder, _LEAST_ROWS, carried):
        found = read(refilled(second, kept, device), _LEAST_ROWS, rows)
    ours, theirs = (
        torch.cat([each[0][:, -_LEAST_ROWS:], read(each[2], rows, rows + 1)[0]], dim=1)
        for each in (found, expected)
    )
    return bool(((ours - theirs).norm(dim=-1) < _TOLERANCE * theirs.norm(dim=-1)).all())
