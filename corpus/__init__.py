"""Prompt collections: read them, encode them into a folder, and train from that folder.

The names for training are imported on first use, so reading a collection needs no torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .manifest import read_manifest

if TYPE_CHECKING:
    from .training import ConditioningDataset, LengthBucketSampler, collate_conditioning

__all__ = ["ConditioningDataset", "LengthBucketSampler", "collate_conditioning", "read_manifest"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".training", __name__), name)
