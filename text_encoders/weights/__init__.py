"""Encoder files: recognised by content, checked from their headers, and mapped without a copy.

`file_sets` finds the files and `formats` reads their headers into `Contents`. `layouts` gives the
tensors canonical keys, `recognition` checks them, and `loading` makes `EncoderWeights` of them.
"""

from .description import describe, pair_conflict
from .gguf_blocks import GGML_TYPES, dequantize
from .loading import EncoderWeights, fingerprint, open_encoders, weights_from_state_dict
from .stored import StoredTensor, saved_entries
from .vision import vision_identity, vision_state

__all__ = [
    "GGML_TYPES",
    "EncoderWeights",
    "StoredTensor",
    "dequantize",
    "describe",
    "fingerprint",
    "open_encoders",
    "pair_conflict",
    "saved_entries",
    "vision_identity",
    "vision_state",
    "weights_from_state_dict",
]
