"""Whether the compiled kernels can run in this process."""

import functools
import logging
import os
import sys

from ...options import check_option
from .. import hardware

SWITCH = "GLYPH_ENCODER_KERNELS"

_log = logging.getLogger(__name__)


@functools.cache
def why_not() -> str | None:
    """What stands in their way, or None. The reason is logged once."""
    if (obstacle := _obstacle()) is not None:
        _log.info("Glyph Encoder: the CPU runs plain torch, not the faster kernels: %s.", obstacle)
    return obstacle


def _obstacle() -> str | None:
    if check_option(SWITCH, os.environ.get(SWITCH) or "auto", ("auto", "torch")) == "torch":
        return f"{SWITCH} is torch"
    if not hardware.vector_lanes():
        return "they need an x86 CPU with AVX2"
    try:
        from . import compiler

        return compiler.obstacle()
    except ModuleNotFoundError:
        return f'they need llvmlite. Run "{sys.executable}" -m pip install llvmlite, and restart'
    except Exception as error:  # other packs bring their own llvmlite, which must not break ours
        return f"this llvmlite does not work ({error!r})"
