"""Optional x86 kernels, which `llvmlite` compiles at first use.

They do two things that torch's cannot: fetch the next weights from memory while multiplying, and
widen weights without leaving the first-level cache. Importing this package needs no `llvmlite`:
`engine` and the code that it compiles are imported only after `why_not` has found no obstacle.
"""

from .attention import attend
from .availability import why_not
from .elementwise import add, copy, scale
from .operands import sharing
from .products import Matrix, multiply, suits, takes
from .recording import Operands, Recording
from .rowwise import gate, rms_norm, rope

__all__ = [
    "Matrix",
    "Operands",
    "Recording",
    "add",
    "attend",
    "copy",
    "gate",
    "multiply",
    "rms_norm",
    "rope",
    "scale",
    "sharing",
    "suits",
    "takes",
    "why_not",
]
