"""Optional x86 kernels, which `llvmlite` compiles at first use.

They do two things that torch's cannot: fetch the next weights from memory while multiplying, and
widen weights without leaving the first-level cache. Importing this package needs no `llvmlite`:
`compiler` and the code that it compiles are imported only after `why_not` has found no obstacle.
"""

from .attention import attend, attend_one
from .availability import why_not
from .matmul import Matrix, suits, takes
from .operands import sharing
from .rowwise import gate, norm_for, rms_norm, rope, takes_rows

__all__ = [
    "Matrix",
    "attend",
    "attend_one",
    "gate",
    "norm_for",
    "rms_norm",
    "rope",
    "sharing",
    "suits",
    "takes",
    "takes_rows",
    "why_not",
]
