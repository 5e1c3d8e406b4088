"""Encoder files: recognised by content, checked from their headers, and mapped without a copy.

`file_sets` finds the files and `formats` reads their headers into `Contents`. `layouts` gives the
tensors canonical keys, `recognition` checks them, and `loading` makes `EncoderWeights` of them.
"""

from .decoders import open_decoder
from .description import describe, pair_conflict
from .loading import EncoderWeights, change_mark, open_encoders, targets_of, weights_from_state_dict
from .stored import StoredTensor, saved_entries
from .vision import open_tower, tower_identity

__all__ = [
    "EncoderWeights",
    "StoredTensor",
    "change_mark",
    "describe",
    "open_decoder",
    "open_encoders",
    "open_tower",
    "pair_conflict",
    "saved_entries",
    "targets_of",
    "tower_identity",
    "weights_from_state_dict",
]
