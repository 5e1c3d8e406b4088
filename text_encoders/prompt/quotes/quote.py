"""What a reader finds."""

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """Why a quote is not sent to ByT5. web/words/ has words for each name too."""

    JSON = "a JSON value"
    HTML = "an HTML attribute"
    PASTED = "the whole prompt"
    EMPHASIS = "single quotes beside other quotes"
    NEGATED = "negated"
    REFERENCE = "a style or an artwork"
    SPEECH = "spoken"
    CHOICE = "your choice"


class Quote(NamedTuple):
    text: str
    left_out: Reason | None = None


class Reading(NamedTuple):
    quotes: list[Quote]
    unpaired: list[int]
    """The positions of quotation marks that have no partner."""
    spans: list[range]
    """Where each quote lies in the prompt, with its marks. The lines of one share a span."""

    @property
    def lettering(self) -> list[str]:
        return lettering_in(self.quotes)


def lettering_in(quotes: list[Quote]) -> list[str]:
    return [quote.text for quote in quotes if quote.left_out is None]
