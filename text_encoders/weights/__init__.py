"""Encoder files: recognised by content, checked from their headers, and mapped without a copy.

`file_sets` finds the files and `formats` reads their headers into `Contents`. `layouts` gives the
tensors canonical keys, `recognition` checks them, and `loading` makes `EncoderWeights` of them.
"""

from .gguf_blocks import GGML_TYPES, dequantize
from .loading import (
    EncoderWeights,
    fingerprint,
    open_encoders,
    quick_kind,
    weights_from_state_dict,
)
from .stored import StoredTensor, saved_entries

__all__ = [
    "GGML_TYPES",
    "EncoderWeights",
    "StoredTensor",
    "dequantize",
    "fingerprint",
    "open_encoders",
    "quick_kind",
    "saved_entries",
    "weights_from_state_dict",
]
