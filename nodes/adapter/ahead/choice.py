"""When it pays to encode ahead, and which prompts are tried."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....text_encoders.engine.engine import Engine
from ..caching import CachedCalls
from ..devices.host import ComfyHost
from ..encoder import Call, LoadedEncoder
from ..gathering import Waiting
from .guessing import Guess, guesses

# The tower's memory holds so much of any model's, so it reads them only once for all prompts.
_MOST_PIXELS = 4_500_000

Encode = Callable[[str, Call], bool]  # a text into the cache. It returns whether it had to


def waiting_prompts(
    calls: CachedCalls, encoder: LoadedEncoder, text: str, tokens: Any, encode: Encode
) -> Iterator[Waiting] | None:
    """For the running node, which has made these tokens of this text."""
    if not (calls.is_on and encoder.cache and encoder.cache.store.takes_entries):
        return None
    found = guesses(text, encoder.guessed)
    if not found or _pixels(tokens) > _MOST_PIXELS or _is_at_hand(encoder):
        return None
    return _each_once(calls, encoder.guessed, found, encode)


def _each_once(
    calls: CachedCalls, tried: dict[str, set[str]], found: Sequence[Guess], encode: Encode
) -> Iterator[Waiting]:
    """So a prompt that fails, or that the cache loses, is not paid for by every job before it."""
    for job, node, text in found if calls.is_on else ():  # the running prompt has shown by now
        settle = functools.partial(tried.setdefault(job, set()).add, node)
        yield Waiting(functools.partial(encode, text), settle)


def _is_at_hand(encoder: LoadedEncoder) -> bool:
    """Its largest model decides."""
    largest = max(encoder.engines, key=_size, default=None)
    return largest is not None and largest.is_at_hand(ComfyHost(encoder))


def _size(engine: Engine[Any]) -> int:
    return sum(each.data.nbytes for each in engine.weights.matrices.values())


def _pixels(tokens: Any) -> int:
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    items = (list(section) for each in lists if isinstance(each, list) for section in each)
    pictures = (it for it in tree_leaves([*items]) if isinstance(it, Tensor) and it.ndim == 4)
    return sum(each.shape[1] * each.shape[2] for each in pictures)
