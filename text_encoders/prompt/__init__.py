"""From a prompt to token ids, without weights. Nothing here imports torch or ComfyUI."""

from .expectations import Target
from .limits import MAX_BYT5_TOKENS, MAX_CHARACTERS, MAX_QWEN_TOKENS, check_limits
from .qwen import IMAGE_TOKEN, decode
from .reports import report, report_data
from .rules import RULES
from .targets import TARGETS, get_target
from .text import printable
from .tokens import Tokens, tokenize, without_byt5

__all__ = [
    "IMAGE_TOKEN",
    "MAX_BYT5_TOKENS",
    "MAX_CHARACTERS",
    "MAX_QWEN_TOKENS",
    "RULES",
    "TARGETS",
    "Target",
    "Tokens",
    "check_limits",
    "decode",
    "get_target",
    "printable",
    "report",
    "report_data",
    "tokenize",
    "without_byt5",
]
