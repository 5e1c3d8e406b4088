"""Encoder files: recognised by content, checked from their headers, and mapped without a copy.

`file_sets` finds the files and `formats` reads their headers into `Contents`. `layouts` gives the
tensors canonical keys, `recognition` checks them, and `loading` makes `EncoderWeights` of them.
"""

from .base import Weights
from .description import describe, pair_conflict
from .for_host import EncoderFile, open_for_host
from .loading import EncoderWeights, change_mark, open_encoders, targets_of
from .stored import StoredTensor, saved_entries
from .vision import open_tower, tower_identity

__all__ = [
    "EncoderFile",
    "EncoderWeights",
    "StoredTensor",
    "Weights",
    "change_mark",
    "describe",
    "open_encoders",
    "open_for_host",
    "open_tower",
    "pair_conflict",
    "saved_entries",
    "targets_of",
    "tower_identity",
]
