"""What a loader's panel can say of its choices before a run. ComfyUI reports a missing file."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..text_encoders.errors import WeightFileError
from ..text_encoders.prompt.notices import coded
from . import stock_loaders
from .encoder_files import change_mark, file_inputs, find, folder_of
from .twin_loaders import LETTERED_TYPES, LTX_TYPE, NO_LETTERING_RULES, OWN_LOADER, is_unsupported


def check(loader: str, values: Mapping[str, str]) -> dict[str, Any]:
    """An `error` or a `notice`, for a twin or for a stock loader that would run through one."""
    files = [(values[name], folder_of(name)) for name in file_inputs(values)]
    paths, kind = tuple(filter(None, (find(*each) for each in files))), values.get("type", LTX_TYPE)
    is_stock = loader in stock_loaders.ROUTED
    if is_stock and not stock_loaders.can_route(loader, values):
        return {"notice": coded(OWN_LOADER)}
    try:
        if len(paths) == len(files):
            _check_once(paths, kind, tuple(change_mark(*each) for each in files))
    except WeightFileError as error:
        if is_stock and is_unsupported(error):
            return {"notice": coded(OWN_LOADER)}
        return {"error": str(error)}
    return {"notice": coded(NO_LETTERING_RULES)} if is_stock and kind in LETTERED_TYPES else {}


@functools.lru_cache(maxsize=64)
def _check_once(paths: tuple[Path, ...], kind: str, _marks: tuple[object, ...]) -> None:
    """The page asks at every run, and ComfyUI takes a second or more to build the model."""
    from .adapter.loading.loaders import check_choice  # Here, to keep ComfyUI's start quick.

    check_choice(paths, kind)
