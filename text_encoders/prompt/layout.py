"""Where the template ends in a list of Qwen ids.

Both numbers come from the ids alone, so ids that another pack built are treated like our own.
"""

import functools
from collections.abc import Sequence

from . import qwen
from .qwen import IMAGE_TOKEN, TURN_START
from .targets import REFINER, Target, get_rules, get_target
from .template import split_template

_LESS_THAN = 27
_NEWLINE = 198
_USER = 872
_HEADER_LENGTH = 3  # <|im_start|>, user, newline
_LLAMA_USER_HEADER = "<|start_header_id|>user<|end_header_id|>"


def layout_of(qwen_ids: Sequence[int], target: str | Target, rules: str) -> tuple[int, int]:
    """How many leading rows are dropped, and how many leading ids are the same for all prompts.

    Both are less than the number of ids, and the second stops at the first image.
    """
    ids, model, chosen = list(qwen_ids), get_target(target), get_rules(rules)
    prefix = _prefix_ids(model.template_for(chosen))
    # A prompt that starts with a newline merges into the last token of the prefix.
    if ids[: len(prefix) - 1] == prefix[:-1]:
        crop = model.crop
        shared = len(prefix) if ids[: len(prefix)] == prefix else len(prefix) - 1
    else:
        crop, shared = _layout_of_other_template(ids)

    last = max(len(ids) - 1, 0)
    first_image = ids.index(IMAGE_TOKEN) if IMAGE_TOKEN in ids else last
    crop = _crop_like_core(ids, model) if chosen.follows_core else min(crop, first_image)
    return min(crop, last), min(shared, first_image)


@functools.lru_cache(maxsize=16)
def _prefix_ids(template: str) -> list[int]:
    return qwen.encode(qwen.split_controls(split_template(template)[0], qwen.CONTROLS))


def _layout_of_other_template(ids: list[int]) -> tuple[int, int]:
    """Drop what comes before the user's text, and nothing if there is no telling where that is."""
    for start in range(len(ids) - 2):
        if ids[start] == TURN_START and ids[start + 1] == _USER:
            end = start + _HEADER_LENGTH
            crop = end if qwen.decode([ids[end - 1]]).isspace() else end - 1
            return crop, end if ids[end - 1] == _NEWLINE else end - 1
    # Llama's markers get the refiner's crop, unless that would reach into the user's text.
    dropped = qwen.decode(ids[: REFINER.crop])
    if _LLAMA_USER_HEADER not in dropped and _LLAMA_USER_HEADER in qwen.decode(ids):
        return REFINER.crop, REFINER.crop
    return 0, 0


def _crop_like_core(ids: list[int], target: Target) -> int:
    """ComfyUI's guess, faults included: with no turn at all, one row survives."""
    is_hunyuan = target.layer is not None
    if is_hunyuan and len(ids) > REFINER.crop and ids[0] == _LESS_THAN:
        return REFINER.crop
    turns = [index for index, token in enumerate(ids) if token == TURN_START][:2]
    start = turns[-1] if turns else -1
    if len(ids) > start + _HEADER_LENGTH and ids[start + 1 : start + 3] == [_USER, _NEWLINE]:
        return start + _HEADER_LENGTH
    return start if turns else len(ids)
