"""Errors that stop a whole run. A fault in one row is a `BadRow`, and the run goes on."""

from ..text_encoders.errors import GlyphEncoderError


class SourceError(GlyphEncoderError):
    """A prompt collection cannot be read, or can be read in more than one way."""


class OutputError(GlyphEncoderError):
    """An output folder or its manifest cannot be used."""
