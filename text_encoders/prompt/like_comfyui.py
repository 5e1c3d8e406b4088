"""Imitations of the built-in encoder's rules, faults included."""

import re

from ..families import QWEN25_VL, Taps
from . import qwen
from .expectations import Target
from .qwen import TURN_START, USER_HEADER
from .targets import REFINER

_BEFORE_EMBEDDING = re.compile(r"(?<=\s)(?=embedding:)")
_LESS_THAN = 27  # the id with which the refiner's template starts


def unescape(text: str) -> str:
    """It drops a backslash before a parenthesis, by way of two sequences with a NUL."""
    for escape, parenthesis in (("\\(", "("), ("\\)", ")"), ("\0\2", "("), ("\0\1", ")")):
        text = text.replace(escape, parenthesis)
    return text


def encode(text: str) -> list[int]:
    """It starts afresh at each `embedding:`, though it loads none for this encoder."""
    return [
        token
        for part in _BEFORE_EMBEDDING.split(unescape(text))
        for token in qwen.encode(qwen.split_controls(part, qwen.CORE_CONTROLS))
    ]


def crop(ids: list[int], target: Target) -> int:
    """Its guess at the template's end. With no turn at all, one row survives."""
    if not target.crop:
        return 0
    is_hunyuan = target.family == QWEN25_VL and not target.taps.normed
    if is_hunyuan and len(ids) > REFINER.crop and ids[0] == _LESS_THAN:
        return REFINER.crop
    turns = [index for index, token in enumerate(ids) if token == TURN_START][:2]
    if target.keeps_user_header or (target.drops_closing and not turns):
        return turns[1] if len(turns) > 1 else 0
    start = turns[-1] if turns else -1
    end = start + len(USER_HEADER)
    if len(ids) > end and ids[start + 1 : end] == USER_HEADER[1:]:
        return end
    return start if turns else len(ids)


def taps_of_layer(layer: int | None, blocks: int, target: Target) -> Taps | None:
    """What its option `layer`, which CLIP Set Last Layer sets, reads from so many blocks."""
    if len(target.taps.blocks) > 1:  # it ignores the option then
        return None
    if layer is None or not -blocks <= layer < blocks:
        return Taps((blocks,), normed=True)
    return Taps((layer % blocks + 1,))
