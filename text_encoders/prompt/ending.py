"""How a list of Qwen ids ends: where it is cut, and the padding that some models read."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from . import notices
from .expectations import Target
from .qwen import END_OF_TEXT, TURN_END
from .rules import Rules


class Ending(NamedTuple):
    padding: int  # how many padded ids follow the prompt
    dropped: int  # how many ids follow those, whose rows the diffusion model never gets


def ending_of(ids: Sequence[int], crop: int, target: Target) -> Ending:
    """It is read from the ids, since another pack may have built or edited them."""
    dropped = 0
    if target.drops_closing and TURN_END in ids[crop + 1 :]:
        dropped = ids[::-1].index(TURN_END) + 1
    if target.padding is None:
        return Ending(0, dropped)
    backwards = reversed(ids[1 : len(ids) - dropped])  # padding needs a row to look at
    return Ending(len(list(itertools.takewhile(END_OF_TEXT.__eq__, backwards))), dropped)


def finish(
    ids: list[int], opening: int, closing: int, target: Target, rules: Rules, found: list[str]
) -> list[int]:
    """Cut and pad what lies between so many `opening` and `closing` ids."""
    end = len(ids) - closing
    body, counted = ids[opening:end], 0 if target.drops_closing else closing
    if (limit := target.qwen_limit) and len(body) + counted > limit:
        # Of all targets, ComfyUI cuts LongCat alone.
        cuts = rules.truncates or (rules.follows_core and target.spells_quotes)
        found.append(notices.about_length("prompt", "Qwen", len(body) + counted, limit, cuts))
        body = body[: limit - counted] if cuts else body
    if padding := target.padding:
        length = max(padding.least, len(body) + -len(body) % padding.multiple)
        body += [END_OF_TEXT] * (min(length, limit or length) - len(body))
    return [*ids[:opening], *body, *ids[end:]]
