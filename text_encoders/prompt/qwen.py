"""Qwen's byte-pair tokenizer.

The `tokenizers` object knows no control tokens. Callers split them out first, and so decide
which text may act as control.
"""

import functools
import hashlib
import itertools
import re
import threading
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ..errors import GlyphEncoderError

Piece = str | int
"""Plain text, or the id of a control token."""

DATA_FOLDER = Path(__file__).resolve().parents[2] / "tokenizer_data"

END_OF_TEXT = 151643
TURN_START = 151644
IMAGE_TOKEN = 151655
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

_SPECIAL_IDS = range(END_OF_TEXT, END_OF_TEXT + len(_SPECIAL.split()))
_NAMES = dict(enumerate(f"{_SPECIAL} {_ADDED} {_ADDED_BY_CORE}".split(), END_OF_TEXT))
CORE_CONTROLS = {name: token for token, name in _NAMES.items()}
CONTROLS = {name: CORE_CONTROLS[name] for name in f"{_SPECIAL} {_ADDED}".split()}

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TAG = re.compile(r"<[^<>]{1,24}>")

_loading = threading.Lock()


def split_controls(text: str, controls: dict[str, int]) -> list[Piece]:
    """Cut `text` at each of the `controls`, which are tags in angle brackets."""
    pieces: list[Piece] = []
    done = 0
    for tag in _TAG.finditer(text):
        if tag[0] in controls:
            pieces += [text[done : tag.start()], controls[tag[0]]]
            done = tag.end()
    return [*pieces, text[done:]]


def encode(pieces: Iterable[Piece]) -> list[int]:
    """Neighbouring texts are joined first, since a token may span them."""
    ids: list[int] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        # Only the batch calls start the threads that `tokenizers` warns of after a fork.
        ids += _tokenizer().encode("".join(map(str, run))).ids if is_text else map(int, run)
    return ids


def decode(qwen_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
    texts: list[str] = []
    for is_control, run in itertools.groupby(map(int, qwen_ids), _NAMES.__contains__):
        if is_control:
            skipped = _SPECIAL_IDS if skip_special_tokens else ()
            texts += [_NAMES[token] for token in run if token not in skipped]
        else:
            texts.append(_tokenizer().decode([token for token in run if 0 <= token < END_OF_TEXT]))
    return "".join(texts)


def _tokenizer() -> Tokenizer:
    with _loading:
        return _load(DATA_FOLDER)


@functools.cache
def _load(folder: Path) -> Tokenizer:
    halves = _read_merges(folder).split()
    merges = list(zip(halves[::2], halves[1::2], strict=True))
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, itertools.count())), merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _read_merges(folder: Path) -> str:
    path = folder / "merges.txt"
    try:
        # A copy that passed through a Windows tool may have gained carriage returns.
        data = path.read_bytes().replace(b"\r", b"")
        checksums = (folder / "SHA256SUMS").read_bytes()
    except OSError as error:
        raise GlyphEncoderError(
            f"Qwen's vocabulary cannot be read: {error}. Reinstall Glyph Encoder."
        ) from error
    if hashlib.sha256(data).hexdigest().encode() not in checksums:
        raise GlyphEncoderError(f"{path} does not match its checksum. Reinstall Glyph Encoder.")
    return data.decode()
