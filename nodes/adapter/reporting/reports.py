"""What is told of one prompt's encode: on our nodes, on the page, and in the log."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from textwrap import shorten

from torch import Tensor

from ....text_encoders.conditioning_file import GLYPHS_KEY, Conditioning
from ....text_encoders.encoding import describe
from ....text_encoders.engine.status import Status
from ....text_encoders.prompt import Tokens
from ....text_encoders.prompt.reports import left_out_lines

_log = logging.getLogger(__name__)

_LONGEST_LOG_LINE = 300


@dataclass(frozen=True)
class Report:
    conditioning: Conditioning
    tokens: Tokens | None  # if our tokenizer has read the prompt
    status: Status | None  # unless ComfyUI's own encoder ran
    notices: Sequence[str] = ()  # those that `tokens` lack

    @property
    def glyphs(self) -> Tensor | None:
        found: Tensor | None = self.conditioning[0][1].get(GLYPHS_KEY)
        return found

    def status_lines(self) -> list[str]:
        return [*(self.status.lines() if self.status else ()), *self.notices]

    def text(self) -> str:
        return describe(self.tokens, self.conditioning[0][0], self.glyphs, self.status_lines())


def log(reports: Sequence[Report]) -> None:
    """A built-in node has no report."""
    read = [each.tokens for each in reports if each.tokens]
    log_notices(chain(*(each.notices for each in read), *(each.notices for each in reports)))
    for left_out in filter(None, map(left_out_lines, read)):
        _log.info("Glyph Encoder: %s", shorten(" ".join(left_out), _LONGEST_LOG_LINE))


def log_notices(notices: Iterable[str]) -> None:
    for notice in dict.fromkeys(notices):
        _log.warning("Glyph Encoder: %s", notice)
