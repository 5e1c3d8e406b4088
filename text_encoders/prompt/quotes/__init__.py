"""Find a prompt's lettering: as a person means it, or by a model maker's patterns.

`reader` takes three steps. `structure` sets JSON and HTML apart, `marks` and `pairing` find the
quotes in the rest, and `meaning` leaves out those that a row of `cues` speaks against.
"""

from .patterns import match_quotes
from .quote import Quote, Reading, Reason, lettering_in
from .reader import read_quotes

__all__ = ["Quote", "Reading", "Reason", "lettering_in", "match_quotes", "read_quotes"]
