"""Find a prompt's lettering: as a person means it, or by a model maker's patterns."""

from .patterns import match_quotes
from .reader import Reading, read_quotes

__all__ = ["Reading", "match_quotes", "read_quotes"]
