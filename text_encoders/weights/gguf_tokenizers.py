"""Rebuild from a GGUF header the tokenizer that ComfyUI's own files hold as a tensor."""

import base64
import json
import struct
from collections.abc import Mapping
from typing import Any

# The kinds of token, which have the same numbers in GGUF and in SentencePiece.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_MODEL_TYPES = {"t5": 1, "llama": 2}  # SentencePiece's unigram and BPE
# Where `TrainerSpec` names each special piece.
_PIECE_FIELDS = {"unknown": 45, "bos": 46, "eos": 47, "padding": 48}


def tokenizers_in(settings: Mapping[str, Any]) -> dict[str, bytes]:
    """By ComfyUI's key. Empty if the header has none of a kind that ComfyUI reads from a file."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    if {"tokens", "token_type", "scores"} <= own.keys() and own.get("model") in _MODEL_TYPES:
        return {"spiece_model": _sentencepiece(own)}
    if own.get("model") == "gemma4":
        return {"tokenizer_json": _gemma4(own)}
    if {"tokens", "token_type"} <= own.keys() and own.get("pre") == "tekken":
        return {"tekken_model": _tekken(list(own["tokens"]), list(own["token_type"]))}
    return {}


def _sentencepiece(own: Mapping[str, Any]) -> bytes:
    """A `ModelProto`, written by hand since ComfyUI does not install protobuf."""
    tokens, is_gemma = list(own["tokens"]), own["model"] == "llama"
    named = {role: tokens[own[key]] for role in _PIECE_FIELDS if (key := f"{role}_token_id") in own}
    unknown, kinds = named.setdefault("unknown", b"<unk>"), list(own["token_type"])
    pieces = []
    for token, score, kind in zip(tokens, own["scores"], kinds, strict=True):
        # The converter calls Gemma's markup control tokens, which no text could then hold, and
        # writes its runs of spaces plainly.
        is_markup = is_gemma and kind == _CONTROL and token not in (b"<eos>", *named.values())
        if is_markup or token == b"<end_of_turn>":  # which some files name as their end token
            kind = _USER_DEFINED
        text = token.replace(b" ", "▁".encode()) if kind == _USER_DEFINED else token
        piece = (
            _field(1, text) + _field(2, score) + _field(3, _UNKNOWN if token == unknown else kind)
        )
        pieces.append(_field(1, piece))
    trainer = _field(3, _MODEL_TYPES[own["model"]]) + _field(35, _BYTE in kinds)
    trainer += b"".join(_field(_PIECE_FIELDS[role], token) for role, token in named.items())
    normalizer = _field(2, bytes([*own.get("precompiled_charsmap", ())]))
    normalizer += _field(3, own.get("add_space_prefix", not is_gemma))
    normalizer += _field(4, own.get("remove_extra_whitespaces", False))
    return b"".join([*pieces, _field(2, trainer), _field(3, normalizer)])


def _field(number: int, value: bytes | float) -> bytes:
    """In protobuf's wire format."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _tekken(tokens: list[bytes], kinds: list[int]) -> bytes:
    """Mistral's tekken.json. Its special tokens come first, and the others in order of rank."""
    special = kinds.index(_NORMAL)
    # GPT-2's alphabet, in which the bytes that do not print are the characters from 256 on.
    hidden = [*range(33), *range(127, 161), 173]
    to_bytes = {256 + number: byte for number, byte in enumerate(hidden)}
    words = (each.decode().translate(to_bytes).encode("latin-1") for each in tokens[special:])
    model = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": special},
        "special_tokens": [
            {"rank": rank, "token_str": each.decode()} for rank, each in enumerate(tokens[:special])
        ],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(each).decode()}
            for rank, each in enumerate(words)
        ],
    }
    return json.dumps(model).encode()


def _gemma4(own: Mapping[str, Any]) -> bytes:
    """A tokenizer.json. The steps around its vocabulary are those of transformers' Gemma."""
    tokens = [each.decode() for each in own["tokens"]]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = [each.decode() for each in own["merges"]]
    for first, second in (each.split(" ") for each in merges):  # `tokenizers` has no error type
        if not (first in vocabulary and second in vocabulary and first + second in vocabulary):
            raise ValueError("A merge is not in the vocabulary.")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **flags}
            for number, (token, kind) in enumerate(zip(tokens, own["token_type"], strict=True))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
            ],
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary,
            "merges": merges,
        },
    }
    return json.dumps(model, ensure_ascii=False, separators=(",", ":")).encode()
