"""Glyph-ByT5's input: the sentence around each entry, and its bytes as ids."""

import itertools
from collections.abc import Iterable

from .qwen import split_controls
from .rules import Rules

END_TOKEN = 1
_FIRST_BYTE = 3
_FIRST_ADDED = _FIRST_BYTE + 256
_FIRST_STYLE = 384

# Glyph-ByT5's colour and font tokens follow ByT5's own in this order.
_STYLE_COUNTS = {"color": 138, "en-font": 512, "cn-font": 143, "jp-font": 211, "kr-font": 122}
_STYLES = [f"<{kind}-{number}>" for kind, count in _STYLE_COUNTS.items() for number in range(count)]

CORE_CONTROLS = {
    "<pad>": 0,
    "</s>": END_TOKEN,
    "<unk>": 2,
    **{f"<extra_id_{token - _FIRST_ADDED}>": token for token in range(_FIRST_ADDED, _FIRST_STYLE)},
}
STYLE_CONTROLS = dict(zip(_STYLES, itertools.count(_FIRST_STYLE)))
CONTROLS = CORE_CONTROLS | STYLE_CONTROLS


def glyph_text_of(lettering: Iterable[str]) -> str:
    return "".join(f'Text "{entry}". ' for entry in lettering)


def encode(glyph_text: str, rules: Rules) -> list[int]:
    controls = {} if rules.literal else CORE_CONTROLS if rules.follows_core else CONTROLS
    ids: list[int] = []
    for piece in split_controls(glyph_text, controls):
        ids += (
            [byte + _FIRST_BYTE for byte in piece.encode()] if isinstance(piece, str) else [piece]
        )
    return [*ids, END_TOKEN]
