"""Where the template ends in a list of Qwen ids."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from . import like_comfyui, qwen
from .expectations import Target
from .qwen import IMAGE_TOKEN, USER_HEADER
from .rules import Rules
from .targets import REFINER
from .template import Frame, split_template

_LLAMA_USER_HEADER = "<|start_header_id|>user<|end_header_id|>"


class Boundary(NamedTuple):
    """Both are less than the number of ids, and the second stops at the first image."""

    crop: int  # how many leading rows are dropped
    template_length: int  # how many leading ids are the same for all prompts


def boundary_of(ids: list[int], frame: Frame, target: Target, rules: Rules) -> Boundary:
    """The boundary of ids that were made by filling `frame`."""
    shared = shared_length(_ids_of(frame.head), ids)
    if frame.crop is not None:
        return _within(ids, frame.crop, shared, target, rules)
    if frame.head:
        return Boundary(like_comfyui.crop(ids, target), shared)
    return guess_boundary(ids, target, rules)


def guess_boundary(ids: list[int], target: Target, rules: Rules) -> Boundary:
    """For a hand-written template, and for ids that another pack built or edited."""
    head = _ids_of(split_template(target.template_for(rules))[0])
    # A prompt that starts with a newline merges into the last token of the head.
    if (shared := shared_length(head, ids)) >= len(head) - 1:
        return _within(ids, target.crop, shared, target, rules)
    crop, shared = _before_the_users_text(ids)
    if target.keeps_user_header or not target.crop:
        crop = like_comfyui.crop(ids, target)
    return _within(ids, crop, shared, target, rules)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@functools.lru_cache(maxsize=16)
def _ids_of(head: str) -> list[int]:
    return qwen.encode(qwen.split_controls(head, qwen.CONTROLS))


def _within(ids: list[int], crop: int, shared: int, target: Target, rules: Rules) -> Boundary:
    last = max(len(ids) - 1, 0)
    first_image = ids.index(IMAGE_TOKEN) if IMAGE_TOKEN in ids else last
    crop = like_comfyui.crop(ids, target) if rules.follows_core else min(crop, first_image)
    return Boundary(min(crop, last), min(shared, first_image))


def _before_the_users_text(ids: list[int]) -> tuple[int, int]:
    """Nothing, if there is no telling where that text is."""
    for start in range(len(ids) - 2):
        if ids[start : start + 2] == USER_HEADER[:2]:
            end = start + len(USER_HEADER)
            crop = end if qwen.decode([ids[end - 1]]).isspace() else end - 1
            return crop, end if ids[start:end] == USER_HEADER else end - 1
    # Llama's markers get the refiner's crop, unless that would reach into the user's text.
    dropped = qwen.decode(ids[: REFINER.crop])
    if _LLAMA_USER_HEADER not in dropped and _LLAMA_USER_HEADER in qwen.decode(ids):
        return REFINER.crop, REFINER.crop
    return 0, 0
