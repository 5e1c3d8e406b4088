"""Qwen's tokenizer.

The vocabulary knows no control tokens. Callers split them out first, and so decide which text
may act as control.
"""

import itertools
import re
from collections.abc import Iterable, Mapping

from .vocabulary import decode_text, encode_text

Piece = str | int
"""Plain text, or the id of a control token."""

END_OF_TEXT = 151643
TURN_START, TURN_END = 151644, 151645
IMAGE_TOKEN = 151655
USER_HEADER = [TURN_START, 872, 198]  # <|im_start|>, user, newline
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"

# Ids count up from END_OF_TEXT. Decoding can skip the special ones only.
_SPECIAL = (
    "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> "
    "<|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> "
    "<|image_pad|> <|video_pad|>"
)
_ADDED = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> "
    "<|repo_name|> <|file_sep|>"
)
_ADDED_BY_CORE = "<tool_response> </tool_response> <think> </think>"
_ADDED_BY_H3 = (
    "<d> </d> <|cutoff|> <|lyrics_start|> <|lyrics_end|> <|caption_start|> <|caption_end|>"
)

_SPECIAL_IDS = range(END_OF_TEXT, END_OF_TEXT + len(_SPECIAL.split()))
_NAMES = dict(
    enumerate(f"{_SPECIAL} {_ADDED} {_ADDED_BY_CORE} {_ADDED_BY_H3}".split(), END_OF_TEXT)
)
_IDS = {name: token for token, name in _NAMES.items()}
CONTROLS = {name: _IDS[name] for name in f"{_SPECIAL} {_ADDED}".split()}
CORE_CONTROLS = CONTROLS | {name: _IDS[name] for name in _ADDED_BY_CORE.split()}
H3_MARKUP = {name: _IDS[name] for name in _ADDED_BY_H3.split()}

TAG = re.compile(r"<[^<>]{1,24}>")


def split_controls(text: str, controls: Mapping[str, int]) -> list[Piece]:
    """Cut `text` at each of the `controls`, which are tags in angle brackets."""
    pieces: list[Piece] = []
    done = 0
    for tag in TAG.finditer(text):
        if tag[0] in controls:
            pieces += [text[done : tag.start()], controls[tag[0]]]
            done = tag.end()
    return [*pieces, text[done:]]


def encode(pieces: Iterable[Piece]) -> list[int]:
    """Neighbouring texts are joined first, since a token may span them."""
    ids: list[int] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            ids += encode_text("".join(map(str, run)))
        else:
            ids += map(int, run)
    return ids


def decode(qwen_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
    texts: list[str] = []
    for is_control, run in itertools.groupby(map(int, qwen_ids), _NAMES.__contains__):
        if is_control:
            skipped = _SPECIAL_IDS if skip_special_tokens else ()
            texts += [_NAMES[token] for token in run if token not in skipped]
        else:
            texts.append(decode_text(run))
    return "".join(texts)
