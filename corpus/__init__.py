"""Prompt collections: read them, encode them into a folder, and train from that folder.

The public names are imported on first use, so reading a collection does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .manifest import read_manifest
    from .training import ConditioningDataset, LengthBucketSampler, collate_conditioning

__all__ = ["ConditioningDataset", "LengthBucketSampler", "collate_conditioning", "read_manifest"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = ".manifest" if name == "read_manifest" else ".training"
    return getattr(importlib.import_module(module, __name__), name)
